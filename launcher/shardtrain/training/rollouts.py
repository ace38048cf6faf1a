"""Has a batch's prompts completed and judged. Every rank gets all of the results."""

import logging
from dataclasses import replace
from functools import cached_property
from typing import Any

from shardtrain.config.other_models import reward_models
from shardtrain.core.errors import ShardtrainError
from shardtrain.data.store.records import StoredQuestion
from shardtrain.data.text.answers import decode_completion
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.run.request import Request
from shardtrain.tasks.models import Rollout
from shardtrain.tasks.scoring.judges import Completion, Judge
from shardtrain.training.forward import Forward
from shardtrain.training.generator import Generator
from shardtrain.training.reward_model import RewardModel

log = logging.getLogger(__name__)


class Sampler:
    """Prompts come by their places in the run, which decide their draws."""

    def __init__(self, request: Request, policy: Forward) -> None:
        self._request, self._policy, self._mesh = request, policy, policy.mesh
        config, chat = request.config, getattr(request.config.data, "chat", False)
        self._settings = config.generation
        loaded = {
            name: RewardModel(spec, policy.device, policy.store.policy.dtype, chat=chat)
            for name, spec in reward_models(config).items()
            if self._mesh.world.rank == 0
        }
        self._rewards = [
            Judge("objective.rewards", name, request.working_folder, config.trainer.timeout, loaded.get(name))
            for name in getattr(config.objective, "rewards", ())
        ]
        self.latest: list[Rollout] = []
        """Those of the last training batch."""
        self._lines: list[dict[str, Any]] = []

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        corpus = self._request.corpus
        assert corpus is not None and corpus.tokenizer_folder is not None
        return Tokenizer.load(corpus.tokenizer_folder)

    @cached_property
    def generator(self) -> Generator:
        policy, spec, seed = self._policy, self._request.model, self._request.config.seed
        return Generator(spec, policy.model, policy.store, self._tokenizer, seed, policy.heartbeat)

    def rollouts(self, questions: dict[int, StoredQuestion], group_size: int, trains: bool) -> list[Rollout]:
        settings, stops = self._settings, self._tokenizer.stop_ids
        # GRPO's validation wants the model's best answer, and a teacher wants the samples that it would get.
        is_best = self._rewards and not trains
        temperature = (settings.temperature or 0) if is_best else settings.training_temperature
        places = questions if trains else {~place: each for place, each in questions.items()}
        completions = self.completed(places, temperature, group_size, self._request.config.data.sample_length)
        scores = self.judged(self._rewards, completions)
        rollouts = [
            Rollout(question["ids"], ids, ids[-1] not in stops, {name: scores[name][n] for name in scores})
            for n, (question, ids, _) in enumerate(completions)
        ]
        if trains:
            if self._rewards and all(each.reward is None for each in rollouts):
                log.warning("No reward applies to any completion of this batch. Do its records have answers?")
            count = None if settings.log is None else settings.log * group_size
            self.latest, self._lines = rollouts, list(map(_line, completions[:count], rollouts))
        return rollouts

    def take_lines(self) -> list[dict[str, Any]]:
        """For samples.jsonl. A batch that serves several attempts or updates gives them once."""
        lines, self._lines = self._lines, []
        return lines

    def completed(
        self, questions: dict[int, StoredQuestion], temperature: float, size: int = 1, room: int | None = None
    ) -> list[Completion]:
        """A group of `size` for each question. `room` bounds a sequence's positions."""
        settings, own = replace(self._settings, temperature=temperature), dict[int, list[list[int]]]()
        for places in self._shares({place: len(each["ids"]) for place, each in questions.items()}, size):
            written = self.generator.complete([questions[p]["ids"] for p in places], places, settings, size)
            own |= {place: written[n * size : (n + 1) * size] for n, place in enumerate(places)}
        groups = {p: group for part in self._mesh.data.all_gather_objects(own) for p, group in part.items()}
        return [
            Completion(question, ids, decode_completion(self._tokenizer, ids))
            for place, question in questions.items()
            for ids in (whole[: room and room + 1 - len(question["ids"])] for whole in groups[place])
        ]

    def judged(self, judges: list[Judge], completions: list[Completion]) -> dict[str, list[float | None]]:
        """Rank 0 calls each function once, so no layout changes what it sees. All ranks share a failure."""
        found: dict[str, list[float | None]] | str = {}
        try:
            found = {judge.name: judge(completions) for judge in judges if self._mesh.world.rank == 0}
        except ShardtrainError as error:
            log.debug("A metric or a reward failed.", exc_info=True)
            found = str(error)
        if isinstance(found := self._mesh.world.all_gather_objects(found)[0], str):
            raise ShardtrainError(found)
        return found

    def _shares(self, lengths: dict[int, int], group_size: int) -> list[list[int]]:
        """From all prompts' lengths, to the places for each of this rank's calls of the generator."""
        ranks = self._mesh.samples
        if not self._request.config.trainer.bitwise:
            return [list(lengths)[ranks.rank :: ranks.size]]
        # A row's rounding depends on the others in its pass, so the same prompts always go together.
        size = max(self._settings.batch_size // group_size, 1) * self._mesh.context.size
        places = sorted(lengths, key=lengths.__getitem__)
        return [places[at + ranks.rank * size :][:size] for at in range(0, len(places), ranks.size * size)]


def _line(completion: Completion, rollout: Rollout) -> dict[str, Any]:
    line = completion.line() | ({"reward": rollout.reward} if rollout.scores else {})
    return line | {
        f"reward_{name}": score for name, score in rollout.scores.items() if len(rollout.scores) > 1
    }
