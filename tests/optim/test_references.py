"""One process, ordinary parameters: each optimizer against torch.optim or its paper."""

import copy

import pytest
import torch

from shardtrain.core.errors import Refusal
from shardtrain.optim.adafactor import Adafactor
from shardtrain.optim.adamw import AdamW
from shardtrain.optim.came import CAME
from shardtrain.optim.lamb import LAMB
from shardtrain.optim.muon import Muon
from shardtrain.optim.radam import RAdam
from shardtrain.optim.sgd import SGD

SHAPES = [(7, 5), (4, 9), (6,), (), (2, 3, 4)]
ADAM = {"lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}
ALL = [AdamW, SGD, RAdam, LAMB, Adafactor, CAME, Muon]


def problem(shapes=SHAPES, num_steps=12):
    generator = torch.Generator().manual_seed(0)
    draws = [[torch.randn(shape, generator=generator) for shape in shapes] for _ in range(num_steps + 1)]
    # Gradients that grow make the clipping of updates bite.
    return draws[0], [[grad * 1.5**step / 10 for grad in grads] for step, grads in enumerate(draws[1:])]


def step_through(optimizer, params, steps):
    for grads in steps:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.to(param.dtype, copy=True)
        optimizer.step()
        for param, grad in zip(params, grads, strict=True):
            assert torch.equal(param.grad, grad.to(param.dtype)), "the gradient was overwritten"


def movement(kind, options, shapes=SHAPES, dtype=torch.float32):
    starts, steps = problem(shapes)
    params = [torch.nn.Parameter(start.to(dtype, copy=True)) for start in starts]
    step_through(kind(params, **options), params, steps)
    return [param.detach().double() - start for param, start in zip(params, starts, strict=True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AdamW, ADAM),
        (SGD, {"lr": 0.01}),
        (SGD, {"lr": 0.01, "weight_decay": 0.1, "momentum": 0.9}),
        (SGD, {"lr": 0.01, "momentum": 0.9, "nesterov": True}),
        (RAdam, {**ADAM, "decoupled_weight_decay": True}),
        (RAdam, {**ADAM, "decoupled_weight_decay": False}),
        (Adafactor, {"lr": 0.01, "weight_decay": 0.1}),
        (Adafactor, {"lr": 0.5, "beta2_decay": -0.5, "eps": (0.3, 0.9), "d": 1.1}),
    ],
)
def test_equals_its_torch_namesake(kind, options, dtype):
    expected = movement(getattr(torch.optim, kind.__name__), options, dtype=torch.float64)
    tolerance = 3e-6 if dtype == torch.float32 else 1e-12
    torch.testing.assert_close(movement(kind, options, dtype=dtype), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("adjust", "nesterov"), [("original", True), ("match_rms_adamw", False)])
def test_muon_equals_torch_when_both_iterate_in_fp32(adjust, nesterov, monkeypatch):
    options = {"lr": 0.02, "weight_decay": 0.1, "momentum": 0.9, "nesterov": nesterov, "adjust_lr_fn": adjust}
    ours = movement(Muon, options, SHAPES[:2])
    torch.testing.assert_close(ours, movement(torch.optim.Muon, options, SHAPES[:2]), rtol=0, atol=4e-3)
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    torch.testing.assert_close(ours, movement(torch.optim.Muon, options, SHAPES[:2]), rtol=0, atol=2e-6)


def test_muon_leaves_vectors_and_marked_groups_to_adamw():
    def marked(params, **options):
        return Muon([{"params": params[:2], "orthogonalize": False}, {"params": params[2:]}], **options)

    torch.testing.assert_close(movement(marked, ADAM), movement(torch.optim.AdamW, ADAM), rtol=0, atol=2e-6)


def bert_adam_paper(x, grads, lr, weight_decay, betas, eps, bias_correction):
    m = v = 0
    for g in grads:
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
        x = x - lr * (m / (v.sqrt() + eps) + weight_decay * x)
    return x


def lamb_paper(x, grads, lr, weight_decay, betas, eps):
    m = v = 0
    for t, g in enumerate(grads, 1):
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
        r = m / (1 - betas[0] ** t) / ((v / (1 - betas[1] ** t)).sqrt() + eps) + weight_decay * x
        x = x - lr * x.norm() / r.norm() * r
    return x


def came_paper(x, grads, lr, weight_decay, betas, eps, d):
    def moved(old, values, beta):
        sums = (values.sum(-1, keepdim=True), values.sum(-2, keepdim=True)) if x.dim() > 1 else (values, 0)
        return [beta * before + (1 - beta) * now for before, now in zip(old, sums, strict=True)]

    def estimate(r, c):
        return r @ c / r.sum(-2, keepdim=True) if x.dim() > 1 else r

    m, second, instability = 0, (0, 0), (0, 0)
    for g in grads:
        second = moved(second, g**2 + eps[0], betas[1])
        u = g / estimate(*second).sqrt()
        u = u / max(1, u.square().mean().sqrt() / d)
        m = betas[0] * m + (1 - betas[0]) * u
        instability = moved(instability, (u - m) ** 2 + eps[1], betas[2])
        x = x - lr * weight_decay * x - lr * (m / estimate(*instability).sqrt() if x.dim() > 1 else m)
    return x


@pytest.mark.parametrize(
    ("kind", "paper", "options"),
    [
        (AdamW, bert_adam_paper, {**ADAM, "bias_correction": False}),
        (LAMB, lamb_paper, ADAM),
        (CAME, came_paper, {**ADAM, "betas": (0.8, 0.9, 0.95), "eps": (1e-3, 1e-2), "d": 1.5}),
    ],
)
def test_equals_its_paper_in_float64(kind, paper, options):
    starts, steps = problem()
    expected = [
        paper(start.double(), [grads[index].double() for grads in steps], **options) - start
        for index, start in enumerate(starts)
    ]
    torch.testing.assert_close(movement(kind, options), expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("kind", ALL)
def test_zero_weights_move_and_zero_gradients_give_no_nan(kind):
    params = [torch.nn.Parameter(torch.zeros(shape)) for shape in SHAPES]
    optimizer = kind(params)
    step_through(optimizer, params, [[torch.zeros(shape) for shape in SHAPES]])
    assert not any(param.any() for param in params)
    corners = [torch.zeros(shape) for shape in SHAPES]
    for corner in corners:
        corner.view(-1)[0] = 1
    step_through(optimizer, params, [corners])
    for param in params:
        assert param.view(-1)[0] < 0 and not param.view(-1)[1:].any()


@pytest.mark.parametrize("kind", ALL)
def test_state_dict_continues_bit_for_bit(kind):
    starts, steps = problem()
    params = [torch.nn.Parameter(start) for start in starts]
    optimizer = kind(params)
    step_through(optimizer, params, steps[:5])
    twins = copy.deepcopy(params)
    resumed = kind(twins)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step_through(optimizer, params, steps[5:])
    step_through(resumed, twins, steps[5:])
    torch.testing.assert_close(twins, params, rtol=0, atol=0)


def test_strided_parameters_closures_and_missing_gradients():
    def run(kind):
        used, unused = torch.nn.Parameter(torch.arange(6.0).view(2, 3).T), torch.nn.Parameter(torch.ones(2))
        loss = kind([used, unused], **ADAM).step(lambda: used.square().sum().backward() or 7)
        return loss, used, unused

    torch.testing.assert_close(run(AdamW), run(torch.optim.AdamW))


def test_sparse_gradients_are_refused():
    table = torch.nn.Embedding(3, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(Refusal, match="sparse=False"):
        AdamW(table.parameters()).step()
