"""What records, examples and batches agree on. It does not import torch."""

IGNORED = -100
"""A target that does not count in the loss."""
TEMPERATURE = "sampling_temperature"
"""A batch's entry, by which `Output.log_probs` divides the logits."""
