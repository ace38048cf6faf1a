"""The parameters that an optimizer is to take over, and where they live."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.core.mesh import Mesh
from shardtrain.core.parameters import name_parameters, repeated_blocks, shardable
from shardtrain.parallel.zero.store import Structure


@dataclass(frozen=True)
class LocalParameters:
    parameters: Sequence[nn.Parameter]
    """Those that this rank computes with."""
    names: Sequence[str]
    """Of all the model's parameters, in order, on whichever rank they are."""
    structure: Structure
    mesh: Mesh
    device: torch.device
    source: WeightSource | None = None
    losses_are_means: bool = False
    """Each data rank's loss is its own mean, not its share of the global one, so gradients are averaged."""
    bitwise: bool = False
    """The data ranks take the pieces of a batch in turn, and no layout may change a bit of the update."""

    @classmethod
    def of_own_loop(
        cls, model: nn.Module | Iterable[nn.Parameter], group: dist.ProcessGroup | None, zero: int
    ) -> "LocalParameters":
        if isinstance(model, nn.Module):
            named = list(model.named_parameters())
            structure = Structure([model], list(dict.fromkeys(repeated_blocks(model))), in_own_loop=True)
        elif zero == 3:
            raise Refusal("zero=3 gathers weights block by block, so pass the model, not its parameters.")
        else:
            named = [(f"parameter{index}", p) for index, p in enumerate(dict.fromkeys(model))]
            structure = Structure(in_own_loop=True)
        named = list(shardable(named))
        devices = {parameter.device for _, parameter in named}
        if len(devices) != 1 or torch.device("meta") in devices:
            raise Refusal(
                "The parameters must all be on one real device, but they are on: "
                f"{', '.join(sorted(map(str, devices))) or 'none, as there are no parameters'}."
            )
        name_parameters(named)
        parameters = [parameter for _, parameter in named]
        names = [Layout.of(parameter).name for parameter in parameters]
        mesh = Mesh.data_parallel(Axis.of(group), zero=zero)
        return cls(parameters, names, structure, mesh, devices.pop(), losses_are_means=True)
