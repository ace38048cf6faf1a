"""Metrics, and the functions that judge generated answers."""
