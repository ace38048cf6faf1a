"""The cache of examples."""
