"""Files to tokens, and tokens to batches."""
