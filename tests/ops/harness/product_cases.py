"""The host's products and attention on seeded random inputs, against float64."""

import random
from itertools import accumulate

import torch

from ops.harness.cases import DTYPES
from shardtrain.ops.host_attention import attend_on_host
from shardtrain.ops.host_products import product


def matrix(rng, height, width, dtype):
    """In rows or in columns, or with gaps in both. It lies among NaNs, which a stray read would spread."""
    values, gap = torch.randn(height, width).to(dtype), rng.choice([1, 1, 1, 2])
    is_transposed = rng.random() < 0.5
    values = values.T if is_transposed else values
    view = values.new_full((len(values) + 2, values.size(1) * gap + 3), torch.nan)[1:-1, 1:-2:gap].copy_(
        values
    )
    return view.T if is_transposed else view


def assert_near(found, expected, scale):
    assert (found - expected).abs().max() <= max(torch.finfo(found.dtype).eps, 1e-6) * scale


def check_products(kernels, seeds):
    for seed in seeds:
        rng, _ = random.Random(seed), torch.manual_seed(seed)
        height, depth, width = (rng.randint(1, rng.choice([3, 20, 130, 900])) for _ in range(3))
        shapes = (height, depth), (depth, width), (height, width), (height, width)
        a, b, out, added = (matrix(rng, *shape, rng.choice(DTYPES)) for shape in shapes)
        added, beta, alpha = (
            rng.choice([None, out, added, added[0]]),
            rng.choice([0, 1, 0.5]),
            rng.choice([1, 3]),
        )
        expected = alpha * a.double() @ b.double() + (0 if added is None else beta * added.double())
        product(kernels, added, a, b, out, beta, alpha)
        assert_near(out, expected, expected.abs().max() + alpha * depth**0.5)
        assert (~out._base.isnan()).sum() == height * width


def plain_attention(q, k, v, lengths, key_lengths, scale, window):
    outputs = []
    for own, keys, values in zip(q.split(lengths), k.split(key_lengths), v.split(key_lengths), strict=True):
        keys, values = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (keys, values))
        distance = torch.arange(len(keys) - len(own), len(keys))[:, None] - torch.arange(len(keys))
        hidden = (distance < 0) | (distance >= (window or len(keys)))
        scores = (torch.einsum("qhd,khd->hqk", own, keys) * scale).masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
    return torch.cat(outputs)


def attention_and_gradients(seed, *, plainly=False):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    lengths = [rng.randint(1, rng.choice([2, 70, 200])) for _ in range(rng.randint(1, 3))]
    key_lengths = [length + rng.choice([0, 0, 17, 400]) for length in lengths]
    shared, group, channels, value_channels = (
        rng.randint(1, 2),
        rng.randint(1, 3),
        *rng.choices([5, 32, 72], k=2),
    )
    shapes = [
        (sum(lengths), shared * group, channels),
        (sum(key_lengths), shared, channels),
        (sum(key_lengths), shared, value_channels),
        (sum(lengths), shared * group, value_channels),
    ]
    *qkv, grad = (torch.randn(shape).to(DTYPES[seed % 3]) for shape in shapes)
    qkv, window = (
        [(x.double() if plainly else x).requires_grad_() for x in qkv],
        rng.choice([None, 1, 23, 150]),
    )
    if plainly:
        output = plain_attention(*qkv, lengths, key_lengths, 0.2, window)
    else:
        bounds = (torch.tensor([0, *accumulate(sizes)]) for sizes in (lengths, key_lengths))
        output = attend_on_host(*qkv, *bounds, 0.2, window)
    return output, *torch.autograd.grad(output, qkv, grad.to(output.dtype))


def check_attention(seeds):
    for seed in seeds:
        expected = attention_and_gradients(seed, plainly=True)
        for one, other in zip(attention_and_gradients(seed), expected, strict=True):
            assert_near(one, other, 3 * other.abs().max() + 1)
