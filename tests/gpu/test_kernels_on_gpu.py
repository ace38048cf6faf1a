import math

import pytest
import torch

import shardtrain
from ops.harness.cases import ADAM, CASES, assert_measures, assert_same, random_tensors
from ops.harness.layer_cases import LAYER_CASES
from shardtrain import ops

pytestmark = pytest.mark.gpu
HOST = torch.device("cpu")


@pytest.fixture(autouse=True)
def fused(gpu):
    assert ops.select("fused", [gpu, HOST]) == ["cuda", "native"]
    yield
    ops.select("auto", [])


def step(master, grad):
    scaling = ops.GradScaling(0.5, clip=ops.clip_factor(ops.measure([grad])[0], 1.0))
    moments = [torch.zeros_like(master)], [torch.zeros_like(master)]
    ops.adamw_([master], [grad], *moments, step=1, scaling=scaling, **ADAM)


@pytest.mark.parametrize("case", [*CASES, *LAYER_CASES], ids=lambda case: case.__name__)
def test_case(case, gpu):
    case(gpu)


def test_124_million_elements_match_float64_and_repeat(gpu):
    flat = torch.randn(124_439_808, device=gpu)
    first = ops.grad_stats(flat)
    assert first.norm == pytest.approx(flat.double().norm().item(), rel=1e-6)
    assert all(ops.grad_stats(flat) == first for _ in range(20))


def test_more_than_2_to_the_31_elements(gpu):
    huge = torch.zeros(2**31 + 8, dtype=torch.float16, device=gpu)
    huge[-1] = 3
    assert ops.grad_stats(huge) == (3, 2_147_483_655, 0)
    ops.scale_([huge], ops.GradScaling(clip=2.0))
    assert huge[-2:].tolist() == [0, 6]


def test_a_list_on_the_host_and_every_gpu():
    devices = [HOST, *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    tensors = [tensor for seed, device in enumerate(devices) for tensor in random_tensors(seed, device)]
    for p in (2, math.inf):
        assert_measures(tensors, p)
        assert_measures(tensors[::-1], p)
    parameters = [torch.zeros_like(tensor) for tensor in tensors]
    for parameter, tensor in zip(parameters, tensors, strict=True):
        parameter.grad = tensor
    shardtrain.clip_grad_norm_(parameters[::-1], 100.0)
    assert ops.grad_stats(tensors).norm == pytest.approx(100, rel=5e-3)
    assert torch.cuda.current_device() == 0


def test_the_gpu_and_the_host_update_alike_bit_for_bit(gpu):
    start = torch.randn(4, 100_003, generator=torch.Generator().manual_seed(0))
    start[3].abs_()
    states = [start.to(gpu), start]
    for state in states:
        ops.adamw_(*([row] for row in state), step=3, scaling=ops.GradScaling(0.3, clip=0.7), **ADAM)
    assert_same(*states)


def test_launches_follow_torchs_current_stream(gpu):
    grad = torch.zeros(10_000, device=gpu)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        ops.measure([grad])
        torch.cuda._sleep(200_000_000)  # on any other stream the kernel would run before the fill
        grad.fill_(1)
        assert ops.grad_stats(grad).norm == 100


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_never_waits_for_the_gpu(gpu):
    master, grad = torch.ones(2, 1000, device=gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(master, grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (master < 1).all()
