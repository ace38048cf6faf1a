"""`parallel.auto`: the fastest layout that fits, or what would have to change for one to fit."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch.distributed as dist

from shardtrain.config.layout_keys import MICRO_BATCH, Choices
from shardtrain.config.overrides import as_overrides
from shardtrain.config.parallel_dims import arrange
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import activity
from shardtrain.core.rank import Rank
from shardtrain.data.corpus import Corpus
from shardtrain.launch.external.environment import given_ranks
from shardtrain.launch.gpus import num_visible_gpus
from shardtrain.launch.host import num_cores
from shardtrain.planner.fitting import keys_to_keep
from shardtrain.planner.hardware import Hardware, most_ranks_on_a_host
from shardtrain.planner.search import Candidate, Search
from shardtrain.planner.subject import planner_for
from shardtrain.report import text
from shardtrain.run.request import Request

_MOST_RANKS_TO_SUGGEST = 64


def choose_rank(request: Request, rank: Rank) -> tuple[Choices, Choices, int] | None:
    """The entry point of the ranks that only choose. It gives all keys, the changes, and the memory."""
    config, device, world = request.config, request.dims.device, Axis.of(dist.group.WORLD)
    ranks_per_host = most_ranks_on_a_host(world)
    if world.rank:
        return None
    hardware = Hardware.here(config, device, ranks_per_host if given_ranks() else None)
    bounds = [bound for bound in (config.parallel.ranks, device == "cuda" and num_visible_gpus()) if bound]
    counts = [world.size] if given_ranks() else rank_counts(config, min(bounds, default=None))
    with activity("Choosing a layout"):
        chooser = Chooser(config, request.working_folder, request.corpus, hardware, config.parallel.pinned)
        (best,), _ = chooser.layouts(counts)
    return best.choices, best.changes(config), best.forecast.needed


def rank_counts(config: Config, most: int | None) -> list[int]:
    """The most ranks, which unless given is that of the GPUs or the cores, and fewer that could be faster."""
    fewest, num_gpus = _fewest_ranks(config), num_visible_gpus() if config.trainer.device != "cpu" else 0
    most = most or num_gpus or max(num_cores(), fewest)
    even = max(n for n in range(1, most + 1) if config.trainer.batch_size % n == 0)
    halves = (2**power for power in range(most.bit_length()))
    counts = {most, even, most // fewest * fewest, fewest, *halves}
    return sorted((count for count in counts if 0 < count <= most), reverse=True)


def _fewest_ranks(config: Config) -> int:
    parallel = config.parallel
    return parallel.ranks_per_sample * (parallel.smallest_dp if parallel.dp == AUTO else int(parallel.dp))


class Chooser:
    """Searches the layouts that leave the result as it is, and explains it if none fits."""

    def __init__(
        self, config: Config, folder: str, corpus: Corpus | None, hardware: Hardware, fixed: Collection[str]
    ) -> None:
        self._folder, self._corpus = folder, corpus
        planner = planner_for(config, folder, corpus)
        kept = keys_to_keep(config, planner.plain, planner.objective)
        if MICRO_BATCH in kept and not config.trainer.bitwise:
            # It is the one that the run would have by itself. Under `bitwise`, every layout has that.
            num_gpus = max(num_visible_gpus(), _fewest_ranks(config)) if hardware.device == "cuda" else 0
            sizes = arrange(config, num_gpus, given.world_size if (given := given_ranks()) else None)
            config = config.with_values({MICRO_BATCH: sizes.micro_batch_size})
        self.search = Search(planner, config, hardware, {*fixed, *kept})

    def layouts(self, counts: Sequence[int], limit: int = 1) -> tuple[list[Candidate], list[str]]:
        """The fastest that fit, and for each that could not be judged, the cause."""
        search, hardware = self.search, self.search.hardware
        candidates = search.candidates(counts)
        fitting = search.fitting(candidates, limit)
        causes = [cause for one in candidates if (cause := one.forecast.model.unknown)]
        if fitting:
            return fitting, causes
        leanest = search.leanest(candidates)
        needed, host_bytes = leanest.forecast.needed, hardware.on_a_host(leanest.forecast)[1]
        ranks, overrides = self.named(counts), " ".join(as_overrides(leanest.changes(search.config)))
        if leanest.forecast.model.unknown and needed <= hardware.rank_bytes:
            raise Refusal(
                f"No layout of {ranks} can be shown to fit, because {leanest.forecast.model.unknown}. "
                f"Without activations, the leanest needs {text.size(needed)}: {overrides}. "
                "Train it for a step, and read peak_memory_bytes in summary.json."
            )
        room, need = f"{text.size(hardware.rank_bytes)} each", text.size(needed)
        if needed <= hardware.rank_bytes:
            room, need = f"a host of {text.size(hardware.host_bytes)}", text.size(host_bytes)
        ways = [*self._more_ranks(max(counts)), *self._cheaper_training(max(counts))]
        raise Refusal(
            f"No layout of {ranks} fits in {room}. The leanest needs {need}: {overrides}. "
            + (f"It would fit {', or '.join(ways)}." if ways else "Use more memory, or a smaller model.")
        )

    def named(self, counts: Sequence[int]) -> str:
        kind = "GPU" if self.search.hardware.device == "cuda" else "CPU rank"
        return f"{'up to ' * (len(counts) > 1)}{max(counts):,} {kind}{'s' * (max(counts) > 1)}"

    def _more_ranks(self, ranks: int) -> Iterator[str]:
        while (ranks := 2 * ranks) <= _MOST_RANKS_TO_SUGGEST:
            if _fits_sharded(self.search, ranks):
                yield f"on {self.named([ranks])}"
                return

    def _cheaper_training(self, ranks: int) -> Iterator[str]:
        """The fewest of some changes to what is trained. They are never made unasked."""
        config, made = self.search.config, dict[str, object]()
        is_tuned, length = bool(config.model.pretrained), config.data.sample_length or 0
        changes = {
            ("trainer.precision", "bf16"): config.trainer.precision == "fp32",
            ("lora.rank", 16): is_tuned and not config.lora.rank,
            ("model.quantize", "nf4"): is_tuned and not getattr(config.model, "quantize", True),
            ("data.seq_len", length // 2): length >= 256,
        }
        for key, value in (change for change, applies in changes.items() if applies):
            with suppress(Refusal):
                changed = config.with_values({**made, key: value})
                planner = planner_for(changed, self._folder, self._corpus)
                made[key] = value
                if _fits_sharded(replace(self.search, planner=planner, config=changed), ranks):
                    yield f"with {' '.join(as_overrides(made))}, which changes what is trained"
                    return


def _fits_sharded(search: Search, ranks: int) -> bool:
    """It tries only ZeRO-3 with no pipeline, which is quick, and about the leanest."""
    free = {k: v for k, v in {"parallel.zero": 3, "parallel.pp": 1}.items() if k not in search.fixed}
    narrow = replace(search, config=search.config.with_values(free), fixed={*search.fixed, *free})
    with suppress(Refusal):
        return search.hardware.holds(narrow.leanest(narrow.candidates([ranks])).forecast)
    return False
