"""A model's folder: its config, its other files, and adapters."""
