"""Checks a layout against one plain PyTorch process."""
