"""The one size that malloc's settings, the scratch pool and the planner must agree on. It needs no torch."""

# Activations lie below this and are reused from malloc's heap. Buckets lie above, and would fragment it.
LARGE_BYTES = 8 * 2**20
