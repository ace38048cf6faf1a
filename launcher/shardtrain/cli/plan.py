"""`shardtrain plan [OVERRIDES] [--ranks N --memory SIZE] [--json]`."""

import argparse
import json
import logging
import math
import os
import shlex
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

from annotated_types import Interval

from shardtrain.cli.main import check_flags, command_parser
from shardtrain.config.compose import load_config
from shardtrain.config.overrides import as_overrides, key_of
from shardtrain.config.parallel_dims import arrange
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.config.settings import Count
from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import activity
from shardtrain.core.sizes import parse_size
from shardtrain.data.corpus import Corpus
from shardtrain.launch.gpus import num_visible_gpus
from shardtrain.planner.capacity import host_memory
from shardtrain.report import screen, text
from shardtrain.run.request import records_to_plan_for, settled
from shardtrain.run.user_modules import module_folder

if TYPE_CHECKING:
    from shardtrain.planner.hardware import Hardware

log = logging.getLogger(__name__)

Answer = tuple[dict[str, Any], Iterable[str]]
"""As JSON, and as lines."""

_MAX_RANKS = 2**16
_NUM_SHOWN = 10
_VERDICTS = {True: "It fits", False: "It does not fit", None: "So it is not known whether it fits"}


def main(arguments: list[str]) -> int:
    parser = command_parser("plan")
    parser.add_argument("--ranks", type=int, help="list the layouts of this many ranks that fit")
    parser.add_argument("--memory", help="what each rank has, such as 80GiB")
    parser.add_argument("--ranks-per-host", type=int, help="for a host's memory (default: 8 GPUs)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags = parser.parse_intermixed_args(arguments)
    if flags.memory is not None:
        parse_size(flags.memory, "--memory")
    check_flags(flags, ranks=Annotated[int, Interval(ge=1, le=_MAX_RANKS)], ranks_per_host=Count)
    config = _for_its_device(flags)
    config = settled(config, corpus := records_to_plan_for(config))
    answer = _search if flags.ranks or config.parallel.auto else _one_layout
    # A user's model may print, and the answer must stay readable by a program.
    with activity("Planning"), redirect_stdout(sys.stderr):
        values, lines = answer(config, corpus, flags)
    for line in [json.dumps(values)] if flags.json else lines:
        screen.print_line(line)
    return 0


def _for_its_device(flags: argparse.Namespace) -> Config:
    """With trainer.device=auto and no GPU, ranks that this host could not hold are taken for GPUs."""
    config = load_config(flags.overrides, flags.config_dir)
    described = {"parallel.memory": flags.memory} if flags.memory else {}
    if (ranks := _ranks(config, flags)) > _MAX_RANKS:
        raise Refusal(f"The layout has {ranks:,} ranks, and a plan can have {_MAX_RANKS:,}.")
    if (device := config.trainer.device) == AUTO:
        memory = config.with_values(described).parallel.memory_bytes or 0
        device = "cuda" if num_visible_gpus() or ranks * memory > host_memory() else "cpu"
        if device == "cuda" and not num_visible_gpus():
            # Again, because trainer.precision=auto goes by the device.
            config = load_config([*flags.overrides, "trainer.device=cuda"], flags.config_dir)
        elif device == "cpu" and memory:
            log.info("This is a plan for CPU ranks. Add trainer.device=cuda to plan for GPUs.")
    return config.with_values({**described, "trainer.device": device})


def _ranks(config: Config, flags: argparse.Namespace) -> int:
    parallel = config.parallel
    of_layout = parallel.ranks_per_sample * (1 if parallel.dp == AUTO else int(parallel.dp))
    return int(flags.ranks or (parallel.auto and parallel.ranks) or of_layout)


def _hardware(config: Config, flags: argparse.Namespace) -> "Hardware":
    from shardtrain.planner.hardware import Hardware

    device = config.trainer.device
    is_here = not flags.memory and (device == "cpu" or _ranks(config, flags) <= num_visible_gpus())
    return (Hardware.here if is_here else Hardware.described)(config, device, flags.ranks_per_host)


def _one_layout(config: Config, corpus: Corpus | None, flags: argparse.Namespace) -> Answer:
    # The GPUs need not be here.
    num_gpus = max(num_visible_gpus(), _ranks(config, flags)) if config.trainer.device == "cuda" else 0
    sizes = arrange(config, num_gpus)

    from shardtrain.planner import presenting
    from shardtrain.planner.fitting import fitted
    from shardtrain.planner.subject import planner_for

    planner = planner_for(config, module_folder(config.as_dict(), os.getcwd()), corpus)
    forecast = fitted(planner, config, sizes, hardware := _hardware(config, flags))
    values = presenting.as_json(forecast, hardware)
    lines = [*presenting.forecast_lines(forecast, hardware), *values["notes"]]
    if memory := config.parallel.memory_bytes:
        # A lower bound can show only that it does not fit.
        values["fits"] = values["needed_bytes"] <= memory and (values["activations_known"] or None)
        lines.append(f"{_VERDICTS[values['fits']]} in {text.size(memory)} a rank.")
    return values, lines


def _search(config: Config, corpus: Corpus | None, flags: argparse.Namespace) -> Answer:
    device, batch_size = config.trainer.device, config.trainer.batch_size
    if device == "cuda" and not config.parallel.memory and _ranks(config, flags) > num_visible_gpus():
        raise Refusal("A search needs to know the memory of each GPU. Add --memory, as in --memory 80GiB.")

    from shardtrain.planner import presenting
    from shardtrain.planner.choosing import Chooser, rank_counts
    from shardtrain.planner.hardware import HEADROOM
    from shardtrain.planner.search import CannotRun

    hardware, folder = _hardware(config, flags), module_folder(config.as_dict(), os.getcwd())
    typed = set(map(key_of, flags.overrides))
    fixed = config.parallel.pinned if config.parallel.auto else typed
    counts = [flags.ranks] if flags.ranks else rank_counts(config, config.parallel.ranks)
    try:
        chooser = Chooser(config, folder, corpus, hardware, fixed)
        fitting, causes = chooser.layouts(counts, _NUM_SHOWN)
    except CannotRun:
        if "trainer.batch_size" in typed or config.parallel.auto:
            raise
        grown = config.with_values({"trainer.batch_size": -(-batch_size // flags.ranks) * flags.ranks})
        fitting, causes = Chooser(grown, folder, corpus, hardware, fixed).layouts(counts, _NUM_SHOWN)
    layouts = [
        {"overrides": as_overrides(one.changes(config)), **presenting.as_json(one.forecast, hardware)}
        for one in fitting
    ]
    notes = layouts[0]["notes"]
    if not hardware.holds(fitting[0].forecast, HEADROOM):
        notes = [*notes, f"None leaves {HEADROOM:.0%} of the memory free, so these may run out of it."]
    if causes:
        notes = [*notes, f"{len(causes):,} layouts are left out, because with them {causes[0]}."]
    if layouts[0]["batch_size"] != batch_size:
        notes = [
            f"No layout can share out trainer.batch_size={batch_size}, so these have "
            f"{layouts[0]['batch_size']}, which changes what is trained. Give the one that you mean to use.",
            *notes,
        ]
    given = [override for override in flags.overrides if key_of(override) not in fitting[0].changes(config)]
    own_folder = ["--config-dir", flags.config_dir] if flags.config_dir else []
    sharing = min(max(counts), hardware.ranks_per_host) if device == "cpu" else 0
    room = int(min(hardware.rank_bytes, hardware.host_bytes / sharing if sharing else math.inf))
    lines = [
        f"Layouts of {chooser.named(counts)} that fit in {text.size(room)} each, fastest first:",
        "",
        *presenting.search_lines(fitting, config, hardware),
        "",
        presenting.assumptions(fitting[0].forecast),
        f"Times are estimates, for {hardware.machine.describe()}.",
        *notes,
        "To train with the first:",
        shlex.join(["shardtrain", *own_folder, *given, *layouts[0]["overrides"]]),
    ]
    values = {"device": device, "ranks": max(counts), "memory_bytes": room, "notes": notes}
    return values | {"peak_memory_bytes": layouts[0]["peak_memory_bytes"], "layouts": layouts}, lines
