"""KTO: learns from single answers that are labelled good or bad, against a reference."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from shardtrain.core.batches.columns import IGNORED
from shardtrain.core.config.settings import NotNegative
from shardtrain.core.errors import Refusal
from shardtrain.data.examples import Example, joined
from shardtrain.data.read.fields import Record
from shardtrain.data.read.pairs import prompt_name, read_answer
from shardtrain.data.read.prompts import Answer
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.tasks.objective import Loss
from shardtrain.tasks.preference import AnchoredTask, answer_sums

if TYPE_CHECKING:
    from shardtrain.core.batches.batch import Batch, GlobalBatch, MicroBatch
    from shardtrain.core.batches.output import Output
    from shardtrain.tasks.models import Models

_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclass
class KTO(AnchoredTask):
    desirable_weight: NotNegative = 1.0
    """Of a good answer's loss."""
    undesirable_weight: NotNegative = 1.0
    """Of a bad answer's loss."""

    data_keys = *AnchoredTask.data_keys, "completion_field", "label_field"

    def fields(self) -> list[str]:
        return [self.data.completion_field or "completion", self.data.label_field or "label"]

    def answers(self, record: Record) -> list[Answer]:
        prompt = prompt_name(record, self.data) or "prompt"
        answer = read_answer(record, prompt, self.fields()[0], "data.completion_field", self.data)
        return [] if answer is None else [answer]

    def encode(self, record: Record, tokenizer: Tokenizer) -> list[Example]:
        if not (answers := self.answers(record)):
            return []
        label = self.fields()[1]
        given = record.field(label, "data.label_field")
        if (is_good := _LABELS.get(str(given).strip().lower())) is None:
            raise Refusal(
                f"{record.where}: {label!r} is {given!r:.40}. Make it true for a good answer, or false for a "
                "bad one."
            )
        return [self.sequence_of(answers[0], record, tokenizer) | {"label": np.array(is_good)}]

    def stand_in(self) -> Example:
        return super().stand_in() | {"label": np.array(True)}

    def to_score(self, batch: list[MicroBatch], models: Models) -> list[MicroBatch]:
        """The batch, and then each of its prompts with the answer of the global batch's previous row."""
        rows = list(map(_rows, batch))
        answers = dict(models.gathered([(n, answer) for own in rows for n, (_, answer) in own.items()]))
        numbers = sorted(answers)
        previous = dict(zip(numbers, [numbers[-1], *numbers], strict=False))

        def crossed(prompt: Example, answer: Example) -> Example:
            whole = joined([prompt, answer])
            return {name: whole[name][: self.max_length + 1] for name in whole} | {"label": np.array(False)}

        examples = ([crossed(prompt, answers[previous[n]]) for n, (prompt, _) in own.items()] for own in rows)
        others = [models.micro_batch(own) if own else idle for own, idle in zip(examples, batch, strict=True)]
        return [*batch, *others]

    def before_step(self, step: GlobalBatch, models: Models) -> list[MicroBatch]:
        import torch

        both = self.with_reference(self.to_score(step.micro_batches, models), models)
        batch, crossed = both[: len(both) // 2], both[len(both) // 2 :]
        sums = []
        for micro, other in zip(batch, crossed, strict=True):
            ratios = self.scores(models.policy, other) - other.entries["reference"]
            if micro.num_targets:
                sums.append((float(ratios.sum()), float(micro.entries["label"].sum())))
        # `fsum` rounds only once, so it does not matter which rank had which micro-batch.
        totals = [math.fsum(column) for column in zip((0, 0), *models.gathered(sums), strict=True)]
        kl, share_good = torch.tensor(totals, dtype=torch.float64) / step.num_targets
        return [micro.adding(kl=kl.clamp(min=0), share_good=share_good) for micro in batch]

    def example(self, size: int, seq_len: int) -> Batch:
        batch = super().example(size, seq_len)
        return batch | dict.fromkeys(("kl", "share_good"), batch["reference"][0])

    def loss(self, output: Output, batch: Batch) -> Loss:
        ratios, good = answer_sums(output.log_probs(), batch) - batch["reference"], batch["label"]
        gains, share = self.beta * (ratios - batch["kl"]), batch["share_good"]
        costs = self.desirable_weight * (-gains).sigmoid(), self.undesirable_weight * gains.sigmoid()
        chosen, rejected = ((self.beta * ratios.detach() * rows).sum() for rows in (good, ~good))
        # A batch whose answers are all of one kind has no margin.
        has_both = (share > 0) & (share < 1)
        margin = (chosen / share - rejected / (1 - share)).where(has_both, 0)
        return costs[0].where(good, costs[1]).sum(), {
            "reward_accuracy": (ratios.where(good, -ratios) > 0).sum(),
            "reward_margin": (margin, has_both * len(good)),
            "chosen_reward": (chosen, good.sum()),
            "rejected_reward": (rejected, (~good).sum()),
            "kl": batch["kl"] * len(good),
        }


def _rows(micro: MicroBatch) -> dict[int, tuple[Example, Example]]:
    """Each row's prompt and answer, by its place in the stream."""
    assert micro.places is not None
    rows = {}
    for sequence in range(micro.num_targets):
        own = micro.entries["sequence_ids"] == sequence
        inputs, targets = (micro.entries[name][own].numpy() for name in ("input_ids", "targets"))
        counted = np.flatnonzero(targets != IGNORED)
        ids = np.append(inputs[: counted[-1] + 1], targets[counted[-1]])
        mask, start = np.append(False, targets != IGNORED)[: len(ids)], counted[0] + 1
        prompt, answer = ({"input_ids": ids[s], "loss_mask": mask[s]} for s in (np.s_[:start], np.s_[start:]))
        rows[int(micro.places.samples[own][0])] = prompt, answer
    return rows
