"""Files, and what is shown of the environment and of progress. Nothing here imports torch."""
