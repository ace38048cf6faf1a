"""Completes prompts with the model as it lies on the ranks, many at a time."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F

from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import as_tuple, to_device
from shardtrain.core.batches.documents import Documents
from shardtrain.core.config.generation import Generation
from shardtrain.core.drawing import NOT_FINITE, draw
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.seeds import derive_seed
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.models.key_value_cache import KeyValueCache
from shardtrain.models.specs.base import ModelSpec
from shardtrain.parallel.apply import ParallelModel
from shardtrain.parallel.pipeline.relay import Activations, relay
from shardtrain.parallel.zero.store import Store
from shardtrain.training.forward import call_stage

log = logging.getLogger(__name__)

T = TypeVar("T")

# Enough for fast products, with activations that are small beside a training step's.
_TOKENS_IN_A_PASS = 2048


@dataclass
class _Row:
    prompt: Sequence[int]
    seed: int
    completion: list[int]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion)


class _Pass(NamedTuple):
    ids: torch.Tensor
    positions: torch.Tensor
    documents: Documents
    wanted: list[int]
    """The flat places of the tokens whose logits are needed."""


class Generator:
    """A model that `spec.can_isolate` must have been isolated."""

    def __init__(
        self,
        spec: ModelSpec,
        model: ParallelModel,
        store: Store,
        tokenizer: Tokenizer,
        seed: int,
        heartbeat: Callable[[], object] = lambda: None,
    ) -> None:
        self._model, self._seed, self._heartbeat = model, seed, heartbeat
        self._mesh, self._device = store.mesh, store.policy.device
        self._vocab_size, self._stops = tokenizer.vocab_size, set(tokenizer.stop_ids)
        self._context, self._caches = spec.context_length or math.inf, spec.can_cache()
        self._multiple = self._mesh.tensor.size if model.splits_sequence else 1
        ranks_meet = store.policy.stage == 3 or self._mesh.expert.size > 1
        self._in_step = self._mesh.data if ranks_meet else Axis()
        """The ranks that must make as many passes as this one, although they have other prompts."""
        if not self._caches:
            log.info("This model cannot use the key-value cache, so it reads a whole row for each token.")

    @torch.no_grad()
    def complete(
        self,
        prompts: Sequence[Sequence[int]],
        places: Sequence[int],
        settings: Generation,
        group_size: int = 1,
        on_token: Callable[[int], object] = lambda token: None,
    ) -> list[list[int]]:
        """`group_size` completions of each of this data rank's prompts, each with any token that stopped it.

        Every rank must call it. `places` name the prompts in a way that no layout changes.
        """
        for prompt in prompts:
            if not 0 < len(prompt) <= self._context:
                raise Refusal(f"A prompt has {len(prompt):,} tokens. The model takes 1 to {self._context:,}.")
        groups = [
            [_Row(prompt, derive_seed(self._seed, "draw", place, member), []) for member in range(group_size)]
            for prompt, place in zip(prompts, places, strict=True)
        ]
        for root in self._model.roots.values():
            root.eval()
        # The context ranks have the same prompts and weights, so they share the prompts out.
        context, at_once = self._mesh.context, max(settings.batch_size // group_size, 1)
        own = sorted(groups[context.rank :: context.size], key=lambda group: len(group[0]))
        # Each step has other shapes, which would be compiled anew.
        with torch.compiler.set_stance("force_eager"):
            for at in range(0, len(own), at_once):
                self._write(own[at : at + at_once], settings, on_token)
            while self._any_has_work(False):
                self._logits(self._joined([[0]], [0]))
        found = context.all_gather_objects([row.completion for group in groups for row in group])
        return [max(versions, key=len) for versions in zip(*found, strict=True)]

    def _write(
        self, groups: list[list[_Row]], settings: Generation, on_token: Callable[[int], object]
    ) -> None:
        rows = list(chain(*groups))
        max_tokens = int(min(settings.max_tokens, self._context + 1 - len(rows[0])))
        cache = KeyValueCache(list(map(len, rows)), max_tokens) if self._caches else None
        passes = self._over_prompts(groups, cache) if cache else self._over_whole_rows(rows)
        while rows:
            for next_pass, readers in passes:
                self._any_has_work(True)
                for row, token in zip(readers, self._draw(next_pass, readers, settings), strict=True):
                    row.completion.append(token)
                    on_token(token)
            go_on = [
                row.completion[-1] not in self._stops
                and len(row.completion) < max_tokens
                and len(row) <= self._context
                for row in rows
            ]
            order = cache.keep(go_on) if cache else [number for number, goes in enumerate(go_on) if goes]
            rows = [rows[number] for number in order]
            passes = self._over_last_tokens(rows, cache) if cache else self._over_whole_rows(rows)

    def _over_prompts(
        self, groups: list[list[_Row]], cache: KeyValueCache
    ) -> Iterator[tuple[_Pass, list[_Row]]]:
        size = len(groups[0])
        for part in in_passes(range(len(groups)), lambda number: len(groups[number][0].prompt)):
            joined = self._joined([groups[number][0].prompt for number in part], [0] * len(part))
            documents = cache.reading(joined.documents, [slice(n * size, (n + 1) * size) for n in part])
            yield joined._replace(documents=documents), [row for number in part for row in groups[number]]

    def _over_last_tokens(self, rows: list[_Row], cache: KeyValueCache) -> Iterator[tuple[_Pass, list[_Row]]]:
        joined = self._joined([row.completion[-1:] for row in rows], [len(row) - 1 for row in rows])
        yield joined._replace(documents=cache.stepping()), rows

    def _over_whole_rows(self, rows: list[_Row]) -> Iterator[tuple[_Pass, list[_Row]]]:
        """The padding comes after a row's tokens, where a causal model does not see it."""
        for part in in_passes(rows, len):
            width = (longest := max(map(len, part))) + -longest % self._multiple
            ids = torch.tensor([[*row.prompt, *row.completion, *[0] * (width - len(row))] for row in part])
            positions = torch.arange(width).expand_as(ids)
            wanted = [number * width + len(row) - 1 for number, row in enumerate(part)]
            yield _Pass(ids, positions, Documents.of(positions), wanted), part

    def _joined(self, pieces: Sequence[Sequence[int]], starts: Sequence[int]) -> _Pass:
        """One row, with the pieces end to end. Any padding is a document of its own."""
        ends = list(accumulate(map(len, pieces)))
        padding = range(-ends[-1] % self._multiple)
        spans = (range(start, start + len(piece)) for start, piece in zip(starts, pieces, strict=True))
        ids, positions = torch.tensor([[[*chain(*pieces), *padding]], [[*chain(*spans), *padding]]])
        return _Pass(ids, positions, Documents.of(positions), [end - 1 for end in ends])

    def _draw(self, next_pass: _Pass, rows: list[_Row], settings: Generation) -> list[int]:
        if (logits := self._logits(next_pass)) is None:
            tokens = torch.zeros(len(rows), dtype=torch.int64, device=self._device)
        else:
            if len(logits) < len(rows):
                logits = logits.repeat_interleave(len(rows) // len(logits), 0)
            seeds = [derive_seed(row.seed, len(row.completion)) for row in rows]
            # A model may have more logits than there are tokens.
            tokens = draw(logits[:, : self._vocab_size], seeds, settings)
        drawn: list[int] = self._mesh.pipeline.all_reduce(tokens).tolist()
        if NOT_FINITE in drawn:
            raise ShardtrainError(
                "The model's logits are not finite. Use an earlier step's folder, or trainer.precision=fp32."
            )
        return drawn

    def _logits(self, next_pass: _Pass) -> torch.Tensor | None:
        """At the wanted places, for the whole vocabulary. Only the last pipeline stage has them."""
        self._heartbeat()
        model, head, outputs = self._model, self._model.scorer.head, []
        ids, positions, documents, wanted = to_device(
            (*next_pass[:3], torch.tensor(next_pass.wanted)), self._device, None
        )
        named = {"token_positions": positions, "documents": documents, "document_ids": torch.zeros_like(ids)}

        def picked(x: torch.Tensor) -> torch.Tensor:
            return x.flatten(0, 1)[None, wanted]

        def forward(stage: int, inputs: Activations) -> Activations:
            output = call_stage(model, stage, inputs, (ids,), named)
            if stage == model.num_stages - 1:
                outputs.append(getattr(output, "logits", output))
            return as_tuple(output)

        with head.layer.register_forward_pre_hook(lambda _, args: picked(*args)) if head else nullcontext():
            relay(forward, model.roots, model.num_stages, self._mesh.pipeline, self._device)
        if not outputs:
            return None
        logits: torch.Tensor = (outputs[0] if head else picked(outputs[0]))[0]
        if size := (vocabulary := model.scorer.vocabulary).size:
            before = vocabulary.first_token
            logits = vocabulary.axis.all_reduce(F.pad(logits, (before, size - before - logits.size(1))))
        return logits

    def _any_has_work(self, has_work: bool) -> bool:
        return bool(self._in_step.all_reduce(torch.tensor([int(has_work)], device="cpu")))


def in_passes(items: Iterable[T], length: Callable[[T], int]) -> Iterator[list[T]]:
    part, total = list[T](), 0
    for item in items:
        if (total := total + length(item)) > _TOKENS_IN_A_PASS and part:
            yield part
            part, total = [], length(item)
        part.append(item)
    if part:
        yield part
