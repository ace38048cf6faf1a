"""Learns how a transformers model can be split, by trying things on a tiny copy."""
