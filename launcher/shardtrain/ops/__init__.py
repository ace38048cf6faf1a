"""Fused gradient operations: one interface over CuPy, native and plain-torch back ends."""
