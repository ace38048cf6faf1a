import pytest
import torch
import torch.nn.functional as F

from ops.harness.layer_cases import LAYER_CASES
from ops.harness.shim import HOST
from ops.test_passes import BACKENDS, threads  # noqa: F401
from shardtrain import ops
from shardtrain.models import llama


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", LAYER_CASES, ids=lambda case: case.__name__)
def test_case(case, backend):
    with BACKENDS[backend]():
        case(HOST)


def layer(x, residual, weight, up, tables):
    normed, total = ops.add_rms_norm(x, residual, weight, 1e-5)
    gated = ops.glu(normed, up).unflatten(2, (-1, tables.size(-1))).transpose(1, 2)
    return ops.rotate(gated, *tables).transpose(1, 2).flatten(2) + total


def inputs_of_layer(length):
    torch.manual_seed(0)
    x, residual, up = (torch.randn(1, length, 198, requires_grad=True) for _ in range(3))
    return x, residual, torch.randn(198, requires_grad=True), up, torch.randn(2, 1, length, 66)


def test_the_thread_count_changes_no_bit(threads):  # noqa: F811
    inputs, results = inputs_of_layer(1001), []
    with BACKENDS["native"]():
        for count in 1, 3:
            threads(count)
            output = layer(*inputs)
            results.append((output, *torch.autograd.grad(output, inputs[:4], inputs[0].detach())))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_backward_keeps_only_what_each_layer_was_given(backend):
    inputs, kept = inputs_of_layer(7), []
    with BACKENDS[backend](), torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        layer(*inputs)
    # The sum and the weight; the gate and what it gates; the two tables.
    assert [x.numel() for x in kept] == [7 * 198, 198, 7 * 198, 7 * 198, 7 * 66, 7 * 66]


def test_second_derivatives_are_those_of_the_formulas():
    def formula(x, residual, weight, up, tables):
        gated = F.silu(F.rms_norm(x + residual, weight.shape, weight, 1e-5)) * up
        heads = gated.unflatten(2, (-1, 66)).transpose(1, 2)
        return llama.rotate(heads, heads, *tables)[0].transpose(1, 2).flatten(2) + x + residual

    inputs, results = inputs_of_layer(3), []
    for function in layer, formula:
        (slope,) = torch.autograd.grad(function(*inputs).square().sum(), inputs[0], create_graph=True)
        results.append(torch.autograd.grad(slope.square().mean(), inputs[:4]))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
