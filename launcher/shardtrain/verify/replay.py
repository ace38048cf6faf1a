"""Takes the steps of a run with `trainer.bitwise` again, and compares each with what the run logged."""

import json
from typing import Any

from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.io.progress import activity
from shardtrain.core.rank import Rank
from shardtrain.report.run_files import strict_json
from shardtrain.run.request import Request
from shardtrain.training.checkpointing import begin, present_hash
from shardtrain.training.main import build_trainer

_TIMES = "step_seconds", "tokens_per_second"

Log = tuple[list[dict[str, Any]], dict[int, str]]
"""The lines of metrics.jsonl for the attempts to repeat, and by step each `state_hash` that the run kept."""


def replay_rank(payload: tuple[Request, Log], rank: Rank) -> tuple[int, list[str]] | None:
    """The first step that differs, and how. It starts from `checkpoint.resume`, or from the first weights."""
    request, (attempts, hashes) = payload
    start = Checkpoint.open(step) if (step := request.config.checkpoint.resume) else None
    with build_trainer(request, rank.device, rank.heartbeat, start) as trainer:
        begin(trainer, start)
        with activity("Replaying", len(attempts)) as advance:
            for logged in attempts:
                record, _ = trainer.attempt()
                found = json.loads(strict_json(record.metrics()))
                if not record.skipped and record.step in hashes:
                    found["state_hash"] = present_hash(trainer)
                    logged = logged | {"state_hash": hashes[record.step]}
                if differences := [
                    f"{name} was {logged.get(name)}, and is {value}"
                    for name, value in found.items()
                    if name not in _TIMES and value != logged.get(name)
                ]:
                    return logged["step"], differences
                advance(1)
    return None
