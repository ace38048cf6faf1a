"""`shardtrain verify RUN [OVERRIDES]`."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.folders import committed
from shardtrain.checkpoint.manifest import Damaged
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.cli.job import check_job, program
from shardtrain.cli.ranks import run_side_job, with_layout
from shardtrain.config.bitwise import changes_bits
from shardtrain.config.overrides import key_of
from shardtrain.config.parallel_dims import describe
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.launch import job as launch
from shardtrain.launch.external.agreement import together
from shardtrain.launch.external.environment import is_leader
from shardtrain.report import screen
from shardtrain.report.run_files import METRICS, iterate_metrics, read_summary
from shardtrain.run.folder import CHECKPOINTS, START
from shardtrain.run.request import Request, prepare_corpus
from shardtrain.run.saved import TRAINING_ONLY, load_run, locate

log = logging.getLogger(__name__)

# The run's own may not suit this machine.
_UNLESS_GIVEN = {"parallel.dp": AUTO, "parallel.replicas": 1, "trainer.offload_dir": None}


def replay(path: str, overrides: Sequence[str], num_steps: int | None) -> int:
    with tempfile.TemporaryDirectory() as folder:
        with together():
            run_dir, named = locate(Path(path))
            logged = [line for line in iterate_metrics(run_dir) if "skipped" in line]
            if not logged:
                raise Refusal(f"{run_dir} has no steps in a {METRICS}, so there is nothing to compare with.")
            saved = load_run(run_dir, overrides, [program(), "verify", path], without=TRAINING_ONLY)
            config, summary = _for_replay(saved.config, overrides), read_summary(run_dir) or {}
            kept = _checkpoints(run_dir)
            start = _start(named, kept, logged, summary.get("settings_since", 0), config.checkpoint.every)
            config = config.with_values({"checkpoint.resume": start and str(start.path)})
            if start is None and (run_dir / START).is_dir():
                config = config.with_values({"checkpoint.init_from": str(run_dir / START)})
            dims = check_job(config)
            launch.warm_up()
            corpus = prepare_corpus(config, saved.working_folder)
            if corpus and summary.get("data_hash") not in (None, corpus.hash):
                raise Refusal(f"The data has changed since {run_dir} was trained. Put back its files.")
        request = Request(config, dims, corpus, Path(folder), saved.working_folder)
        if config.parallel.auto:
            request = with_layout(request)
        before = start.step if start else 0
        attempts = [line for line in logged if 0 < line["step"] - before <= (num_steps or line["step"])]
        hashes = {step: found for step, each in kept.items() if (found := each.manifest.state_hash)}
        if summary.get("state_hash"):
            hashes.setdefault(summary["steps"], summary["state_hash"])
        steps = f"steps {before + 1} to {attempts[-1]['step']}"
        log.info(f"Replaying {steps} on {describe(request.config, request.dims)}.")
        differs = run_side_job("verify", "shardtrain.verify.replay:replay_rank", request, (attempts, hashes))
    if differs:
        step, differences = differs
        raise ShardtrainError(
            f"Step {step} is the first that differs: {'; '.join(differences)}. {_cause(summary)}"
        )
    if is_leader():
        screen.print_line(f"Verified: {steps} repeat bit for bit.")
    return 0


def _for_replay(config: Config, overrides: Sequence[str]) -> Config:
    given = set(map(key_of, overrides))
    # Code and the environment's values have to be named again, to be trusted.
    for key in sorted(key for key in given - config.references.keys() if not key.endswith("_target_")):
        if changes_bits(key):
            raise Refusal(f"{key} changes the bits, so a replay keeps the run's. Leave it out.")
    if not config.trainer.bitwise:
        raise Refusal(
            "This run was trained without trainer.bitwise=true, so its bits depend on its layout. To check "
            "a layout, give `shardtrain verify` the run's overrides in place of its folder."
        )
    return config.with_values({key: value for key, value in _UNLESS_GIVEN.items() if key not in given})


def _checkpoints(run_dir: Path) -> dict[int, Checkpoint]:
    kept = {}
    for step, path in sorted(committed(run_dir / CHECKPOINTS).items()):
        with suppress(Damaged):
            kept[step] = Checkpoint.open(path)
    return kept


def _start(
    named: Path | None, kept: dict[int, Checkpoint], logged: list[dict[str, Any]], since: int, every: int
) -> Checkpoint | None:
    """The oldest checkpoint, or None for the beginning if no earlier one has been deleted."""
    first, last = max(since, logged[0]["step"] - 1), logged[-1]["step"]
    usable = {step: each for step, each in kept.items() if first <= step < last}
    if named is not None:
        if not first <= (start := Checkpoint.open(named)).step < last:
            raise Refusal(
                f"{named} is of step {start.step}, and the run has logged steps {first + 1} to {last} with "
                "its present settings. Name a checkpoint that one of those follows, or the run's folder."
            )
        return start
    if first == 0 and min(usable, default=0) <= every:
        return None
    if not usable:
        raise Refusal(
            f"This run has had its present settings since step {first}, and has kept no checkpoint from then "
            "until before its last step. A replay needs one."
        )
    return usable[min(usable)]


def _cause(summary: dict[str, Any]) -> str:
    for name in "shardtrain", "torch":
        then, now = str(summary.get("versions", {}).get(name)), version(name)
        if then.partition("+")[0] != now.partition("+")[0]:
            return f"The run had {name} {then}, and this is {now}, which may round in another way."
    return "If this is the same kind of hardware, the run or this replay has computed that step wrongly."
