import pytest
import torch

from shardtrain.core.axis import Axis
from shardtrain.parallel.output import _join
from shardtrain.parallel.pipeline.stages import _editable


@pytest.mark.parametrize("passed_on", [_editable, lambda x: _join(x, Axis())], ids=["stage", "output"])
def test_a_gradient_penalty_sees_through_what_only_passes_a_tensor_on(passed_on):
    x = torch.tensor([2.0], requires_grad=True)
    (slope,) = torch.autograd.grad(passed_on(x * x).square(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope, x)
    assert (slope.item(), curvature.item()) == (4 * 2**3, 12 * 2**2)
