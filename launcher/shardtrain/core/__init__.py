"""The ideas that every other layer shares. Importing this package does not import torch."""
