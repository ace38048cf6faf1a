"""A reference model's scores of the answers, computed once and kept with the run in place of that model."""

import gc
import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from shardtrain import lora
from shardtrain.checkpoint.folders import home_of
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.batches.batch import MicroBatch
from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import open_to_append
from shardtrain.core.io.progress import activity
from shardtrain.report.run_files import replace_file, writing
from shardtrain.run import builders
from shardtrain.run.folder import REFERENCE
from shardtrain.run.other_models import request_for
from shardtrain.run.request import Request
from shardtrain.tasks.models import Anchored
from shardtrain.training.forward import Forward

_HEADER = b"shardtrain reference 1 %s\n"
"""It names the weights by their hash. Entries follow."""
_ENTRY = np.dtype([("key", "<i8"), ("score", "<f8")])


class Course(NamedTuple):
    """What is left of a run."""

    batches: Iterable[list[MicroBatch]]
    """What the reference must score for each batch of validation and of training."""
    length: int
    period: int
    """So many batches hold all of the data. If they bring nothing new, a long run only repeats itself."""
    is_untrained: bool


class Reference:
    """Every rank holds all the scores. The first that is missing starts a pass over the rest of the run."""

    def __init__(self, request: Request, policy: Forward, load: Callable[[str | None], Forward]) -> None:
        self._request, self._policy, self._load, self._mesh = request, policy, load, policy.mesh
        self.course: Callable[[], Course] | None = None
        """With none, as in `eval`, it scores each batch as that comes, and writes nothing."""
        self.identity: dict[str, Any] | None = None
        """The reference's name, and the hash of its weights. Checkpoints hold it."""
        self._files, self._scores = [request.run_dir / REFERENCE], dict[int, float]()
        self._is_open = self._is_checked = False
        self._model: Forward | None = None

    def restore(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.values.get("reference")
        if isinstance(saved, dict) and re.fullmatch("[0-9a-f]{64}", str(saved.get("hash"))):
            self.identity = saved
            self._files.append(home_of(checkpoint.path) / REFERENCE)

    def scores(self, task: Anchored, batch: list[MicroBatch]) -> list[torch.Tensor]:
        if not self._is_open:
            self._open(task.reference)
        if self._lacks(batch):
            self._check(task.reference)
            if self.course:
                self._score_ahead(task, self.course())
            if self._lacks(batch):
                self._model = self._model or self._load(task.reference)
                self._score(task, self._model, batch)
        return [
            torch.tensor([self._scores.get(key, 0.0) for key in _keys(micro)], dtype=torch.float64)
            for micro in batch
        ]

    def _open(self, name: str | None) -> None:
        if self.identity is None or self.identity.get("name") != name:
            self._check(name)
        assert self.identity is not None
        header, leads = _HEADER % self.identity["hash"].encode(), self._mesh.world.rank == 0
        kept = b"".join(_entries(file, header) for file in dict.fromkeys(self._files)) if leads else b""
        self._scores = dict(np.frombuffer(self._mesh.world.all_gather_objects(kept)[0], _ENTRY).tolist())
        if self.course and leads:
            replace_file(self._request.run_dir / REFERENCE, [header, _encoded(self._scores)])
        self._is_open = True

    def _check(self, name: str | None) -> None:
        """Finds the weights, and refuses other ones than the run began with."""
        if self._is_checked:
            return
        # Building the model has said all that it has to say once already.
        logging.disable(logging.INFO)
        try:
            model, weights = builders.build_model(request_for(self._request, name))
            found = lora.base_hash(model, weights, self._mesh.world, with_adapters=True)
        except Refusal as refusal:
            raise Refusal(f"Some answers need scores from the reference. {refusal}") from refusal
        finally:
            logging.disable(logging.NOTSET)
        if self.identity and self.identity["hash"] != found:
            raise Refusal(
                f"The reference, {name or 'the model that this run started from'}, has other weights than "
                "the one that the run began with. Put those back, or start a new run from the trained "
                "weights with checkpoint.init_from."
            )
        self.identity, self._is_checked = {"name": name, "hash": found}, True

    def _score_ahead(self, task: Anchored, course: Course) -> None:
        is_policy = task.reference is None and course.is_untrained
        model = self._policy if is_policy else self._load(task.reference)
        with activity("Scoring the reference", course.length) as advance:
            last_new = 0
            for number, batch in enumerate(course.batches):
                self._policy.heartbeat()
                if self._lacks(batch):
                    self._score(task, model, batch)
                    last_new = number
                elif number > last_new + course.period:
                    break
                advance(1)
        # A model refers to itself through its hooks, and training needs its memory now.
        del model
        gc.collect()

    def _lacks(self, batch: list[MicroBatch]) -> bool:
        lacks = any(key not in self._scores for micro in batch if micro.num_targets for key in _keys(micro))
        return bool(self._mesh.data.all_reduce(torch.tensor(float(lacks), device=self._policy.device)))

    def _score(self, task: Anchored, model: Forward, batch: list[MicroBatch]) -> None:
        own: list[tuple[int, float]] = []
        for micro in batch:
            scores = task.scores(model, micro).tolist()
            if micro.num_targets:
                own += zip(_keys(micro), scores, strict=True)
        # Copies of a sequence may round differently. Sorting picks one, whichever ranks had them.
        found = dict(sorted(pair for some in self._mesh.data.all_gather_objects(own) for pair in some))
        new = {key: score for key, score in found.items() if key not in self._scores}
        self._scores |= new
        if self.course and self._mesh.world.rank == 0:
            with writing(path := self._request.run_dir / REFERENCE), open_to_append(path) as file:
                file.write(_encoded(new))


def _keys(micro: MicroBatch) -> list[int]:
    return list(micro.entries["sequence_keys"].tolist())


def _entries(file: Path, header: bytes) -> bytes:
    """A file of other weights has none. An entry that a kill has left short is ignored."""
    content = file.read_bytes() if file.is_file() else b""
    entries = content[len(header) :] if content.startswith(header) else b""
    return entries[: len(entries) - len(entries) % _ENTRY.itemsize]


def _encoded(scores: dict[int, float]) -> bytes:
    return np.array(list(scores.items()), _ENTRY).tobytes()
