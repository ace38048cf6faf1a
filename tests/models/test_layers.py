import pytest
import torch
import torch.nn.functional as F

from shardtrain.models.layers import RMSNorm, swiglu


def with_gradients(function, *inputs):
    output = function(*inputs)
    weights = torch.linspace(-1, 2, output.numel()).view_as(output).bfloat16().to(output.dtype)
    return output, *torch.autograd.grad(output, inputs, weights)


def our_norm(x, weight):
    return torch.func.functional_call(RMSNorm(16, 0.01), {"weight": weight}, x)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(
    ("ours", "plain", "shape"),
    [
        (our_norm, lambda x, weight: F.rms_norm(x, [16], weight, 0.01), [16]),
        (swiglu, lambda gate, up: F.silu(gate) * up, [2, 5, 16]),
    ],
)
def test_against_torch_in_float64_while_keeping_only_the_inputs(ours, plain, shape, dtype, tolerance):
    torch.manual_seed(0)
    inputs, kept = [torch.randn(size, dtype=dtype, requires_grad=True) for size in ([2, 5, 16], shape)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        found = with_gradients(ours, *inputs)
    expected = with_gradients(plain, *(x.double() for x in inputs))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
    assert {x.dtype for x in found} == {dtype} and sum(kept) <= sum(x.numel() for x in inputs) + 10
