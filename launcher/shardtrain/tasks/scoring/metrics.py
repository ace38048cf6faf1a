"""Averages metrics over micro-batches and ranks, with no read of the device of its own."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import describe
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.exact_sums import NUM_DIGITS, from_digits, to_digits
from shardtrain.tasks.objective import Metrics, Predictions

# The columns that metrics.jsonl and the loggers have already. A metric of such a name gets a prefix.
COLUMNS = {"step", "loss", "grad_norm", "grad_zeros", "loss_scale", "skipped", "lr", "tokens", "step_seconds"}
COLUMNS |= {"tokens_per_second", "samples_per_second", "mfu", "perplexity", "epoch", "grad_checksum"}


class MetricSums:
    """Only the last pipeline stage sees the metrics, so the ranks exchange each name when it first shows."""

    def __init__(self, world: Axis, device: torch.device) -> None:
        self._world, self._device = world, device
        self._names: list[str] = []
        self._sums: dict[str, torch.Tensor] = {}
        self._predictions: list[tuple[str, Predictions]] = []

    def add(self, metrics: Metrics, count: int, loss: torch.Tensor | None = None) -> None:
        """Adds a micro-batch's sums. One with no targets is left out, because its values may be NaN."""
        if not count:
            return
        named = {f"own_{n}" if n in COLUMNS or n.startswith("val_") else n: v for n, v in metrics.items()}
        if loss is not None:
            named["loss"] = loss
        for name, value in named.items():
            if isinstance(value, Predictions):
                # Only validation gives a loss. A training step has no time to gather predictions.
                if loss is not None:
                    self._predictions.append((name, value))
                continue
            parts = value if isinstance(value, tuple) else (value, count)
            pair = torch.stack([self._number(name, part) for part in parts])
            self._sums[name] = self._sums.get(name, 0) + to_digits(pair).flatten()

    def packed(self) -> torch.Tensor:
        """This rank's number of new names, and the digits of a sum and a count for each that all know."""
        nothing = torch.zeros(2 * NUM_DIGITS, dtype=torch.float64, device=self._device)
        num_new = nothing[:1] + len(self._sums.keys() - self._names)
        return torch.cat([num_new, *(self._sums.get(name, nothing) for name in self._names)])

    def means(self, totals: Sequence[float] | None = None) -> dict[str, float]:
        """Starts the sums afresh. `totals` is `packed()` summed over the ranks, if the caller has that."""
        return self._means(totals) | ({} if totals else self._finished())

    def _finished(self) -> dict[str, float]:
        mine = []
        for name, (predicted, targets, finish) in self._predictions:
            mine.append((name, finish, predicted.tolist(), targets.tolist()))
        self._predictions, joined = [], dict[str, Any]()
        for name, finish, *columns in chain(*self._world.all_gather_objects(mine)):
            joined.setdefault(name, (finish, []))[1].extend(zip(*columns, strict=True))
        results: dict[str, float] = {}
        for finish, rows in joined.values():
            # Sorted, so that not even the rounding depends on which rank had which sample.
            results |= finish(*(torch.from_numpy(np.array(c)) for c in zip(*sorted(rows), strict=True)))
        return results

    def _means(self, totals: Sequence[float] | None = None) -> dict[str, float]:
        num_new, *digits = totals or self._world.all_gather(self.packed()).sum(0).tolist()
        if num_new:
            everyones = self._world.all_gather_objects(list(self._sums))
            self._names = list(dict.fromkeys(name for names in (self._names, *everyones) for name in names))
            return self._means()
        self._sums = {}
        pairs = [from_digits(digits[at : at + NUM_DIGITS]) for at in range(0, len(digits), NUM_DIGITS)]
        rows = zip(self._names, pairs[::2], pairs[1::2], strict=True)
        return {name: total / count for name, total, count in rows if count}

    def _number(self, name: str, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            return torch.full((), float(value), dtype=torch.float64, device=self._device)
        if value.numel() != 1:
            raise ShardtrainError(f"The metric {name} is {describe(value)}. Sum it to a single number.")
        return value.detach().to(self._device, torch.float64).reshape(())
