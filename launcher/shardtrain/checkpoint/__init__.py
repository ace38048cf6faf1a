"""Checkpoints under logical names and shapes."""
