import copy
import inspect
import math

import pytest
import torch
from torch import nn

import shardtrain
from shardtrain import ops
from shardtrain.core.errors import Refusal


@pytest.fixture(params=["fused", "torch"], autouse=True)
def mode(request, no_lasting_choice):
    ops.select(request.param, [torch.device("cpu")])


def with_grad(*values, dtype=torch.float32):
    parameter = torch.zeros(len(values), dtype=dtype, requires_grad=True)
    parameter.grad = torch.tensor(values, dtype=dtype)
    return parameter


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("clip_grad_norm_", (0.1, p)) for p in (1, 2, 3, math.inf, "inf")),
        ("clip_grad_norm_", (1e9,)),
        ("clip_grad_value_", (0.5,)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_clips_match_their_namesakes(name, arguments, dtype):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(4, 5)).to(dtype, memory_format=torch.channels_last)
    ours[1].bias.requires_grad_(False)
    theirs, images = copy.deepcopy(ours), torch.randn(2, 3, 6, 6, dtype=dtype)
    results = []
    for model, module in ((ours, shardtrain), (theirs, nn.utils)):
        model(images).square().sum().backward()
        returned = getattr(module, name)(model.parameters(), *arguments)
        results.append([returned, *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(*results)
    assert list(inspect.signature(getattr(shardtrain, name)).parameters) == list(
        inspect.signature(getattr(nn.utils, name)).parameters
    )


def test_a_norm_beyond_fp16_still_clips():
    parameter = with_grad(45_000, 60_000, dtype=torch.float16)
    assert shardtrain.clip_grad_norm_(parameter, 1.0).item() == pytest.approx(75_000, rel=1e-3)
    assert parameter.grad.tolist() == pytest.approx([0.6, 0.8], rel=1e-3)


def test_a_parameter_listed_twice_counts_once():
    parameter = with_grad(3, 4)
    assert shardtrain.clip_grad_norm_([parameter, parameter], 1.0) == 5
    assert parameter.grad.tolist() == pytest.approx([0.6, 0.8])


def test_a_non_finite_norm_can_be_an_error():
    parameter = with_grad(math.inf, 4)
    with pytest.raises(RuntimeError, match="non-finite"):
        shardtrain.clip_grad_norm_(parameter, 1.0, error_if_nonfinite=True)
    assert parameter.grad.tolist() == [math.inf, 4]


def test_missing_gradients():
    assert shardtrain.clip_grad_norm_([torch.ones(2)], 1.0) == 0
    assert ops.count_zeros(iter([None, torch.tensor([0.0, -0.0, 1e-40, 1]), torch.tensor(0.0)])) == 3


def test_bad_requests_change_nothing():
    parameter, sparse = with_grad(3, 4), with_grad(0, 1)
    sparse.grad = sparse.grad.to_sparse()
    for clip in (shardtrain.clip_grad_norm_, shardtrain.clip_grad_value_):
        with pytest.raises(Refusal, match="0 or more"):
            clip(parameter, -1)
        with pytest.raises(Refusal, match="sparse=False"):
            clip([parameter, sparse], 1)
    assert parameter.grad.tolist() == [3, 4]
