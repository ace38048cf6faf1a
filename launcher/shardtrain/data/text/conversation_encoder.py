"""Turns a conversation into the tokens that a model trains on, or that it is prompted with.

Each answer is learnt after the very prompt that the model would get. Answers share a sequence for as long as
each one's prompt begins with the one before and its answer. Many templates rewrite a turn once others follow
it, for example without its reasoning, and then a new sequence begins.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, pairwise
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data.files import FileLocation
from shardtrain.data.read.conversations import Conversation
from shardtrain.data.read.documents import record_pieces
from shardtrain.data.read.fields import as_text
from shardtrain.data.text.assistant_turns import Turn, TurnFinder
from shardtrain.data.text.omissions import omitted_keys, omitted_parts
from shardtrain.data.text.rendering import QUESTION, THINKING_ON, Unrenderable
from shardtrain.data.text.tokenizer import Ids, Tokenizer

# For all the sequences of one conversation together.
MAX_SEQUENCE_MESSAGES = 200_000
MAX_SEQUENCE_CHARACTERS = 1 << 26
_FEW_ANSWERS = 4
_LEAD = 64

Span = tuple[int, int]


class _Sequence(NamedTuple):
    last: int
    """The index of its last message."""
    turn: Turn
    """That message's."""
    earlier: list[Span]
    """Where its other answers lie in that turn's prompt."""


class ConversationEncoder:
    _latest: ClassVar["ConversationEncoder | None"] = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._finder = tokenizer, TurnFinder(tokenizer)
        self.end_of_turn = self._finder.end_of_turn

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ConversationEncoder":
        """The same one for record after record, because a new one must first try out the template."""
        if cls._latest is None or cls._latest._tokenizer is not tokenizer:
            cls._latest = cls(tokenizer)
        return cls._latest

    def encode(
        self, conversation: Conversation, note: Callable[[str], None], *, allow_omissions: bool = False
    ) -> list[tuple[Ids, NDArray[np.bool_]]]:
        """Sequences of tokens, each with which of them count. `note` is told what the user should hear of."""
        finder, notes = self._finder, list[str]()
        omitted = omitted_keys(conversation, finder.template, notes.append)
        conversation = finder.template.adapted(conversation)
        thinks = any(finder.has_reasoning(conversation.messages[index]) for index in conversation.counted)
        if thinks and finder.needs_thinking_on and not THINKING_ON.keys() & conversation.variables:
            conversation = replace(conversation, variables=conversation.variables | THINKING_ON)
            notes.append(
                "conversation(s) have reasoning, so they are rendered with the template's thinking on"
            )

        sequences = _Sequencer(finder, conversation).sequences()
        for first, sequence in zip([0, *(each.last + 1 for each in sequences)], sequences, strict=False):
            part = _up_to(conversation, sequence.last)
            omitted += omitted_parts(part, first, lambda each: "".join(finder.last_turn(each)), notes.append)
        if omitted and not allow_omissions:
            raise Refusal(
                f"{conversation.where}: the chat template leaves out {omitted[0]}. Set data.chat_template to "
                "a template that writes it, or set data.allow_omissions=true to train without such parts."
            )
        if omitted:
            notes.append("conversation(s) lose parts that the chat template leaves out")
        if len(sequences) > 1:
            notes.append(
                "conversation(s) take several sequences, as the chat template rewrites earlier turns"
            )
        texts = ["".join(sequence.turn) for sequence in sequences]
        if sequences[-1].last < len(conversation.messages) - 1:
            if (whole := finder.template.render(conversation)).startswith(texts[-1]):
                texts[-1] = whole
            else:
                notes.append("conversation(s) end with messages that no answer follows, which were left out")
        for kind in dict.fromkeys(notes):
            note(kind)
        return [self._tokens(conversation, *pair) for pair in zip(texts, sequences, strict=True)]

    def prompt(self, conversation: Conversation) -> str:
        """The text after which the model writes the next answer."""
        conversation = self._finder.template.adapted(conversation)
        if omitted := omitted_parts(conversation, 0, self._finder.prompt, lambda _: None):
            raise Refusal(f"{conversation.where}: the chat template leaves out {omitted[0]}. Leave it out.")
        return self._finder.prompt(conversation)

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        return self._tokenizer.encode(self.prompt(conversation), add_start=False)

    def _tokens(
        self, conversation: Conversation, text: str, sequence: _Sequence
    ) -> tuple[Ids, NDArray[np.bool_]]:
        """No token reaches across the end of a prompt, because at inference a prompt is tokenized alone."""
        where = conversation.where
        assert isinstance(where, FileLocation), "only records have answers to learn"
        as_text(where, "the conversation", text)
        prompt, answer, _ = sequence.turn
        edges = [0, *chain(*sequence.earlier), len(prompt), len(prompt) + len(answer), len(text)]
        pieces, counted = [], []
        for number, (start, end) in enumerate(pairwise(edges)):
            part = record_pieces(text[start:end], where, text[max(start - _LEAD, 0) : start])
            pieces += part
            counted += [number % 2 == 1] * len(part)
        ids = self._tokenizer.encode_pieces(pieces)
        counts = np.repeat(counted, list(map(len, ids)))
        counts[0] = False
        return np.concatenate(ids), counts


class _Sequencer:
    """Shares out a conversation's answers among as few sequences as the template allows.

    Rendering every answer's whole prompt would take quadratic time. So in a long run of answers, only the
    first and the last get that. What each of the others adds is found in an excerpt, and the run is one
    sequence if those additions lead from the first to the last. If they do not, each half is tried.
    """

    def __init__(self, finder: TurnFinder, conversation: Conversation) -> None:
        self._finder, self._conversation = finder, conversation
        self._turns: dict[int, Turn] = {}
        self._excerpts: dict[int, Turn] = {}
        self._messages = self._characters = 0

    def sequences(self) -> list[_Sequence]:
        joined: list[_Sequence] = []
        for sequence in self._runs(list(self._conversation.counted)):
            if joined:
                _, (prompt, answer, _), earlier = joined[-1]
                text = prompt + self._finder.in_history(answer)
                if sequence.turn.prompt.startswith(text):
                    joined.pop()
                    spans = [*earlier, (len(prompt), len(text)), *sequence.earlier]
                    sequence = sequence._replace(earlier=spans)
            joined.append(sequence)
        return joined

    def _runs(self, answers: list[int]) -> Iterator[_Sequence]:
        if len(answers) <= _FEW_ANSWERS:
            yield from (_Sequence(index, self._turn(index), []) for index in answers)
        elif (spans := self._spans(answers)) is not None:
            yield _Sequence(answers[-1], self._turn(answers[-1]), spans)
        else:
            yield from self._runs(answers[: len(answers) // 2])
            yield from self._runs(answers[len(answers) // 2 :])

    def _spans(self, answers: list[int]) -> list[Span] | None:
        """Where all but the last of them lie in the last one's prompt, or None if they do not."""
        prompt, answer, _ = self._turn(answers[0])
        whole, spans, at = self._turn(answers[-1]).prompt, [], len(prompt)
        with suppress(Unrenderable):
            for previous, index in pairwise(answers):
                answer, excerpt = self._finder.in_history(answer), self._excerpt(previous, index)
                _, found, between = excerpt.prompt.partition(QUESTION["content"])[2].partition(answer)
                if not found or not whole.startswith(answer + between, at):
                    return None
                spans.append((at, at + len(answer)))
                at, answer = at + len(answer) + len(between), excerpt.answer
        return spans if at == len(whole) and whole.startswith(prompt) else None

    def _excerpt(self, previous: int, index: int) -> Turn:
        """The turn in a conversation that has only a short question before the previous answer."""
        if index not in self._excerpts:
            question = self._finder.example(QUESTION).messages
            messages = question + self._conversation.messages[previous : index + 1]
            self._excerpts[index] = self._finder.last_turn(replace(self._conversation, messages=messages))
        return self._excerpts[index]

    def _turn(self, index: int) -> Turn:
        if index not in self._turns:
            self._turns[index] = turn = self._finder.last_turn(_up_to(self._conversation, index))
            self._messages += index + 1
            self._characters += len(turn.prompt) + len(turn.answer)
            if self._messages > MAX_SEQUENCE_MESSAGES or self._characters > MAX_SEQUENCE_CHARACTERS:
                raise Refusal(
                    f"{self._conversation.where}: the chat template rewrites earlier turns, so the answers "
                    f"need sequences of their own, and those pass the limit of {MAX_SEQUENCE_MESSAGES:,} "
                    f"messages or {MAX_SEQUENCE_CHARACTERS:,} characters in all. Split the conversation, "
                    "or set data.chat_template to a template that keeps earlier turns."
                )
        return self._turns[index]


def _up_to(conversation: Conversation, index: int) -> Conversation:
    return replace(conversation, messages=conversation.messages[: index + 1])
