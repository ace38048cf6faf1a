"""`shardtrain plan [OVERRIDES] [--ranks N --memory SIZE] [--json]`."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from typing import Any

from shardtrain.cli.overrides import load_config, parser_with_overrides
from shardtrain.config.compose import key_of
from shardtrain.config.parallel_dims import arrange
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import activity
from shardtrain.data.corpus import Corpus
from shardtrain.launch.gpus import num_visible_gpus
from shardtrain.planner.capacity import host_memory, parse_size
from shardtrain.report import screen, text
from shardtrain.run.request import records_to_plan_for, settled
from shardtrain.run.user_modules import module_folder

Answer = tuple[dict[str, Any], Iterable[str]]
"""As JSON, and as lines."""

_MAX_RANKS = 2**16
_NUM_SHOWN = 10
_VERDICTS = {True: "It fits", False: "It does not fit", None: "So it is not known whether it fits"}


def main(arguments: list[str]) -> int:
    parser = parser_with_overrides("plan")
    parser.add_argument("--ranks", type=int, help="list the layouts of this many ranks that fit")
    parser.add_argument("--memory", help="what each rank has, such as 80GiB")
    parser.add_argument("--ranks-per-host", type=int, help="for a host's memory (default: 8 GPUs)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags = parser.parse_intermixed_args(arguments)
    memory = None if flags.memory is None else parse_size(flags.memory)
    if flags.ranks is not None and not 1 <= flags.ranks <= _MAX_RANKS:
        raise Refusal(f"--ranks must be from 1 to {_MAX_RANKS:,}, not {flags.ranks}.")
    if flags.ranks_per_host is not None and flags.ranks_per_host < 1:
        raise Refusal(f"--ranks-per-host must be 1 or more, not {flags.ranks_per_host}.")
    corpus = records_to_plan_for(config := load_config(flags))
    config = settled(config, corpus)
    # A user's model may print, and the answer must stay readable by a program.
    with activity("Planning"), redirect_stdout(sys.stderr):
        values, lines = (_one_layout if flags.ranks is None else _search)(config, corpus, flags, memory)
    for line in [json.dumps(values)] if flags.json else lines:
        screen.print_line(line, sys.stdout)
    return 0


def _one_layout(
    config: Config, corpus: Corpus | None, flags: argparse.Namespace, memory: int | None
) -> Answer:
    parallel, num_gpus = config.parallel, num_visible_gpus() if config.trainer.device != "cpu" else 0
    ranks = parallel.ranks_per_sample * (1 if parallel.dp == AUTO else int(parallel.dp))
    if ranks > _MAX_RANKS:
        raise Refusal(f"parallel.dp × cp × tp × pp is {ranks:,} ranks, and a plan can have {_MAX_RANKS:,}.")
    # The GPUs need not be here.
    sizes = arrange(config, max(num_gpus, ranks) if num_gpus or config.trainer.device == "cuda" else 0)

    from shardtrain.planner import presenting
    from shardtrain.planner.subject import planner_for

    forecast = planner_for(config, module_folder(config.as_dict(), os.getcwd()), corpus).forecast(
        config, sizes
    )
    values = presenting.as_json(forecast, flags.ranks_per_host)
    lines = [*presenting.forecast_lines(forecast, flags.ranks_per_host), *values["notes"]]
    if memory is not None:
        # A lower bound can show only that it does not fit.
        values["fits"] = values["needed_bytes"] <= memory and (values["activations_known"] or None)
        lines.append(f"{_VERDICTS[values['fits']]} in {text.size(memory)} a rank.")
    return values, lines


def _search(config: Config, corpus: Corpus | None, flags: argparse.Namespace, memory: int | None) -> Answer:
    device, memory = _hardware(config, flags.ranks, memory)

    from shardtrain.planner import presenting, search
    from shardtrain.planner.cost import MACHINES
    from shardtrain.planner.subject import planner_for

    fixed = set(map(key_of, flags.overrides))
    wanted = search.Search(
        planner_for(config, module_folder(config.as_dict(), os.getcwd()), corpus),
        config,
        device,
        flags.ranks,
        fixed,
    )
    candidates = wanted.candidates()
    ranks = f"{flags.ranks:,} {'GPU' if device == 'cuda' else 'CPU rank'}{'s' if flags.ranks > 1 else ''}"
    fitting = search.fitting(candidates, memory, _NUM_SHOWN)
    causes = [cause for one in candidates if (cause := one.forecast.model.unknown)]
    if not fitting:
        leanest = search.leanest(candidates)
        needed = max(rank.needed for rank in leanest.forecast.memory)
        if causes and needed <= memory:
            raise Refusal(
                f"No layout of {ranks} can be shown to fit, because {causes[0]}. Without activations, the "
                f"leanest needs {text.size(needed)}: {' '.join(leanest.overrides)}. Train it for a step, "
                "and read peak_memory_bytes in summary.json."
            )
        raise Refusal(
            f"No layout of {ranks} fits in {text.size(memory)} each. The leanest needs "
            f"{text.size(needed)}: {' '.join(leanest.overrides)}. "
            "Raise --ranks or --memory, or lower data.seq_len."
        )
    layouts = [
        {"overrides": one.overrides, **presenting.as_json(one.forecast, flags.ranks_per_host)}
        for one in fitting
    ]
    notes = layouts[0]["notes"]
    if causes:
        notes = [*notes, f"{len(causes):,} layouts are left out, because with them {causes[0]}."]
    if (batch_size := fitting[0].forecast.config.trainer.batch_size) != config.trainer.batch_size:
        notes = [
            f"No layout can share out trainer.batch_size={config.trainer.batch_size}, so these have "
            f"{batch_size}, which changes what is trained. Give the batch size that you mean to use.",
            *notes,
        ]
    replaced = set(map(key_of, fitting[0].overrides))
    given = [override for override in flags.overrides if key_of(override) not in replaced]
    folder = ["--config-dir", flags.config_dir] if flags.config_dir else []
    lines = [
        f"Layouts of {ranks} that fit in {text.size(memory)} each, fastest first:",
        "",
        *presenting.search_lines(fitting, flags.ranks_per_host),
        "",
        presenting.assumptions(fitting[0].forecast),
        f"Times are estimates, at {MACHINES[device].describe()}.",
        *notes,
        "To train with the first:",
        shlex.join(["shardtrain", *folder, *given, *fitting[0].overrides]),
    ]
    values = {"device": device, "ranks": flags.ranks, "memory_bytes": memory, "notes": notes}
    return values | {"peak_memory_bytes": layouts[0]["peak_memory_bytes"], "layouts": layouts}, lines


def _hardware(config: Config, ranks: int, memory: int | None) -> tuple[str, int]:
    """With trainer.device=auto and no GPU, ranks that this host could not hold are taken for GPUs."""
    device = config.trainer.device
    num_gpus = num_visible_gpus() if device != "cpu" else 0
    if device == AUTO:
        device = "cuda" if num_gpus or ranks * (memory or 0) > host_memory() else "cpu"
    if memory is None and device == "cuda":
        raise Refusal("--ranks needs to know the memory of each GPU. Add --memory, as in --memory 80GiB.")
    return device, memory or host_memory() // ranks
