"""The built-in experts in bf16, which on Hopper take torch's grouped product, against float64."""

from copy import deepcopy

import pytest
import torch

from shardtrain.models.moe import Experts

pytestmark = pytest.mark.gpu


def test_uneven_experts_of_which_two_get_no_token(gpu):
    torch.manual_seed(0)
    plain = Experts(64, 128, 6).bfloat16().double()
    x, weights, grad = (torch.randn(37, width).bfloat16().double() for width in (64, 2, 64))
    chosen = torch.tensor([0, 1, 3, 4])[torch.rand(37, 4).argsort()[:, :2]]

    def results(experts, device, dtype):
        tokens = x.to(device, dtype, copy=True).requires_grad_()
        output = experts(tokens, chosen.to(device), weights.to(device, dtype))
        grads = torch.autograd.grad(output, [tokens, *experts.parameters()], grad.to(device, dtype))
        return [each.detach().cpu().double() for each in (output, *grads)]

    found = results(deepcopy(plain).to(gpu, torch.bfloat16), gpu, torch.bfloat16)
    for ours, theirs in zip(found, results(plain, "cpu", torch.float64), strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert not any(stack[[2, 5]].any() for stack in found[2:])
