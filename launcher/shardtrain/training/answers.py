"""`generation.metrics`: answers the prompts of the validation data, and scores the answers."""

import logging
import math
from statistics import fmean
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import activity
from shardtrain.data.sample.loader import Loader
from shardtrain.run.request import Request
from shardtrain.tasks.scoring.judges import Completion, Judge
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
        self._config, self._sampler, self._data = request.config, models.sampling, data
        self._judges = [
            Judge(_KEY, name, request.working_folder, request.config.trainer.timeout)
            for name in self._config.generation.metrics
        ]
        self.samples: list[dict[str, Any]] = []
        """Those of the last scoring, as lines for samples.jsonl."""

    def score(self) -> dict[str, float]:
        """Each metric's mean over the completions that it judges, on every rank."""
        self.samples = []
        with activity("Answering the validation prompts"):
            means = self._data.measure(self._means)
        for sample in self.samples[:_SHOWN]:
            prompt = sample["prompt"]
            asked = prompt if isinstance(prompt, str) else str(prompt[-1]["content"])
            log.info(f"Prompt: {_shortened(asked)}\nAnswer: {_shortened(sample['completion'])}")
        self.samples = self.samples[: self._config.generation.log]
        return means

    def _means(self, data: Loader) -> dict[str, float]:
        if not (completions := self._complete(data)):
            return {}
        values = self._sampler.judged(self._judges, completions)
        self.samples += [
            completion.line() | {f"val_{name}": column[number] for name, column in values.items()}
            for number, completion in enumerate(completions)
        ]
        given = {name: [value for value in column if value is not None] for name, column in values.items()}
        return {name: fmean(column) if column else math.nan for name, column in given.items()}

    def _complete(self, data: Loader) -> list[Completion]:
        """The prompts of the samples whose loss is measured. A record that was cut may not fit the model."""
        config = self._config
        total = min(config.trainer.eval_samples or data.num_samples, data.num_samples)
        questions = [
            question
            for number in range(total)
            for question in data.dataset.questions(number * data.num_samples // total)
            if len(question["ids"]) <= (config.model.context_length or math.inf)
        ]
        # Negative places, so that no prompt of a training step has the same draws.
        places = {~number: question for number, question in enumerate(questions)}
        return self._sampler.completed(places, config.generation.temperature or 0)


def _shortened(text: str) -> str:
    """On one line, with both ends."""
    line, half = " ".join(text.split()), _SHOWN_CHARACTERS // 2
    return line if len(line) <= _SHOWN_CHARACTERS else f"{line[:half]} … {line[-half:]}"
