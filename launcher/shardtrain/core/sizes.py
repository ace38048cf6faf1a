"""The one size that malloc's settings, the scratch pool and the planner must agree on. It needs no torch."""

# Activations are smaller than this, and come from malloc's heap. Buckets are larger and would fragment it.
LARGE_BYTES = 8 * 2**20
