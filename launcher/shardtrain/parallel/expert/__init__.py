"""Mixtures of experts: expert parallelism, and the balance loss."""
