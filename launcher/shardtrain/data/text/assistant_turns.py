"""Finds what a model reads and writes in one assistant's turn, with no help from generation marks.

It reads the conversation so far, rendered with a generation prompt. It writes what the template adds to that
once the turn is the conversation's last, up to the token that stops it.
"""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

from shardtrain.core.errors import Refusal
from shardtrain.data.read.conversations import REASONING, Conversation, Message, text_of
from shardtrain.data.text.rendering import (
    ANSWER,
    CALLING,
    EXAMPLE,
    QUESTION,
    RESULT,
    THINKING_ON,
    THOUGHT,
    ChatTemplate,
    Unrenderable,
)
from shardtrain.data.text.tokenizer import Tokenizer

_OPEN, _CLOSE = "<think>", "</think>"
_ANCHOR = "zq10qz"


class Turn(NamedTuple):
    prompt: str
    answer: str
    trailer: str
    """What the template writes after the token that stops the model, such as a line break."""


class TurnFinder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.template = template = ChatTemplate(tokenizer)
        tokens = sorted((token for token in tokenizer.added_tokens if token.strip()), key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")

        whole, so_far = template.render(self.example(*EXAMPLE)), self.example(*EXAMPLE[:-1])
        first, answer, second, last = (message["content"] for message in EXAMPLE)
        if not re.search(f"(?s){first}.*{answer}.*{second}.*{last}", whole):
            raise Refusal(
                "The chat template does not render every message of an example conversation, in order. "
                "Set data.chat_template to one that does."
            )
        before, _, after = whole.rpartition(last)
        bare, prompted = template.render(so_far), template.render(so_far, add_generation_prompt=True)
        header, prompt = _tail(before, second), _tail(prompted, second)
        adds_prompt = prompt.strip() not in _tail(bare, second)
        self._has_prompt = adds_prompt or header.rstrip(" ") == prompt.rstrip(" ")
        between = _tail(whole, answer).partition(second)[0]
        inner, final = self._turn_ends(between, after, prompted.removeprefix(bare), tokenizer.stop_tokens)
        self.end_of_turn = final or inner
        self._stops = (self.end_of_turn, *tokenizer.stop_tokens)
        self._end_in_history = inner if inner in self._stops else self.end_of_turn
        self._trailer = after.partition(final)[2] if final else after
        # GLM's answers end with the next role's header, so its template leaves the last one open.
        self._closing = "" if final else between.partition(inner)[0] + inner

    def _turn_ends(self, between: str, after: str, header: str, stops: list[str]) -> tuple[str, str | None]:
        """The token that ends an answer which a question follows, and the one that ends the last answer."""
        inner, final = self._token.findall(between), self._token.findall(after)
        if shared := commonprefix([inner, final]):  # noqa: RUF071 (these are no paths)
            token = next((token for token in shared if token in stops), shared[0])
            return token, token
        if inner and (inner[0] in stops or (final and not header.lstrip().startswith(inner[0]))):
            return inner[0], final[0] if final else None
        raise Refusal(
            f"The chat template follows an answer with {between[:60]!r}, in which the tokenizer has no "
            "special token that ends the turn, so the model could not learn to stop. Set data.chat_template "
            "to a template made for this tokenizer, or to one that ends each answer with {{ eos_token }}."
        )

    def example(self, *messages: Message) -> Conversation:
        return self.template.adapted(Conversation("An example conversation", list(messages)))

    def prompt(self, conversation: Conversation) -> str:
        """What the model reads before it writes the next answer."""
        if self._has_prompt and conversation.messages:
            return self.template.render(conversation, add_generation_prompt=True)
        return self._before_text(conversation).rstrip(" ")

    def last_turn(self, conversation: Conversation) -> Turn:
        *earlier, message = conversation.messages
        so_far = replace(conversation, messages=earlier)
        thought, message = self._thought_apart(message)
        prompt = self.prompt(so_far)
        if (written := self._written(so_far, message, prompt)) is None:
            raise _unlearnable(conversation, "does not write it after its own generation prompt")
        if thought and prompt.rstrip().endswith(_CLOSE):
            raise _unlearnable(conversation, "ends the reasoning in its generation prompt")
        opening = _opening_of_reasoning(prompt)
        if opening and not thought and _CLOSE not in written:
            # The model must close what the prompt has opened.
            thought = _inline("")
        if thought:
            thought = thought.removeprefix(opening) if thought.startswith(opening) else _tail(thought, _OPEN)
            written = thought + re.sub(rf"^\s*({_OPEN}\s*)?{_CLOSE}\s*", "", written)

        answer = written.removesuffix(self._trailer)
        if self._closing:
            closing = self._closing_of_calls if "tool_calls" in message else self._closing
            return Turn(prompt, answer + closing, "")
        if not (answer := answer.rstrip()).endswith(self._stops):
            raise _unlearnable(conversation, f"ends it with {answer[-30:]!r}, where the model does not stop")
        return Turn(prompt, answer, written[len(answer) :])

    def in_history(self, answer: str) -> str:
        """A template may end earlier answers with another token, which will do if it stops the model."""
        text = answer.removesuffix(self.end_of_turn)
        return answer if text == answer else text + self._end_in_history

    def has_reasoning(self, message: Message) -> bool:
        return REASONING in message or (self.template.knows_think_tags and _CLOSE in text_of(message))

    @cached_property
    def needs_thinking_on(self) -> bool:
        """Whether the model can write its reasoning only once a variable of the template allows it."""

        def is_written(conversation: Conversation) -> bool:
            with suppress(Unrenderable):
                return THOUGHT in self.last_turn(conversation).answer
            return False

        examples = (self.example(QUESTION, message | {REASONING: THOUGHT}) for message in (ANSWER, CALLING))
        return any(
            not is_written(each) and is_written(replace(each, variables=THINKING_ON)) for each in examples
        )

    def _thought_apart(self, message: Message) -> tuple[str, Message]:
        """DeepSeek-R1's template knows the tags of reasoning, but never writes any. The model must."""
        if not self.template.knows_think_tags or self.template.reads_reasoning:
            return "", message
        if REASONING in message:
            return _inline(message[REASONING]), {key: message[key] for key in message if key != REASONING}
        if inline := re.match(rf"(?s).*{_CLOSE}\s*", text := text_of(message)):
            return inline[0], self.example(message | {"content": text[inline.end() :]}).messages[0]
        return "", message

    def _written(self, so_far: Conversation, message: Message, prompt: str) -> str | None:
        whole = self.template.render(_with(so_far, message))
        if (written := _after_header(prompt, whole)) is not None:
            return written
        # The template may render earlier turns differently now, so compare from the end of the last one.
        if so_far.messages:
            *earlier, last = so_far.messages
            (last,) = self.example(last | {"content": text_of(last) + _ANCHOR}).messages
            anchored = replace(so_far, messages=[*earlier, last])
            texts = self.prompt(anchored), self.template.render(_with(anchored, message))
            if (written := _after_header(*(_tail(text, _ANCHOR) for text in texts))) is not None:
                return written
        # The prompt may hold more than an answer's header, such as reasoning that is empty and closed.
        return None if self.has_reasoning(message) else _after_header(self._before_text(so_far), whole)

    def _before_text(self, conversation: Conversation) -> str:
        """All that the template writes before the text of one more answer."""
        text = self.template.render(_with(conversation, *self.example(ANSWER).messages))
        return text.rpartition(ANSWER["content"])[0]

    @cached_property
    def _closing_of_calls(self) -> str:
        calling = self.template.render(self.example(QUESTION, CALLING)).removesuffix(self._trailer)
        answered = self.template.render(self.example(QUESTION, CALLING, RESULT))
        token = self._token.search(answered, len(calling))
        if not answered.startswith(calling) or not token or token[0] not in self._stops:
            raise Refusal(
                "The chat template follows a tool call with no token at which the model stops. "
                "Set data.chat_template to another, or remove the records that have tool calls."
            )
        return answered[len(calling) : token.end()]


def _with(conversation: Conversation, message: Message) -> Conversation:
    return replace(conversation, messages=[*conversation.messages, message])


def _tail(text: str, after: str) -> str:
    return text.rpartition(after)[2]


def _inline(reasoning: str) -> str:
    return f"{_OPEN}\n{reasoning.strip()}\n{_CLOSE}\n\n"


def _opening_of_reasoning(prompt: str) -> str:
    """The tag with which the prompt ends, if it does, and any space after it."""
    return _OPEN + _tail(prompt, _OPEN) if prompt.rstrip().endswith(_OPEN) else ""


def _after_header(prompt: str, whole: str) -> str | None:
    for header in prompt, prompt.rstrip(), prompt.removesuffix(_opening_of_reasoning(prompt)):
        if whole.startswith(header):
            return whole[len(header) :]
    return None


def _unlearnable(conversation: Conversation, cause: str) -> Unrenderable:
    return Unrenderable(
        f"{conversation.where}: the assistant's message {len(conversation.messages)} cannot be learnt, "
        f"because the chat template {cause}. Set data.chat_template to another, or remove the record."
    )
