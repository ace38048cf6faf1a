"""The optional loggers. Each is a context manager that yields a function to log with."""

import importlib.util
import logging
import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from shardtrain.core.errors import Refusal, suggest
from shardtrain.report.records import RunHeader
from shardtrain.report.run_files import replace_file

logger = logging.getLogger(__name__)

Log = Callable[[int, Mapping[str, float]], None]


@contextmanager
def _tensorboard(header: RunHeader, config: Mapping[str, Any]) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    # `purge_step` makes TensorBoard forget the steps that an earlier try took after its last checkpoint.
    folder = str(header.run_dir / "tensorboard")
    with SummaryWriter(folder, purge_step=header.first_step, max_queue=1000, flush_secs=5) as writer:
        yield log


@contextmanager
def _wandb(header: RunHeader, config: Mapping[str, Any]) -> Iterator[Log]:
    import wandb

    run_dir = header.run_dir.absolute()
    # Kept in the folder, so that a resumed run continues the same charts.
    id_file = run_dir / "wandb" / "run_id"
    if not id_file.exists():
        id_file.parent.mkdir(exist_ok=True)
        replace_file(id_file, [secrets.token_hex(8).encode()])
    try:
        run = wandb.init(
            dir=str(run_dir),
            id=id_file.read_text().strip(),
            resume="allow",
            config=dict(config),
            settings=wandb.Settings(silent=True, console="off"),
        )
    except wandb.Error as error:
        raise Refusal(
            f"The wandb logger cannot start: {str(error).rstrip('.')}. "
            "Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    if not run.offline and not run.disabled:
        logger.info("Weights & Biases: %s", run.url)
    # Its own step counter drops what a resumed run logs again, so ours travels as a metric.
    run.define_metric("*", step_metric="step")
    exit_code = 1
    try:
        yield lambda step, metrics: run.log(
            {"step": step, **{name: value for name, value in metrics.items() if math.isfinite(value)}}
        )
        exit_code = 0
    finally:
        run.finish(exit_code)  # As a context manager, it would print the traceback of a failure.


LOGGERS: dict[str, Callable[[RunHeader, Mapping[str, Any]], AbstractContextManager[Log]]] = {
    "tensorboard": _tensorboard,
    "wandb": _wandb,
}


def check_loggers(names: Iterable[str]) -> None:
    """Refuses an unknown or missing logger, without the seconds that importing it takes."""
    for name in names:
        if name not in LOGGERS:
            raise Refusal(f"There is no logger named {name!r}. {suggest(name, LOGGERS)}")
        spec = importlib.util.find_spec(name)
        # Both write folders of their own name, which Python would take for an empty package.
        if spec is None or spec.origin is None:
            raise Refusal(f"The {name} logger is not installed. Run: pip install {name}")
