"""The loop, one step, the mixed-precision optimizer and evaluation."""
