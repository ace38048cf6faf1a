"""What a run shows and leaves behind. Nothing here imports torch."""
