import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from shardtrain.ops import overrides, tiles
from shardtrain.ops.overrides import faster_cpu_kernels


@pytest.fixture(autouse=True)
def widened(monkeypatch):
    """As on a CPU that has neither 16-bit arithmetic nor our own products."""
    monkeypatch.setattr(overrides, "is_slow_in_torch", lambda dtype: True)
    monkeypatch.setattr(overrides, "host_kernels", lambda device: None)
    monkeypatch.setattr(tiles, "_TILE_ELEMENTS", 16)
    monkeypatch.setattr(tiles, "_THINNEST", 1)
    monkeypatch.setattr(tiles, "_ALIGNMENT", 2)
    with faster_cpu_kernels(torch.float16, torch.device("cpu")):
        yield


@pytest.mark.parametrize("seed", range(20))
def test_tiled_products_are_the_rounded_exact_ones(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    m, k, n = rng.sample([rng.randint(0, 4), 5, 37], 3)
    a, b, bias = torch.randn(k, m).half().T, torch.randn(k, n).half(), torch.randn(m, n).half()
    beta, alpha = rng.choice([0, 1, 0.5]), rng.choice([1, 2])
    expected = torch.addmm(bias.double(), a.double(), b.double(), beta=beta, alpha=alpha).half()
    assert_close(torch.addmm(bias, a, b, beta=beta, alpha=alpha), expected)
    assert_close((bias if beta else bias.fill_(torch.nan)).addmm_(a, b, beta=beta, alpha=alpha), expected)
    assert_close(a @ b, (a.double() @ b.double()).half())


def test_results_still_overflow_like_fp16():
    assert (torch.full((1, 2), 200.0).half() @ torch.full((2, 1), 200.0).half()).isinf()


@pytest.mark.parametrize(
    ("operation", "kernel"),
    [
        (lambda x: F.linear(x, x[0, 0], x[0, 0, :, 0]), "addmm"),
        (lambda x: x @ x.mT, "bmm"),
        (
            lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
            "flash_attention_for_cpu_backward",
        ),
        (lambda x: F.conv2d(x, x[:, :, :3, :3]), "convolution_backward"),
    ],
)
def test_forward_and_backward_run_in_fp32(operation, kernel):
    torch.manual_seed(0)
    half = torch.randn(2, 3, 8, 8).half().requires_grad_()
    wide = half.detach().double().requires_grad_()
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        operation(half).sum().backward()
    operation(wide).sum().backward()
    assert_close(half.grad.double(), wide.grad, rtol=1e-2, atol=3e-2)
    name = "aten::mm" if kernel == "addmm" else kernel
    events = profiler.profiler.kineto_results.events()
    assert any(event.name().endswith(name) and event.dtypes()[0] == "float" for event in events)
