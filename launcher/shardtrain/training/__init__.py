"""A rank's entry point, the loop, the step and generation."""
