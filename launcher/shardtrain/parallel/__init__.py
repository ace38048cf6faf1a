"""Splits a plain model over ranks. apply.py combines the kinds of parallelism."""
