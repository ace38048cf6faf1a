"""The keys that change only speed and memory, and which of them `parallel.auto` may choose."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

from shardtrain.config.parallel_dims import ParallelDims, arrange
from shardtrain.config.parse import foreign_targets
from shardtrain.config.schema import AUTO, Config, Settings
from shardtrain.core.config.settings import checked
from shardtrain.core.errors import Refusal, suggest
from shardtrain.launch.external.environment import given_ranks

Choices = Mapping[str, Any]
"""Values by config key."""

MICRO_BATCH, RECOMPUTE = "trainer.micro_batch_size", "trainer.recompute"
_AXES = "dp", "tp", "pp", "cp", "ep", "zero", "replicas", "sequence", "schedule", "virtual_stages"
_KEYS = (
    *(f"parallel.{name}" for name in _AXES),
    MICRO_BATCH,
    RECOMPUTE,
    "trainer.offload",
    "trainer.offload_params",
)
DEFAULTS = {key: attrgetter(key)(Settings()) for key in _KEYS}
ORDER_OF_SUMS = MICRO_BATCH, "parallel.tp", "parallel.cp", "parallel.ep", "parallel.sequence"
"""Those that `trainer.bitwise` needs to stay the same."""


def pin(values: dict[str, Any], given: Iterable[str]) -> None:
    """Under `parallel.auto`, notes the layout keys that the user has set, and resets the others."""
    parallel, trainer = values.get("parallel"), values.get("trainer")
    if not (isinstance(parallel, dict) and isinstance(trainer, dict)):
        return  # Parsing will refuse it.
    if not checked(bool, parallel.get("auto", False), "parallel.auto"):
        return
    earlier = checked(list[str], parallel.get("pinned", []), "parallel.pinned")
    for key in set(earlier) - DEFAULTS.keys():
        raise Refusal(f"parallel.pinned lists {key}, which is not a layout key. {suggest(key, DEFAULTS)}")
    kept, parallel["pinned"] = {*earlier, *given}, []
    if any(key in ("model._target_", "objective._target_") for key, _ in foreign_targets(values)):
        kept.add(MICRO_BATCH)  # The user's own loss or layers may depend on it.
    for key, default in DEFAULTS.items():
        section, name = key.split(".")
        if key in kept and values[section].get(name) != AUTO:
            parallel["pinned"].append(key)
        elif not (key in ORDER_OF_SUMS and trainer.get("bitwise")):
            values[section][name] = default


def unchosen(config: Config, num_gpus: int) -> ParallelDims:
    """Those of one rank. They stand in until `parallel.auto` has chosen, and refuse what no layout mends."""
    alone = {key: value for key, value in DEFAULTS.items() if key != MICRO_BATCH} | {"parallel.dp": 1}
    return arrange(config.with_values(alone), num_gpus)


def arrange_chosen(config: Config, device: str, ranks: int) -> ParallelDims:
    """A number of ranks that torchrun or srun has started need not divide the batch."""
    num_gpus = ranks * (device == "cuda")
    try:
        return arrange(config, num_gpus, ranks)
    except Refusal:
        if given_ranks() is None or "parallel.dp" in config.parallel.pinned:
            raise
        return arrange(config.with_values({"parallel.dp": AUTO}), num_gpus, ranks)


def passes_of(dims: ParallelDims) -> dict[str, Any]:
    return {MICRO_BATCH: dims.micro_batch_size, RECOMPUTE: dims.recompute}


def layout_of(config: Config, dims: ParallelDims) -> dict[str, Any]:
    """Every layout key's value."""
    return {key: attrgetter(key)(config) for key in DEFAULTS} | {"parallel.dp": dims.dp} | passes_of(dims)


def smaller_passes(config: Config, dims: ParallelDims, fixed: Collection[str]) -> list[ParallelDims]:
    """The next that need less memory: with a smaller micro-batch, and with recomputation."""
    size, unit, found = dims.micro_batch_size, dims.dp * dims.pp, []
    if size > 1 and MICRO_BATCH not in fixed:
        # Either of these kinds of size leaves a number of passes that suits any schedule.
        sizes = range(size * 2 // 3, 0, -1)
        less = next(n for n in sizes if size % n == 0 or config.trainer.batch_size % (unit * n) == 0)
        found.append(replace(dims, micro_batch_size=less))
    if not dims.recompute and RECOMPUTE not in fixed:
        found.append(replace(dims, recompute=True))
    return found
