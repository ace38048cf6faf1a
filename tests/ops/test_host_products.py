import platform
from functools import cache
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from ops.harness.cases import DTYPES
from ops.harness.product_cases import attention_and_gradients, check_attention, check_products
from ops.harness.shim import HOST, running_on
from ops.test_passes import threads  # noqa: F401
from shardtrain.ops import compiler, overrides, selection
from shardtrain.ops.host_products import product
from shardtrain.ops.native import NativeKernels

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="they are used only on x86")


@cache
def with_avx2():
    with mock.patch.object(compiler, "instruction_set", lambda: "AVX2"):
        return NativeKernels(compiler.load_library())


@pytest.fixture(params=["widest", "AVX2"])
def kernels(request):
    with running_on(with_avx2() if request.param == "AVX2" else selection.fused_backend(HOST)) as backend:
        yield backend


def test_products_of_any_sizes_orders_and_dtypes(kernels):
    check_products(kernels, range(150))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_no_thread_count_batch_or_cut_changes_a_bit(kernels, dtype, threads):  # noqa: F811
    torch.manual_seed(0)
    a, b = torch.randn(811, 777).to(dtype), torch.randn(301, 777).to(dtype).T
    threads(1)
    whole = product(kernels, None, a, b)
    for count, rows, columns in (3, slice(None), slice(None)), (2, slice(5, 6), slice(7, 290)):
        threads(count)
        assert torch.equal(product(kernels, None, a[rows], b[:, columns]), whole[rows, columns])


def test_they_replace_torchs_in_both_passes_and_leave_its_errors(monkeypatch):
    calls = []
    monkeypatch.setattr(overrides, "is_slow_in_torch", lambda dtype: True)
    monkeypatch.setattr(overrides, "product", lambda *args: calls.append(1) or product(*args))
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 7), (3, 7), (3,))]
    expected = torch.autograd.grad(F.linear(*inputs).square().sum(), inputs)
    with overrides.faster_cpu_kernels(torch.float32, HOST):
        torch.testing.assert_close(torch.autograd.grad(F.linear(*inputs).square().sum(), inputs), expected)
        assert len(calls) == 3
        assert torch.mm(torch.ones(2, 0), torch.ones(0, 2)).tolist() == [[0, 0], [0, 0]]
        assert torch.mm(torch.ones(1, 2), torch.ones(2, 1), out=torch.empty(0)).item() == 2
        for b in torch.ones(4, 2), torch.ones(3, 2).half():
            with pytest.raises(RuntimeError, match=r"cannot be multiplied|dtype"):
                torch.ones(2, 3) @ b


def test_attention_with_documents_windows_groups_and_earlier_keys(kernels):
    check_attention(range(30))


def test_the_thread_count_changes_no_bit_of_attention(threads):  # noqa: F811
    results = []
    for count in 1, 3:
        threads(count)
        results.append([attention_and_gradients(seed) for seed in (0, 3, 4)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
