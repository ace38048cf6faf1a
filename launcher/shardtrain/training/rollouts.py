"""Has a batch's prompts completed and judged. Every rank gets all of the results."""

import logging
from collections.abc import Sequence
from typing import Any, Protocol

from shardtrain.config.other_models import reward_models
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.mesh import Mesh
from shardtrain.data.store.records import StoredQuestion
from shardtrain.data.text.answers import decode_completion
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.parallel.zero.store import Store
from shardtrain.run.request import Request
from shardtrain.tasks.models import Rollout
from shardtrain.tasks.scoring.judges import Completion, Judge
from shardtrain.training.reward_model import RewardModel

log = logging.getLogger(__name__)


class Sampler(Protocol):
    """Where completions come from: the model that trains, though a server with its weights would do."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    def shares(self, lengths: dict[int, int], group_size: int) -> list[list[int]]:
        """From all prompts' lengths by place, to the places for each of this rank's calls of `generate`."""

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        places: Sequence[int],
        *,
        temperature: float,
        group_size: int = 1,
    ) -> list[list[int]]:
        """Each of this rank's prompts has its group together. A prompt's place decides its draws."""


class Rollouts:
    def __init__(self, request: Request, sampler: Sampler, store: Store) -> None:
        config, self._sampler, self._mesh = request.config, sampler, store.mesh
        self._settings, self._room = config.generation, config.data.sample_length or 0
        loaded = {
            name: RewardModel(
                spec, store.policy.device, store.policy.dtype, chat=getattr(config.data, "chat", False)
            )
            for name, spec in reward_models(config).items()
            if self._mesh.world.rank == 0
        }
        self._judges = [
            Judge("objective.rewards", name, request.working_folder, config.trainer.timeout, loaded.get(name))
            for name in getattr(config.objective, "rewards", ())
        ]
        self.latest: list[Rollout] = []
        """Those of the last training batch."""
        self._lines: list[dict[str, Any]] = []

    def of(self, questions: dict[int, StoredQuestion], group_size: int, *, trains: bool) -> list[Rollout]:
        """`questions` are those of the global batch, by their places in the run."""
        settings, stops = self._settings, self._sampler.tokenizer.stop_ids
        # GRPO's validation wants the model's best answer, and a teacher wants the samples that it would get.
        temperature = (
            settings.temperature or 0 if self._judges and not trains else settings.training_temperature
        )
        places = questions if trains else {~place: each for place, each in questions.items()}
        completions = completed(self._sampler, self._mesh, places, temperature, group_size, self._room)
        scores = judged(self._judges, completions, self._mesh)
        rollouts = [
            Rollout(question["ids"], ids, ids[-1] not in stops, {name: scores[name][n] for name in scores})
            for n, (question, ids, _) in enumerate(completions)
        ]
        if trains:
            if self._judges and all(each.reward is None for each in rollouts):
                log.warning("No reward applies to any completion of this batch. Do its records have answers?")
            count = None if settings.log is None else settings.log * group_size
            self.latest, self._lines = rollouts, list(map(_line, completions[:count], rollouts))
        return rollouts

    def take_lines(self) -> list[dict[str, Any]]:
        """For samples.jsonl. A batch that serves several attempts or updates gives them once."""
        lines, self._lines = self._lines, []
        return lines


def completed(
    sampler: Sampler,
    mesh: Mesh,
    questions: dict[int, StoredQuestion],
    temperature: float,
    group_size: int = 1,
    room: int | None = None,
) -> list[Completion]:
    """The data ranks share out the questions, which come by place. `room` bounds a sequence's positions."""
    groups: dict[int, list[list[int]]] = {}
    for own in sampler.shares({place: len(each["ids"]) for place, each in questions.items()}, group_size):
        prompts = [questions[place]["ids"] for place in own]
        written = sampler.generate(prompts, own, temperature=temperature, group_size=group_size)
        groups |= {place: written[n * group_size : (n + 1) * group_size] for n, place in enumerate(own)}
    groups = {place: group for part in mesh.data.all_gather_objects(groups) for place, group in part.items()}
    return [
        Completion(question, ids, decode_completion(sampler.tokenizer, ids))
        for place, question in questions.items()
        for ids in (whole[: room and room + 1 - len(question["ids"])] for whole in groups[place])
    ]


def judged(judges: list[Judge], completions: list[Completion], mesh: Mesh) -> dict[str, list[float | None]]:
    """One rank calls each function once, so no layout changes what it sees. All ranks share a failure."""
    found: dict[str, list[float | None]] | str = {}
    try:
        found = {judge.name: judge(completions) for judge in judges if mesh.world.rank == 0}
    except ShardtrainError as error:
        log.debug("A metric or a reward failed.", exc_info=True)
        found = str(error)
    if isinstance(found := mesh.world.all_gather_objects(found)[0], str):
        raise ShardtrainError(found)
    return found


def _line(completion: Completion, rollout: Rollout) -> dict[str, Any]:
    line = completion.line() | ({"reward": rollout.reward} if rollout.scores else {})
    return line | {
        f"reward_{name}": score for name, score in rollout.scores.items() if len(rollout.scores) > 1
    }
