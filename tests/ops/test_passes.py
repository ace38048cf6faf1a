import math
import mmap
from functools import cache
from unittest import mock

import pytest
import torch

from ops.harness.cases import ADAM, CASES, DTYPES, assert_same, random_tensors
from ops.harness.shim import HOST, cuda_on_host, running_on
from shardtrain import ops
from shardtrain.core.errors import Refusal
from shardtrain.ops import compiler, selection
from shardtrain.ops.backend import Irregular
from shardtrain.ops.native import NativeKernels
from shardtrain.ops.reference import REFERENCE
from shardtrain.ops.table import build_table


@cache
def portable():
    with mock.patch.object(compiler, "instruction_set", lambda: "portable"):
        return NativeKernels(compiler.load_library())


BACKENDS = {
    "torch": lambda: running_on(REFERENCE),
    "native": lambda: running_on(selection.fused_backend(HOST)),
    "portable": lambda: running_on(portable()),
    "cuda_on_host": cuda_on_host,
}


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def updated(sizes):
    masters, exp_avgs, squares, slows = (random_tensors(seed, HOST, DTYPES[:1], sizes) for seed in range(4))
    grads, weights = (random_tensors(seed, HOST, sizes=sizes) for seed in (4, 5))
    squares = [tensor.abs_() for tensor in squares]
    for step, clamp in ((1, None), (2, 0.2)):
        extras = {
            "scaling": ops.GradScaling(0.3, clamp, 0.7),
            "weights": weights,
            "slows": slows,
            "alpha": 0.3,
        }
        ops.adamw_(masters, grads, exp_avgs, squares, step=step, **ADAM, **extras)
    return torch.cat([*masters, *exp_avgs, *squares, *slows, *weights])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_case(case, backend):
    with BACKENDS[backend]():
        case(HOST)


def test_the_kernels_update_alike_bit_for_bit():
    results = []
    for backend in ("native", "portable", "cuda_on_host"):
        with BACKENDS[backend]():
            results.append(updated([20_001, 77, 4096]))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_thread_count_changes_no_bit(backend, threads):
    sizes = [700_001, 5, 0, 40_000]
    tensors, results = random_tensors(0, HOST, sizes=sizes), []
    for count in (1, 2, 3):
        threads(count)
        with BACKENDS[backend]():
            results.append(torch.cat([*(ops.measure(tensors, p) for p in (1, 2, 2.5)), updated(sizes)]))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


def test_the_norm_of_124_million_elements():
    ops.select("fused", [HOST])
    block = torch.randn(124_439_808 // 256, generator=torch.Generator().manual_seed(0))
    flat = block.repeat(256)
    assert ops.grad_stats(flat).norm == pytest.approx(16 * block.double().norm().item(), rel=1e-7)
    # Equal terms are the worst case, since their rounding errors do not cancel.
    flat.fill_(0.1)
    assert ops.grad_stats(flat).norm == pytest.approx(math.sqrt(len(flat)) * flat[0].item(), rel=1e-6)


def test_more_than_2_to_the_31_elements():
    ops.select("fused", [HOST])
    # Pages that are only read take no memory.
    huge = torch.frombuffer(mmap.mmap(-1, 2 * (2**31 + 8), flags=mmap.MAP_PRIVATE), dtype=torch.float16)
    huge[-1] = 3
    assert ops.grad_stats(huge) == (3, 2_147_483_655, 0)
    with cuda_on_host() as cupy:
        cupy.first_block = 2**31 // 16384 - 1  # the host would take minutes over them all
        ops.scale_([huge], ops.GradScaling(clip=2.0))
    assert huge[-2:].tolist() == [0, 6]


def test_the_host_builds_the_same_table_as_python():
    native = selection.fused_backend(HOST)
    assert native._describe is not None
    sizes = [0, 3, 40_000, 0, 16384, 1]
    column = random_tensors(0, HOST, DTYPES[:1], sizes)
    columns = [column, random_tensors(1, HOST, sizes=sizes), column, column, None, column]
    fast, slow = native.table(columns), build_table(columns, HOST)
    assert fast.num_chunks == slow.num_chunks == 6
    assert (fast.rows[:, :2] == slow.rows[:, :2]).all()
    assert (fast.rows == slow.rows)[fast.rows[:, 1] > 0].all()

    ones = torch.ones(4)
    misfits = [ones[:3], torch.ones(8)[::2], ones.double(), ones.int(), ones.to("meta"), ones.to_sparse()]
    for columns in [*([[ones], [misfit]] for misfit in misfits), [[ones.half()], [ones]]]:
        for build in (native.table, lambda columns: build_table(columns, HOST)):
            with pytest.raises(Irregular):
                build(columns)


def test_each_device_gets_its_own_tensors():
    with running_on(mock.Mock(wraps=selection.fused_backend(HOST))) as host:
        elsewhere = selection._chosen[torch.device("meta")] = mock.Mock()
        elsewhere.measure.return_value = torch.tensor([12.0, 5, 1], dtype=torch.float64)
        remote = torch.ones(7, device="meta")
        with mock.patch("shardtrain.ops.passes.is_regular", lambda row: True):
            assert ops.grad_stats([torch.tensor([3.0, 0]), remote, torch.tensor([4.0])]) == (13, 6, 1)
    assert [len(backend.measure.call_args.args[0]) for backend in (host, elsewhere)] == [2, 1]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_lists_that_do_not_match_change_nothing(backend):
    master, other = torch.ones(4), torch.ones(4)
    for grads in ([other], [other, torch.ones(5)]):
        with BACKENDS[backend](), pytest.raises(ValueError, match="differ"):
            ops.adamw_([master] * 2, grads, [other] * 2, [other] * 2, step=1, **ADAM)
    assert master.tolist() == other.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("norms", "p", "expected"),
    [
        ([3, 4], 2, 5),
        ([3, 4], 1, 7),
        ([3e30, 4e30], 1000, 4e30),
        ([0, 0], 3, 0),
        ([math.inf, 1], 2, math.inf),
        ([1, math.nan], math.inf, math.nan),
        ([math.inf, math.nan], 2, math.nan),
    ],
)
def test_combine(norms, p, expected):
    records = torch.tensor([[norm, 2**40 + 1, 1] for norm in norms], dtype=torch.float64)
    norm, zeros, nonfinite = ops.combine(records, p).tolist()
    assert (norm, zeros, nonfinite) == (pytest.approx(expected, rel=1e-12, nan_ok=True), 2**41 + 2, 2)


def test_nothing_to_measure():
    assert ops.measure([]).tolist() == ops.combine(torch.zeros(0, 3), 2).tolist() == [0, 0, 0]


@pytest.mark.parametrize("p", [0.5, 0, -math.inf, math.nan])
def test_a_p_that_gives_no_norm_is_refused(p):
    with pytest.raises(Refusal, match="norm_type"):
        ops.measure([torch.ones(2)], p)
