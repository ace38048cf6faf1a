"""MixedPrecisionOptimizer: fp32 master weights, loss scaling and clipping."""
