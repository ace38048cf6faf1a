"""Functions that give each completion a number: metrics and rewards. It does not import torch."""

import asyncio
import math
import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from decimal import Decimal
from typing import Any, NamedTuple

from hydra.utils import get_object

from shardtrain.core.config.targets import import_from
from shardtrain.core.deadline import Overdue, deadline
from shardtrain.core.errors import Refusal, ShardtrainError, suggest
from shardtrain.data.store.records import StoredQuestion

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?", re.ASCII
)


class Completion(NamedTuple):
    question: StoredQuestion
    ids: list[int]
    text: str

    def line(self) -> dict[str, Any]:
        """What samples.jsonl says of any completion."""
        texts = {"prompt": self.question["prompt"], "completion": self.text}
        return texts | {"prompt_ids": self.question["ids"], "completion_ids": self.ids}


def exact_match(text: str, answer: str) -> float | None:
    return float(text.strip() == answer.strip())


def final_number(text: str, answer: str) -> float | None:
    """None if the answer has no number."""
    wanted = _final_number(answer)
    return None if wanted is None else float(_final_number(text) == wanted)


BUILT_IN: dict[str, Callable[[str, str], float | None]] = {
    "exact_match": exact_match,
    "final_number": final_number,
}


def is_function(name: str) -> bool:
    """Whether it has the form module.function, and so names the user's code."""
    return "." in name and all(map(str.isidentifier, name.split(".")))


def is_model(name: str) -> bool:
    """A name on the Hub has a slash, and a folder can be given one."""
    return "/" in name


def short_name(name: str) -> str:
    return name.rpartition("/")[2].partition("@")[0] if is_model(name) else name.rpartition(".")[2]


def check_names(key: str, names: Sequence[str], *, allows_models: bool = False) -> None:
    shorts = ["loss", *map(short_name, names)]
    for name in names:
        if name not in BUILT_IN and not is_function(name) and not (allows_models and is_model(name)):
            raise Refusal(
                f"{key}: {name} is not built in, or like my_file.function. {suggest(name, BUILT_IN)}"
            )
        if shorts.count(short_name(name)) > 1:
            raise Refusal(
                f"{key}: two values would be reported as {short_name(name)}. Rename or remove {name}."
            )


class Judge:
    """A built-in function compares with the record's own answer. The user's is called as TRL calls it."""

    def __init__(self, key: str, name: str, working_folder: str, timeout: float, model: Any = None) -> None:
        """`model` is the loaded reward model that `name` stands for, on the rank that calls it."""
        # The job must not count as stalled first, or it could not save.
        self._function, self._seconds = model, timeout / 2
        self.name, self._title, self._built_in = short_name(name), f"{key}: {name}", BUILT_IN.get(name)
        if is_function(name):
            import_from(working_folder)
            try:
                self._function = get_object(name)
            except ImportError as error:
                raise Refusal(f"{self._title} cannot be imported: {error.__cause__ or error!r}.") from error

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        """None stands for a completion that it does not judge."""
        if built_in := self._built_in:
            answers = ((each.text, each.question["answer"]) for each in completions)
            return [None if answer is None else built_in(text, answer) for text, answer in answers]
        try:
            with deadline(self._seconds):
                # A copy, since the function may change what it is given.
                returned = self._function(**deepcopy(_arguments(completions)))
                returned = asyncio.run(returned) if asyncio.iscoroutine(returned) else returned
        except Overdue as error:
            raise ShardtrainError(
                f"{self._title} has not returned after {self._seconds:g} s. If it is only slow, raise "
                "trainer.timeout, of which it may take half."
            ) from error
        except Exception as error:
            raise ShardtrainError(f"{self._title} raised {type(error).__name__}: {error}") from error
        fix = f"Return a number or None for each of the {len(completions):,} completions."
        try:
            values = [None if value is None else float(value) for value in returned]
        except (TypeError, ValueError):
            raise ShardtrainError(f"{self._title} returned {returned!r:.80}. {fix}") from None
        if len(values) != len(completions):
            raise ShardtrainError(f"{self._title} returned {len(values):,} values. {fix}")
        if faulty := [value for value in values if not math.isfinite(value or 0)]:
            raise ShardtrainError(f"{self._title} returned {faulty[0]}. {fix}")
        return values


def _arguments(completions: Sequence[Completion]) -> dict[str, list[Any]]:
    """A completion is a list of one message if its prompt is a list of messages."""
    questions = [each.question for each in completions]
    names = dict.fromkeys(name for question in questions for name in question["columns"] if name != "prompt")
    return {name: [question["columns"].get(name) for question in questions] for name in names} | {
        "prompts": [question["prompt"] for question in questions],
        "completions": [
            text if isinstance(question["prompt"], str) else [{"role": "assistant", "content": text}]
            for question, _, text in completions
        ],
        "completion_ids": [each.ids for each in completions],
    }


def _final_number(text: str) -> Decimal | None:
    """The first one after GSM8K's mark, ####, or else the last one."""
    marked = _NUMBER.findall(text.partition("####")[2])[:1] or _NUMBER.findall(text)[-1:]
    return Decimal(re.sub("[$,]", "", marked[0])) if marked else None
