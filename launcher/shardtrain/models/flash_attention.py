"""Puts FlashAttention-3 behind torch's FlashAttention-2 calls, on the GPUs that it is written for."""

import logging
from importlib.util import find_spec

import torch
from torch.nn.attention import (
    activate_flash_attention_impl,
    current_flash_attention_impl,
    restore_flash_attention_impl,
)

from shardtrain.core.batches.batch import to_device
from shardtrain.core.batches.documents import Documents
from shardtrain.models.document_attention import attend_within

log = logging.getLogger(__name__)

_HOPPER = 9


def use_flash_attention_3(device: torch.device) -> None:
    """If it is installed. It has no dropout, and its backward pass is not always deterministic."""
    if torch.cuda.get_device_capability(device)[0] != _HOPPER or find_spec("flash_attn_interface") is None:
        return
    expected = _trial(device)
    try:
        activate_flash_attention_impl("FA3")
        torch.testing.assert_close(_trial(device), expected, atol=0.05, rtol=0.05)
    except Exception as error:  # It is compiled apart from torch, perhaps for another one or in part.
        if current_flash_attention_impl():
            restore_flash_attention_impl()
        cause = str(error).strip().partition("\n")[0]
        log.warning(f"FlashAttention-3 failed its self-check ({cause}), so it is not used. Build it again.")
    else:
        log.info("Attention uses FlashAttention-3.")


@torch.enable_grad()
def _trial(device: torch.device) -> list[torch.Tensor]:
    """The output and the gradients for two documents, with a window and grouped heads."""
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(1, heads, 24, 64, generator=generator) for heads in (2, 1, 1)]
    documents, q, k, v = to_device([Documents.of(torch.arange(24) % 16), *drawn], device, torch.bfloat16)
    y = attend_within(documents, q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), window=5)
    return [y.detach(), *torch.autograd.grad(y, (q, k, v), y.detach())]
