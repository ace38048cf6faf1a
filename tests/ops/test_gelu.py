import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from shardtrain import ops
from shardtrain.ops.native import NativeKernels
from shardtrain.ops.overrides import faster_cpu_kernels
from shardtrain.ops.table import CHUNK

HOST = torch.device("cpu")


def value_and_slope(x, approximate="tanh"):
    x = x.detach().requires_grad_()
    y = F.gelu(x, approximate=approximate)
    return y.detach().double(), torch.autograd.grad(y, x, torch.full_like(x, 0.5))[0].double()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_host_kernel_matches_float64(dtype, monkeypatch):
    calls, gelu = [], NativeKernels.gelu
    monkeypatch.setattr(NativeKernels, "gelu", lambda *args: calls.append(1) or gelu(*args))
    extremes = torch.tensor([0, 1e-4, -60000, 60000, math.nan])
    x = torch.cat([torch.linspace(-12, 12, 2 * CHUNK + 3), extremes]).to(dtype)
    ops.select("fused", [HOST])
    with faster_cpu_kernels(torch.float32, HOST):
        found = value_and_slope(x)
    assert len(calls) == 2
    assert_close(found, value_and_slope(x.double()), rtol=torch.finfo(dtype).eps, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize(
    ("mode", "approximate", "step"), [("torch", "tanh", 1), ("fused", "none", 1), ("fused", "tanh", 2)]
)
def test_other_cases_stay_with_torch(mode, approximate, step, monkeypatch):
    x = torch.linspace(-3, 3, 50)[::step]
    expected = value_and_slope(x, approximate)
    ops.select(mode, [HOST])
    monkeypatch.delattr(NativeKernels, "gelu")
    with faster_cpu_kernels(torch.float32, HOST):
        assert_close(value_and_slope(x, approximate), expected, rtol=0, atol=0)
