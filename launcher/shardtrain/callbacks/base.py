"""What a callback is, and what it sees of the run. It does not import torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsFloat


@dataclass
class State:
    """The run, as each hook sees it. All but `rank` is the same on every rank."""

    step: int
    """The number of updates so far."""
    total_steps: int
    run_dir: Path
    rank: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)
    """The latest value of each metric: the step's, the validation's and those that were logged."""
    checkpoint: Path | None = None
    """The folder of the latest save."""
    logged: dict[str, float] = field(default_factory=dict, repr=False)
    stops: bool = field(default=False, repr=False)

    def log(self, **values: SupportsFloat) -> None:
        """Sends numbers to metrics.jsonl and the loggers. Where ranks log one name, the lowest counts."""
        self.logged |= {name: float(value) for name, value in values.items()}

    def stop(self) -> None:
        """Ends the run on all ranks after this step, which is then validated and saved as the last."""
        self.stops = True


class Callback:
    """Override any of these. Each rank has its own copy, and calls every hook on it."""

    def on_start(self, state: State) -> None:
        """Before the first step, and after a resume has called `load_state_dict`."""

    def after_step(self, state: State) -> None:
        """After each update. An attempt that was skipped is none."""

    def after_validation(self, state: State) -> None:
        """A `val_*` number that is logged here can be `checkpoint.best_metric`."""

    def after_save(self, state: State) -> None:
        """`state.checkpoint` is complete. Training waits for the disk only if this hook is overridden."""

    def on_end(self, state: State) -> None:
        """After the last step has been saved. It does not follow a signal or an error."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of rank 0's copy. It must be JSON, in which `inf` and `nan` may stand."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Receives on every rank what `state_dict` gave."""
