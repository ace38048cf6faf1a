"""`generation.metrics`: answers the prompts of the validation data, and scores the answers."""

import logging
import math
from statistics import fmean
from typing import Any

from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.progress import activity
from shardtrain.data.sample.loader import Loader
from shardtrain.data.text.answers import decode_completion
from shardtrain.run.request import Request
from shardtrain.tasks.judges import Completion, Judge
from shardtrain.training.models import ShardedModels

log = logging.getLogger(__name__)

_KEY = "generation.metrics"
_SHOWN, _SHOWN_CHARACTERS = 2, 160


class Answers:
    def __init__(self, request: Request, models: ShardedModels, data: Loader | None) -> None:
        if data is None or not data.dataset.has_records:
            raise Refusal(
                f"{_KEY} needs validation data with prompts or conversations. Name their fields in "
                f"data.prompt_field and data.completion_field, hold some out, or leave {_KEY} out."
            )
        self._config, self._models, self._data = request.config, models, data
        self._judges = [Judge(_KEY, name, request.working_folder) for name in self._config.generation.metrics]
        self.samples: list[dict[str, Any]] = []
        """Those of the last scoring, as lines for samples.jsonl."""

    def score(self) -> dict[str, float]:
        """Each metric's mean over the completions that it judges, on every rank."""
        self.samples = []
        with activity("Answering the validation prompts"):
            means = self._data.measure(self._means)
        for sample in self.samples[:_SHOWN]:
            prompt = (
                sample["prompt"] if isinstance(sample["prompt"], str) else sample["prompt"][-1]["content"]
            )
            log.info(f"Prompt: {_shortened(str(prompt))}\nAnswer: {_shortened(sample['completion'])}")
        self.samples = self.samples[: self._config.generation.log]
        return means

    def _means(self, data: Loader) -> dict[str, float]:
        if not (completions := self._complete(data)):
            return {}
        values = self._judged(completions)
        self.samples += [
            {
                "prompt": question["prompt"],
                "completion": text,
                "prompt_ids": question["ids"],
                "completion_ids": ids,
            }
            | {f"val_{name}": column[number] for name, column in values.items()}
            for number, (question, ids, text) in enumerate(completions)
        ]
        judged = {name: [value for value in column if value is not None] for name, column in values.items()}
        return {name: fmean(column) if column else math.nan for name, column in judged.items()}

    def _complete(self, data: Loader) -> list[Completion]:
        """The prompts of the samples whose loss is measured. A record that was cut may not fit the model."""
        config, mesh = self._config, self._models.policy.mesh
        total = min(config.trainer.eval_samples or data.num_samples, data.num_samples)
        questions = [
            question
            for number in range(total)
            for question in data.dataset.questions(number * data.num_samples // total)
            if len(question["ids"]) <= (config.model.context_length or math.inf)
        ]
        own = range(mesh.samples.rank, len(questions), mesh.samples.size)
        prompts, temperature = [questions[n]["ids"] for n in own], config.generation.temperature or 0
        # Negative places, so that no prompt of a training step has the same draws.
        written = self._models.generate(prompts, [~number for number in own], temperature=temperature)
        parts = mesh.data.all_gather_objects(dict(zip(own, written, strict=True)))
        ids = {number: tokens for part in parts for number, tokens in part.items()}
        return [
            Completion(question, ids[number], decode_completion(self._models.tokenizer, ids[number]))
            for number, question in enumerate(questions)
        ]

    def _judged(self, completions: list[Completion]) -> dict[str, list[float | None]]:
        """One rank calls each function once, so no layout changes what it sees. All ranks share a failure."""
        world = self._models.policy.mesh.world
        found: dict[str, list[float | None]] | str = {}
        try:
            found = {judge.name: judge(completions) for judge in self._judges if world.rank == 0}
        except ShardtrainError as error:
            log.debug("A metric failed.", exc_info=True)
            found = str(error)
        if isinstance(found := world.all_gather_objects(found)[0], str):
            raise ShardtrainError(found)
        return found


def _shortened(text: str) -> str:
    """On one line, with both ends."""
    line, half = " ".join(text.split()), _SHOWN_CHARACTERS // 2
    return line if len(line) <= _SHOWN_CHARACTERS else f"{line[:half]} … {line[-half:]}"
