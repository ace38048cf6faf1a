"""What a run shows and writes: the display, metrics and pages."""
