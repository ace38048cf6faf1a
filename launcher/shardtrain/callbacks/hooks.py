"""Calls the hooks of a run's callbacks, and keeps the ranks agreed on what they did."""

import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from shardtrain.callbacks.base import Callback, State
from shardtrain.core.axis import Axis
from shardtrain.core.config.targets import UserTarget, instantiate
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.tasks.scoring.metrics import COLUMNS

log = logging.getLogger(__name__)


def build_callbacks(targets: Sequence[UserTarget]) -> list[Callback]:
    callbacks = [instantiate(f"callbacks.{number}", target) for number, target in enumerate(targets)]
    for target, callback in zip(targets, callbacks, strict=True):
        if not isinstance(callback, Callback):
            raise Refusal(f"The callback {target._target_} must be a subclass of shardtrain.Callback.")
    return callbacks


class Hooks:
    """The user's callbacks come first. Ours act alike on all ranks, so they cost a step no collective."""

    def __init__(self, users: Sequence[Callback], own: Sequence[Callback], state: State, world: Axis) -> None:
        self.state, self._world = state, world
        self.stopped_by: str | None = None
        self._users = _by_name(users, taken=own)
        self._own = _by_name(own)
        self._unreported: dict[str, float] = {}
        self.waits_for_saves = any(type(one).after_save is not Callback.after_save for one in users)

    def call(self, hook: str) -> None:
        self._call(self._users, hook)
        if self._users:
            everyones = self._world.all_gather_objects((self.stopped_by, self.state.logged))
            self.stopped_by = next((name for name, _ in everyones if name), None)
            logged = {name: value for _, values in reversed(everyones) for name, value in values.items()}
            for name in logged.keys() & {*COLUMNS, "val_loss"}:
                raise ShardtrainError(f"A callback logs {name}, which the run logs itself. Rename it.")
            self.state.logged = {}
            self.state.metrics |= logged
            self._unreported |= logged
        self._call(self._own, hook)

    def take_logged(self) -> dict[str, float]:
        logged, self._unreported = self._unreported, {}
        return logged

    def states(self) -> dict[str, str]:
        """Each is JSON text of its own, because a manifest is strict JSON, which has no infinity."""
        states = {}
        for name, callback in (self._users | self._own).items():
            state = callback.state_dict()
            try:
                states[name] = json.dumps(state)
            except (TypeError, ValueError) as error:
                raise Refusal(
                    f"The callback {name} cannot be saved: {error}. Its state_dict must hold only "
                    "numbers, text, lists and dicts. A tensor becomes those with .tolist()."
                ) from error
        return {name: text for name, text in states.items() if text != "{}"}

    def load(self, states: Mapping[str, str]) -> None:
        callbacks = self._users | self._own
        for name, text in states.items():
            if name in callbacks:
                callbacks[name].load_state_dict(json.loads(text))
            else:
                log.warning(f"The run no longer has the callback {name}, so its saved state is dropped.")

    def _call(self, callbacks: Mapping[str, Callback], hook: str) -> None:
        for name, callback in callbacks.items():
            getattr(callback, hook)(self.state)
            if self.state.stops:
                self.stopped_by = self.stopped_by or name


def _by_name(callbacks: Sequence[Callback], taken: Sequence[Callback] = ()) -> dict[str, Callback]:
    """By class and not by place, so that a resume may add or remove one. Repeats are numbered."""
    seen, named = Counter(type(one).__name__ for one in taken), {}
    for callback in callbacks:
        seen[name := type(callback).__name__] += 1
        named[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
    return named
