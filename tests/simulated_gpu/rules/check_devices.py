"""The simulator follows CUDA's rules on placement. test_simulator.py runs this folder beside it."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F

GPU = torch.device("cuda", 0)


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(3),
        lambda x: x + torch.ones(3, device="cuda:1"),
        lambda x: torch.ones(()).add_(x.sum()),
        lambda x: torch.stack([x.sum(), torch.ones(())]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: F.embedding(torch.tensor([0]), x[None]),
        lambda x: x * x.new_ones(3, device="cpu"),
        lambda x: x * torch.ones_like(x, device="cpu"),
    ],
)
def test_devices_do_not_mix(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(ones(3))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x * torch.tensor(2.0),
        lambda x: x[torch.tensor([0, 2])],
        lambda x: x.new_zeros(2),
        lambda x: x.new_tensor([1]),
        lambda x: torch.ones(3).to(x),
        lambda x: torch.zeros_like(torch.ones(3), device="cuda"),
        lambda x: torch.where(x > 0, 1.0, 0.0),
        lambda x: F.one_hot(x.long(), 4),
        lambda x: torch.nn.Linear(3, 3).cuda()(x),
        lambda x: torch.autograd.grad(x.requires_grad_()[1:].sum(), x)[0],
        copy.deepcopy,
    ],
)
def test_results_stay_on_the_gpu(make):
    assert make(ones(3)).device == GPU


def test_the_host_cannot_look_into_the_gpu():
    with pytest.raises(TypeError, match="numpy"):
        ones(3).numpy()
    with pytest.raises(RuntimeError, match="generator"):
        ones(3).normal_(generator=torch.Generator())


def test_fresh_memory_holds_no_zeros_and_freed_memory_is_gone():
    assert torch.empty(3, device="cuda").isnan().all()
    x = ones(256)
    before = torch.cuda.memory_allocated()
    x.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == before - 1024
    with pytest.raises(RuntimeError, match="illegal memory access"):
        x.sum()
    x.untyped_storage().resize_(1024)
    assert x.is_cuda and x.isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_product_can_give_fp32(dtype):
    a, b = torch.randn(4, 64).to(dtype), torch.randn(64, 3).to(dtype)
    exact, total = a.double() @ b.double(), ones(4, 3)
    torch.testing.assert_close(torch.mm(a.cuda(), b.cuda(), out_dtype=torch.float32).cpu(), exact.float())
    torch.addmm(total, a.cuda(), b.cuda(), out_dtype=torch.float32, alpha=2, out=total)
    torch.testing.assert_close(total.cpu(), 1 + 2 * exact.float())
    with pytest.raises(NotImplementedError):
        torch.mm(a, b, out_dtype=torch.float32)


def test_deterministic_algorithms_can_be_asked_for():
    torch.use_deterministic_algorithms(True)
    try:
        total = torch.zeros(2, device="cuda").index_add_(0, ones(3, dtype=torch.int64), ones(3))
    finally:
        torch.use_deterministic_algorithms(False)
    assert total.tolist() == [0, 3]


def test_a_new_thread_starts_on_the_first_gpu():
    found = []
    with torch.cuda.device(1):
        thread = threading.Thread(target=lambda: found.append(ones(1).device))
        thread.start()
        thread.join()
        assert [*found, ones(1).device] == [GPU, torch.device("cuda", 1)]


def test_each_gpu_has_its_own_uuid():
    count = torch.cuda.device_count()
    assert len({torch.cuda.get_device_properties(index).uuid for index in range(count)}) == count > 1
