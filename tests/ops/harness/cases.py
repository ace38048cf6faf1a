"""Each case takes a device, and checks the public passes there against float64 or torch's own."""

import math
import random
from itertools import pairwise

import pytest
import torch

from shardtrain import ops
from shardtrain.ops import GradScaling, nf4
from shardtrain.ops.reference import NF4_LEVELS
from shardtrain.ops.table import CHUNK

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
NORMS = (1, 2, 3.5, 700, math.inf)
ADAM = {"lr": 0.03, "betas": (0.9, 0.95), "eps": 1e-6, "weight_decay": 0.1}
CASES = []


def case(function):
    CASES.append(function)
    return function


def placed(values, device, dtype, offset):
    """A copy that starts `offset` elements into its allocation and ends with it, for AddressSanitizer."""
    buffer = torch.full((offset + values.numel(),), 9, dtype=dtype, device=device)
    return buffer[offset:].copy_(values)


def random_tensors(seed, device, dtypes=DTYPES, sizes=None):
    """Sizes around vector and chunk boundaries, at any alignment, with a tenth zeros."""
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sizes = sizes or [
        0,
        1,
        choose.randint(2, 70),
        0,
        choose.randint(71, 5000),
        CHUNK + choose.randint(-9, 9),
        0,
    ]
    tensors = []
    for size in sizes:
        values = torch.randn(size, generator=generator) * (torch.rand(size, generator=generator) > 0.1)
        tensors.append(placed(values, device, choose.choice(dtypes), choose.choice([0, 0, 0, 1, 2, 3, 5])))
    return tensors


def flat64(tensors):
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def assert_measures(tensors, p, scaling=None):
    scaling, stored = scaling or GradScaling(), flat64(tensors)
    magnitudes = (
        (stored * scaling.unscale).abs().clamp(max=math.inf if scaling.clamp is None else scaling.clamp)
    )
    norm = largest = magnitudes.max().item()
    if 0 < largest < math.inf and p != math.inf:
        norm = largest * ((magnitudes / largest) ** p).sum().item() ** (1 / p)
    record = ops.measure(tensors, p, scaling)
    assert (record.dtype, record.device) == (torch.float64, tensors[0].device)
    assert record[0].item() == pytest.approx(norm, rel=1e-6, abs=0, nan_ok=True), (p, scaling)
    assert record[1:].tolist() == [(stored == 0).sum().item(), (~stored.isfinite()).sum().item()]


def assert_same(got, expected):
    torch.testing.assert_close(got.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


@case
def statistics_match_float64(device):
    for seed, p in enumerate(NORMS):
        assert_measures(random_tensors(seed, device), p)
        assert_measures(random_tensors(seed + 10, device), p, GradScaling(0.3, clamp=0.25, clip=0.1))


@case
def statistics_with_known_answers(device):
    def stats(*values, dtype=torch.float32):
        return ops.grad_stats([torch.tensor(values, dtype=dtype, device=device)])

    assert stats(3000, 4000, dtype=torch.float16) == (5000, 0, 0)
    assert stats(0, -0.0, 1e-40, 1) == stats(0, -0.0, 1e-40, 1, dtype=torch.bfloat16) == (1, 2, 0)
    assert stats(0, -0.0, 6e-8, dtype=torch.float16) == (2**-24, 2, 0)
    assert stats(0, 0, 0) == (0, 3, 0)
    assert stats() == (0, 0, 0)
    tiny = torch.tensor([1e-38], device=device)
    assert ops.measure([tiny], scaling=GradScaling(unscale=2**-24))[1] == 0


@case
def powers_that_leave_the_range_of_fp32(device):
    values = torch.randn(300, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    for magnitude in (1e-42, 1e-25, 1e-19, 1e19, 5e37):
        for p in (1, 2, 40.5):
            assert_measures([(values * magnitude).float().to(device), torch.zeros(3, device=device)], p)
    spread = [(values * 10.0**exponent).float().to(device) for exponent in (-30, 30, 0)]
    assert_measures(spread, 2)
    assert_measures(spread, 1e30)
    assert_measures(spread, 2, GradScaling(clamp=1e-28))
    assert_measures(spread, 2, GradScaling(clamp=0.0))


@case
def non_finite_values_are_counted_and_reach_the_norm(device):
    for seed, p in enumerate(NORMS):
        tensors = random_tensors(seed, device, sizes=[40, 700, 9])
        tensors[0][-1], tensors[1][seed], tensors[1][600] = -math.inf, math.inf, math.inf
        assert_measures(tensors, p)
        assert_measures(tensors, p, GradScaling(0.5, clamp=1.0))
        tensors[seed % 3][5] = math.nan
        assert_measures(tensors, p, GradScaling(0.5, clamp=1.0 if seed % 2 else None))


@case
def scaling_matches_float64(device):
    on_device = torch.tensor(0.25, device=device)
    for seed, (clamp, clip) in enumerate([(None, 0.7), (0.2, 1.0), (0.2, on_device), (None, on_device)]):
        tensors = random_tensors(seed, device)
        tensors[4][:3] = torch.tensor([math.nan, math.inf, -math.inf])
        bound = clamp or math.inf
        expected = [(tensor.cpu().double() * 0.3).clamp(-bound, bound) * float(clip) for tensor in tensors]
        ops.scale_(tensors, GradScaling(0.3, clamp, clip))
        for tensor, exact in zip(tensors, expected, strict=True):
            rtol = torch.finfo(tensor.dtype).eps / 2 + 2e-7
            torch.testing.assert_close(tensor.cpu().double(), exact, rtol=rtol, atol=3e-8, equal_nan=True)
            assert (tensor._base[: tensor.storage_offset()] == 9).all()


@case
def strided_tensors_give_the_right_answer(device):
    whole = torch.randn(4, 6, 10, generator=torch.Generator().manual_seed(0)).to(device)
    views = [whole[0].T, whole[1, ::2, 1::3], whole[2].flatten()]
    assert_measures([*views, whole[3, 0, :1].expand(50), whole[3].double()], 2)
    expected = whole.clone()
    for view in (expected[0], expected[1, ::2, 1::3], expected[2]):
        view *= 0.5
    ops.scale_(views, GradScaling(clip=0.5))
    assert_same(whole, expected)

    def updated(grad):
        master, exp_avg, exp_avg_sq = torch.ones(3, *grad.shape, device=device)
        ops.adamw_([master], [grad], [exp_avg], [exp_avg_sq], step=1, **ADAM)
        return master

    torch.testing.assert_close(updated(whole[0].T), updated(whole[0].T.contiguous()))


@case
def updates_match_torch_adamw_in_float64(device):
    sizes = [0, 1, 37, 4099, 0, CHUNK + 3]
    masters, exp_avgs, exp_avg_sqs, slows = (
        random_tensors(seed, device, DTYPES[:1], sizes) for seed in range(4)
    )
    weights = [placed(master, device, DTYPES[i % 3], i % 2) for i, master in enumerate(masters)]
    for moment in exp_avgs + exp_avg_sqs:
        moment.zero_()
    exact, exact_slow = flat64(masters), flat64(slows)
    optimizer = torch.optim.AdamW([exact], **ADAM)
    for step in range(1, 5):
        grads = random_tensors(10 + step, device, sizes=sizes)
        stored, syncs, clamp = flat64(grads), step % 2 == 0, 0.4 if step > 2 else None
        exact.grad = (stored * 0.5).clamp(-(clamp or math.inf), clamp or math.inf) * 0.75
        optimizer.step()
        if syncs:
            exact.copy_(exact_slow.lerp_(exact, 0.3))
        scaling = GradScaling(0.5, clamp, torch.tensor(0.75, device=device) if syncs else 0.75)
        extras = {"scaling": scaling, "weights": weights, "slows": slows if syncs else None, "alpha": 0.3}
        ops.adamw_(masters, grads, exp_avgs, exp_avg_sqs, step=step, **ADAM, **extras)

        state = optimizer.state[exact]
        pairs = [(masters, exact), (slows, exact_slow), (exp_avgs, state["exp_avg"])]
        for got, wanted in [*pairs, (exp_avg_sqs, state["exp_avg_sq"])]:
            torch.testing.assert_close(flat64(got), wanted, rtol=1e-6, atol=5e-7)
        assert_same(flat64(grads), stored)
        for weight, master in zip(weights, masters, strict=True):
            assert_same(weight, master.to(weight.dtype))


@case
def update_without_bias_correction(device):
    master, grad, exp_avg, exp_avg_sq = torch.tensor([[1.0], [2], [0], [0]], device=device)
    settings = {"lr": 0.1, "betas": (0.5, 0.75), "eps": 0.0, "weight_decay": 0.1, "bias_correction": False}
    ops.adamw_([master], [grad], [exp_avg], [exp_avg_sq], step=2, **settings)
    assert (master.item(), exp_avg.item(), exp_avg_sq.item()) == (pytest.approx(0.99 - 0.1), 1, 1)


@case
def an_update_is_the_same_wherever_the_shards_are_cut(device):
    def updated(cuts):
        state = torch.randn(5, 3000, generator=torch.Generator().manual_seed(0)).to(device)
        state[3].abs_()
        weights = torch.empty(3000, dtype=torch.bfloat16, device=device)
        *columns, slows, copies = ([row[a:b] for a, b in pairwise(cuts)] for row in (*state, weights))
        ops.adamw_(*columns, step=3, scaling=GradScaling(0.3, clip=0.7), weights=copies, slows=slows, **ADAM)
        return torch.cat([state.flatten(), weights.float()])

    assert_same(updated([0, *sorted(random.Random(0).sample(range(3000), 30)), 3000]), updated([0, 3000]))


@case
def sixteen_bit_conversions_are_exact(device):
    for dtype in DTYPES[1:]:
        every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        every = every[~(every.float().abs() < 2.0**-125)]  # a GPU flushes fp32's subnormals
        negated = every.to(device, copy=True)
        ops.scale_([negated], GradScaling(clip=-1.0))
        assert_same(negated, -every)

        # Ties, and the floats on each side of them.
        ties = ((every[:-1].double() + every[1:].double()) / 2).float()[::3]
        ties = torch.cat([ties, torch.tensor([65520.0, 2.0**-25, 3.4e38, -math.inf])])
        values = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)]).to(device)
        weights, zeros = torch.empty_like(values, dtype=dtype), torch.zeros(3, len(values), device=device)
        ops.adamw_([values.clone()], *([row] for row in zeros), weights=[weights], step=1, **ADAM | {"lr": 0})
        assert_same(weights, values.to(dtype))


@case
def long_lists(device):
    sizes = random.Random(0).choices([0, 1, 5, 33, 200], k=180)
    assert_measures(random_tensors(0, device, sizes=sizes), 2)


def assert_cross_entropy(logits, transform, *, one_pass):
    """Against autograd in float64. The first row's target is the last column, and two rows have none."""
    (height, width), device = logits.shape, logits.device
    targets = torch.tensor([width - 1, -100, width, *(7 * row % width for row in range(height - 3))])
    weights, here = torch.linspace(2, 0, height), (targets >= 0) & (targets < width)
    exact = logits.cpu().double().requires_grad_()
    seen = exact * transform.scale
    seen = transform.cap * (seen / transform.cap).tanh() if transform.cap else seen
    picked = seen[range(height), targets.clamp(0, width - 1)].where(here, 0)
    ((seen.logsumexp(1) - picked) * weights).sum().backward()

    targets, weights = targets.to(device), weights.to(device)
    statistics = ops.softmax_statistics(logits, targets, transform, weights if one_pass else None)
    if not one_pass:
        ops.softmax_gradient_(logits, targets, transform, weights, statistics[0])
    expected = torch.stack([seen.logsumexp(1), picked]).detach()
    torch.testing.assert_close(statistics.cpu().double(), expected, rtol=1e-6, atol=1e-5)
    tolerance = max(torch.finfo(logits.dtype).eps, 2e-5)
    torch.testing.assert_close(logits.cpu().double(), exact.grad, rtol=tolerance, atol=2e-6)


@case
def cross_entropy_matches_float64(device):
    transforms = [ops.LogitTransform(), ops.LogitTransform(0.3), ops.LogitTransform(2, cap=7)]
    for seed, width in enumerate([1, 7, 64, 301, 1031, 2050, 5, 1500, 33]):
        dtype, transform = DTYPES[seed % 3], transforms[seed // 3]
        values = 6 * torch.randn(5, width + seed % 4, generator=torch.Generator().manual_seed(seed))
        padded = values.to(device, dtype, copy=True)
        assert_cross_entropy(padded[:, :width], transform, one_pass=seed % 2 == 0)
        assert_same(padded[:, width:], values[:, width:].to(dtype))


@case
def cross_entropy_of_extreme_logits(device):
    rows = [[1e4, 1e4, -1e4], [-math.inf, 0, 0], [-3e38, -3e38, -3e38], [0, math.nan, 0], [0, math.inf, 0]]
    logits, targets = torch.tensor(rows, device=device), torch.ones(5, dtype=torch.int64, device=device)
    log_totals, picked = ops.softmax_statistics(logits, targets, ops.LogitTransform(), targets.float()).cpu()
    assert log_totals[:3].tolist() == pytest.approx([1e4 + math.log(2), math.log(2), -3e38])
    assert logits[:2].flatten().tolist() == pytest.approx([0.5, -0.5, 0, 0, -0.5, 0.5], abs=1e-3)
    assert not (log_totals - picked)[3:].isfinite().any()


def scrambled(x):
    for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1):
        x = (x ^ x >> shift) * factor % 2**32
    return x


@case
def dropout_matches_whole_numbers_in_python(device):
    rng = random.Random(0)
    for seed, width in enumerate([1, 7, 64, 301, 1031, 20]):
        dtype, site, first = DTYPES[seed % 3], rng.getrandbits(32), rng.randrange(5000)
        rows = [(rng.getrandbits(32), rng.randint(-50, 50)) for _ in range(3)]
        starts = [scrambled(key ^ site) + (offset + first) * 0x9E3779B9 for key, offset in rows]
        bits = [[scrambled((start + n * 0x9E3779B9) % 2**32) for n in range(width)] for start in starts]
        factors = (torch.tensor(bits) >= 2**30) * (4 / 3)
        values = torch.randn(3 * width, generator=torch.Generator().manual_seed(seed))
        x = placed(values, device, dtype, seed).view(3, width).requires_grad_()
        keys = torch.tensor([key + offset * 2**32 for key, offset in rows], device=device)
        result = ops.dropout(x, ops.Mask(keys, site, first, 0.25))
        result.backward(x.detach())
        for found in result.detach(), x.grad:
            assert_same(found, (x.detach().cpu().float() * factors).to(dtype))


@case
def nf4_rows_give_their_levels_times_their_scales(device):
    generator = torch.Generator().manual_seed(0)
    shapes = [(1152, 64), (96, 32), (48, 16), (1032, 8), (20, 4), (6, 2), (37, 1)]
    for number, (width, group) in enumerate(shapes):
        codes = torch.randint(16, (2, width), generator=generator, dtype=torch.uint8)
        scales = torch.rand(2, width // group, generator=generator) * 10.0 ** (number - 3)
        exact = torch.tensor(NF4_LEVELS)[codes.int()] * scales.repeat_interleave(group, dim=1)
        for dtype in DTYPES:
            found = nf4.dequantize(nf4.pack(codes, scales).to(device), width, group, dtype)
            assert_same(found, exact.to(dtype))
