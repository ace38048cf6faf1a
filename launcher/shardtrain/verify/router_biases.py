"""The routers' biases, which follow the experts' loads and not a gradient."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from shardtrain.core.experts import Balance
from shardtrain.core.layout import Layout
from shardtrain.precision.master_state import join
from shardtrain.training.trainer import Trainer


def biases_of(trainer: Trainer) -> list[dict[str, torch.Tensor]]:
    """Each rank's, by name. Every rank must call it."""
    use = trainer.model.expert_use
    names = set(use.balance.biases.values()) if use else set()
    mine = {name: buffer.cpu() for name, buffer in trainer.model.buffer_values().items() if name in names}
    for master in trainer.optimizer.store.masters.values():
        if (layout := Layout.of(master)).name in names:
            mine[layout.name] = join(layout, master, trainer.device)
    return trainer.mesh.world.all_gather_objects(mine)


class PlainBiases:
    def __init__(self, model: nn.Module, balance: Balance) -> None:
        tensors = model.state_dict(keep_vars=True)
        self._biases = {name: tensors[name].data for name in balance.biases.values()}
        self._rate = balance.bias_rate
        self.is_real = torch.zeros(0, dtype=torch.bool)
        """Which tokens of the next forward pass are not padding."""
        self.loads: dict[str, torch.Tensor] = {}
        for layer, name in balance.biases.items():
            model.get_submodule(layer).register_forward_pre_hook(partial(self._count, name), with_kwargs=True)

    def compare(self, by_rank: Sequence[Mapping[str, torch.Tensor]], tolerance: float) -> dict[str, float]:
        """The worst error of each bias, in steps. The plain model then goes on from the layout's."""
        differences = {}
        for name, bias in self._biases.items():
            copies = torch.stack([found[name].flatten() for found in by_rank if name in found])
            moved, load = (copies - bias.flatten()) / self._rate, self.loads[name].float()
            # Rounding may send a few tokens elsewhere, so an expert that is near the mean may go either way.
            is_clear = (load - load.mean()).abs() > 1 + tolerance * load.mean()
            expected = torch.where(is_clear, (load.mean() - load).sign(), moved[0].round().clamp(-1, 1))
            differences[name] = float((moved - expected).abs().max())
            bias.copy_(copies[0].view_as(bias))
        return differences

    def _count(self, name: str, layer: Any, args: Any, kwargs: Any) -> None:
        chosen = [*args, *kwargs.values()][1].flatten(0, -2)[self.is_real]
        self.loads[name] = self.loads.get(name, 0) + chosen.flatten().bincount(minlength=layer.num_experts)
