"""Sizes that a model and its Hugging Face config must agree on. It does not import torch."""


def default_mlp_width(width: int) -> int:
    """Llama's: 8/3 of the width, rounded up to a multiple of 64."""
    return -(-8 * width // (3 * 64)) * 64
