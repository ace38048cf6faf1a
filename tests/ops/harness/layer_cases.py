"""The fused layers against their formulas in float64. Each case runs on every back end, and on a real GPU."""

import random

import torch
import torch.nn.functional as F

from ops.harness.cases import DTYPES, placed
from shardtrain import ops
from shardtrain.ops import Activation


def leaf(device, dtype, *shape, offset=0, scale=1):
    return placed(scale * torch.randn(shape).flatten(), device, dtype, offset).view(shape).requires_grad_()


def assert_like_float64(ours, formula, *inputs):
    """Results and gradients, each to within a few roundings of its largest element."""
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    found, expected = ours(*inputs), formula(*wide)
    grads = [torch.randn(y.shape).to(y.device, y.dtype) for y in found]
    found += torch.autograd.grad(found, inputs, grads)
    expected += torch.autograd.grad(expected, wide, [grad.cpu().double() for grad in grads])
    for one, other in zip(found, expected, strict=True):
        assert one.dtype == inputs[0].dtype and one.shape == other.shape
        error = (one.cpu() - other).abs().max()
        assert error <= max(2 * torch.finfo(one.dtype).eps, 2e-6) * other.abs().max()


def norms(device, sizes=((3, 2056), (70, 24), (5, 333), (1, 7), (33, 128))):
    torch.manual_seed(0)
    for number, (rows, width) in enumerate(sizes):
        dtype, offset = DTYPES[number % 3], float(number % 2)

        def formula(x, weight, offset=offset):
            return x / (x.square().mean(-1, keepdim=True) + 0.25).sqrt() * (weight + offset)

        x, residual = (leaf(device, dtype, 1, rows, width, offset=int(number == 2)) for _ in range(2))
        weight = leaf(device, dtype, width)
        assert_like_float64(
            lambda x, w, o=offset: (ops.rms_norm(x, w, 0.25, o),), lambda x, w: (formula(x, w),), x, weight
        )
        assert_like_float64(
            lambda x, r, w, o=offset: ops.add_rms_norm(x, r, w, 0.25, o),
            lambda x, r, w: (formula(x + r, w), x + r),
            *(x, residual, weight),
        )


def gated_activations(device, widths=(1, 37, 264)):
    torch.manual_seed(0)
    formulas = {Activation.SILU: F.silu, Activation.GELU_TANH: lambda x: F.gelu(x, approximate="tanh")}
    for activation, formula in formulas.items():
        for dtype, width in zip(DTYPES, widths, strict=True):
            assert_like_float64(
                lambda both, a=activation: (ops.glu(*both.chunk(2, -1), a),),
                lambda both, f=formula, w=width: (f(both[..., :w]) * both[..., w:],),
                leaf(device, dtype, 2, 3, 2 * width, scale=3),
            )
        extremes = torch.tensor([-6e4, -100, 0, 100, 6e4], device=device)
        assert ops.glu(extremes, torch.ones_like(extremes), activation).tolist() == [0, 0, 0, 100, 6e4]


def rotations(device, count=6):
    torch.manual_seed(0)
    for seed in range(count):
        rng, dtype = random.Random(seed), DTYPES[seed % 3]
        width = (64, 6, 80, 34)[seed % 4]
        channels, heads = width + rng.choice([0, 0, 10]), rng.randint(1, 3)
        cos, sin = torch.randn(2, 1 + seed % 2, 5, width).to(device, dtype)

        def formula(x, cos=cos.cpu().double()[:, None], sin=sin.cpu().double()[:, None], half=width // 2):  # noqa: B008
            first, second, rest = x.transpose(1, 2).tensor_split([half, 2 * half], -1)
            turned = torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin
            return (torch.cat([turned, rest], -1),)

        x = leaf(device, dtype, 2, 5, heads, channels)
        assert_like_float64(lambda x, c=cos, s=sin: (ops.rotate(x.transpose(1, 2), c, s),), formula, x)


LAYER_CASES = norms, gated_activations, rotations
