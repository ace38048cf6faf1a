"""What records, examples and batches agree on. It does not import torch."""

IGNORED = -100
"""A target that does not count in the loss."""
