"""Compares a fused back end with plain torch on a small input, before it is trusted with a run."""

import math

import torch

from shardtrain.ops.backend import (
    Activation,
    AdamStep,
    AdamTensors,
    GradScaling,
    LogitTransform,
    Mask,
    SoftmaxRows,
)
from shardtrain.ops.host_products import product
from shardtrain.ops.native import NativeKernels
from shardtrain.ops.reference import REFERENCE, Backend
from shardtrain.ops.table import CHUNK

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_STEP = AdamStep(0.99, 0.1, 0.95, 0.05, 1.5, 1e-3, 0.2, 0.25)


def failed_pass(backend: Backend, device: torch.device) -> str | None:
    """The name of the first pass that disagrees. The reference runs on the host."""
    expected = _results(REFERENCE, torch.device("cpu"))
    for name, tensors in _results(backend, device).items():
        for got, wanted in zip(tensors, expected[name], strict=True):
            # The counts in these results are so small that this tolerance cannot hide a wrong one.
            tolerance = max(torch.finfo(wanted.dtype).eps, 2e-6)
            if not torch.allclose(got.cpu(), wanted, rtol=tolerance, atol=1e-6, equal_nan=True):
                return name
    return None


def _results(backend: Backend, device: torch.device) -> dict[str, list[torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)  # This leaves the run's generator untouched.

    def column(dtypes: tuple[torch.dtype, ...] = (torch.float32,) * 3) -> list[torch.Tensor]:
        """Test tensors that have whole chunks, partial chunks, misaligned starts and some zeros."""
        tensors = []
        for offset, (size, dtype) in enumerate(zip((CHUNK + 5, 301, 77), dtypes, strict=True)):
            values = torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")
            values[::7] = 0
            tensors.append(values.to(device, dtype)[offset:])
        return tensors

    clip = torch.tensor(0.75, dtype=torch.float32, device=device)
    scaling = GradScaling(unscale=0.5, clamp=0.8, clip=clip)
    grads, faulty = column(_DTYPES), column(_DTYPES)
    faulty[1][3] = math.inf
    records = [backend.measure(grads, p, GradScaling(0.5)) for p in (1, 2, 2.5, math.inf)]
    records.append(backend.measure(faulty, 2, scaling))
    backend.scale_(faulty, scaling)
    squares = [tensor.abs_() for tensor in column()]
    adam = AdamTensors(column(), grads, column(), squares, column(_DTYPES), column())
    backend.adamw_(adam, _STEP, scaling)
    logits = column()[1].view(3, 100)[:, :97]
    vectors = torch.tensor([[0.0] * 3, [0.0] * 3, [0.5, 1, 2]], dtype=torch.float32, device=device)
    targets = torch.tensor([96, -1, 0], device=device)
    backend.cross_entropy(SoftmaxRows(logits, targets, vectors[0], vectors[1], vectors[2], LogitTransform()))
    mask = Mask(torch.tensor([1, 2**40, -7], device=device), 12345, 3, 0.25)
    # Any 16 bytes are codes, so each row of six floats serves as 32 weights with two scales.
    packed, widened = column()[0][:18].view(3, 6), [each[:96].clone() for each in column(_DTYPES)[:2]]
    for result in widened:
        backend.dequantize_nf4(packed.view(torch.uint8), 16, result.view(3, 32))
    return _layers(backend, column()[0]) | {
        "NF4": widened,
        "statistics": records,
        "scaling": faulty,
        "AdamW": [tensor for tensors in adam for tensor in tensors or ()],
        "cross-entropy": [logits, vectors],
        "dropout": [backend.dropout(column(_DTYPES)[1].view(3, 100), mask)],
    }


def _layers(backend: Backend, values: torch.Tensor) -> dict[str, list[torch.Tensor]]:
    gelu = Activation.GELU_TANH
    x, other, grad = values[: 3 * 200].view(3, 1, 1, 4, 50).unbind()
    normed, total = backend.rms_norm(x, other, grad[0, 0, 0], 1e-3, 1.0)
    of_x, of_weight = backend.rms_norm_backward(total, grad[0, 0, 0], grad, other, 1e-3, 1.0)
    results = {
        "RMSNorm": [normed, of_x, of_weight()],
        "gated activation": [backend.glu(x, other, gelu), *backend.glu_backward(x, other, grad, gelu)],
        "rotary": [backend.rotate(x, other[0], grad[0], backward) for backward in (False, True)],
    }
    a, b = values[: 7 * 21].view(7, 21), values[: 70 * 21].view(70, 21).T
    if isinstance(backend, NativeKernels):
        results["product"] = [product(backend, None, a, b)]
    elif backend is REFERENCE:
        results["product"] = [a @ b]
    # These are sums whose terms may cancel, so they are held to an absolute error, of 1e-4.
    return {name: [tensor / 100 for tensor in tensors] for name, tensors in results.items()}
