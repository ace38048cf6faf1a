"""What runs between steps: the public Callback, and the built-in ones."""
