"""The frozen model that a run's adapters belong to."""

import hashlib
from dataclasses import dataclass

from torch import nn

from shardtrain.core.axis import Axis
from shardtrain.core.io.progress import activity
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.lora.names import is_adapter


@dataclass(frozen=True)
class Base:
    hash: str
    frozen: frozenset[str]
    """The parameters that checkpoints leave out."""

    @classmethod
    def of(cls, model: nn.Module, source: WeightSource | None, world: Axis) -> "Base":
        frozen = (name for name, p in model.named_parameters() if not (p.requires_grad or is_adapter(name)))
        return cls(base_hash(model, source, world), frozenset(frozen))


def base_hash(
    model: nn.Module, source: WeightSource | None, world: Axis, *, with_adapters: bool = False
) -> str:
    """Of the names, shapes and fp32 values of the weights. The ranks share the reading."""
    weights = ((name, p) for name, p in model.named_parameters() if with_adapters or not is_adapter(name))
    base = sorted((name, p) for name, p in weights if p.is_floating_point())
    mine, lines = base[world.rank :: world.size], []
    with activity("Hashing the base model", len(mine)) as advance:
        for name, parameter in mine:
            digest = hashlib.sha256()
            for _, band in Layout.whole(name, parameter.shape).bands():
                values = source(band) if source else band.take(parameter.detach())
                digest.update(values.float().contiguous().numpy().data)
            lines.append(f"{name} {list(parameter.shape)} {digest.hexdigest()}\n")
            advance(1)
    lines = sorted(line for some in world.all_gather_objects(lines) for line in some)
    return hashlib.sha256("".join(lines).encode()).hexdigest()
