"""Finds the assistant's turns in a rendered conversation, with no help from generation marks.

A turn starts where the conversation so far ends when it is rendered with a generation prompt. It ends with
the token that ends the conversation when this turn is its last. Many templates render a turn differently once
others follow it, for example without its reasoning, so such a partial rendering need not begin the whole one.
The other roles' messages are therefore marked, and renderings are compared from the mark before the turn.
"""

import bisect
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from shardtrain.core.errors import Refusal
from shardtrain.data.read.conversations import Conversation, Message, text_of
from shardtrain.data.text.chat_template import EXAMPLE, ChatTemplate, function_of
from shardtrain.data.text.tokenizer import Tokenizer

Span = tuple[int, int]

# Private-use characters. The first goes before a message's text, and one for each message goes after it.
_FIRST_MARK = 0x100000
_MARK = re.compile("[\U00100000-\U0010fffd]")
_ANSWER = EXAMPLE[-1]["content"]


class TurnFinder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.template = template = ChatTemplate(tokenizer)
        tokens = sorted((token for token in tokenizer.added_tokens if token.strip()), key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        self._word = re.compile(rf"(?s){self._token.pattern}|<[^<>\s]*>|\w+|.")

        example = template.adapted(Conversation("An example of two questions and answers", EXAMPLE))
        whole, so_far = template.render(example), replace(example, messages=example.messages[:-1])
        first, answer, second, last = (message["content"] for message in EXAMPLE)
        if not re.search(f"(?s){first}.*{answer}.*{second}.*{last}", whole):
            raise Refusal(
                "The chat template does not render every message of an example conversation, in order. "
                "Set data.chat_template to one that does."
            )
        before, _, after = whole.rpartition(last)
        bare, prompted = template.render(so_far), template.render(so_far, add_generation_prompt=True)
        self._has_prompt = self._is_header(*(_tail(text, second) for text in (prompted, bare, before)))
        between = _tail(whole, answer).partition(second)[0]
        inner, final = self._turn_ends(between, after, prompted.removeprefix(bare), tokenizer.stop_tokens)
        self.end_of_turn = final or inner
        self._ends = {inner, self.end_of_turn, *tokenizer.stop_tokens}
        self._trailer = after.partition(final)[2] if final else after

    def _is_header(self, prompted: str, bare: str, rendered: str) -> bool:
        """Whether the generation prompt is an answer's header. It may go on with a tag such as `<think>`."""
        if rendered.rstrip(" ") == prompted.rstrip(" "):
            return True
        shared = self._shared_length(prompted, rendered)
        unshared = self._word.findall(prompted[shared:])
        return (
            prompted != bare and prompted[:shared].strip() not in bare and not any(map(str.isalnum, unshared))
        )

    def _turn_ends(self, between: str, after: str, header: str, stops: list[str]) -> tuple[str, str | None]:
        """The token that ends an answer which a question follows, and the one that ends the last answer."""
        inner, final = self._token.findall(between), self._token.findall(after)
        if shared := [
            one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(inner, final, strict=False))
        ]:
            token = next((token for token in shared if token in stops), shared[0])
            return token, token
        # GLM's answers end with the next role's header, which it has as a stop token.
        if inner and (inner[0] in stops or (final and not header.lstrip().startswith(inner[0]))):
            return inner[0], final[0] if final else None
        raise Refusal(
            f"The chat template follows an answer with {between[:60]!r}, in which the tokenizer has no "
            "special token that ends the turn, so the model could not learn to stop. Set data.chat_template "
            "to a template made for this tokenizer, or to one that ends each answer with {{ eos_token }}."
        )

    def spans(self, conversation: Conversation, note: Callable[[str], None]) -> tuple[str, list[Span]]:
        """The rendered text, and where each counted turn lies in it. `note` is told what was left out."""
        conversation = self.template.adapted(conversation)
        text = self.template.render(conversation)
        marked, whole = self._marked(conversation, text)
        for index, message in enumerate(marked.messages):
            if message is not conversation.messages[index] and _mark_after(index) not in whole:
                note(f"{message['role']} message(s) are left out by the chat template")
        if any(
            str(function_of(tool).get("name", "")) not in text
            for tool in conversation.variables.get("tools", ())
        ):
            note("conversation(s) have tools that the chat template leaves out")

        marks, spans, end = [match.start() for match in _MARK.finditer(whole)] if whole != text else [], [], 0
        for index, message in enumerate(conversation.messages[: conversation.counted[-1] + 1]):
            if message["role"] == "assistant":
                start, end = self._locate(marked, index, whole, end)
                if index in conversation.counted:
                    _check_rendered(conversation, index, whole[start:end])
                    spans.append(
                        (start - bisect.bisect_left(marks, start), end - bisect.bisect_left(marks, end))
                    )
        return text, spans

    def _marked(self, conversation: Conversation, text: str) -> tuple[Conversation, str]:
        """With as many marks as change nothing else. A template may parse or escape a tool's result."""
        for unmarked in ({"assistant"}, {"assistant", "tool", "ipython"}):
            messages = [
                message if message["role"] in unmarked else _with_marks(message, index)
                for index, message in enumerate(conversation.messages)
            ]
            try:
                whole = self.template.render(marked := replace(conversation, messages=messages))
            except Refusal:
                continue
            if _MARK.sub("", whole) == text:
                return marked, whole
        return conversation, text

    def _locate(self, conversation: Conversation, index: int, whole: str, previous_end: int) -> Span:
        messages = conversation.messages

        def render(messages: list[Message], add_generation_prompt: bool = False) -> str:
            partial = replace(conversation, messages=messages)
            return self.template.render(partial, add_generation_prompt=add_generation_prompt)

        follows_answer = index > 0 and messages[index - 1]["role"] == "assistant"
        if self._has_prompt and index > 0 and not follows_answer:
            opening = render(messages[:index], add_generation_prompt=True)
        else:
            answer = self.template.adapted(replace(conversation, messages=EXAMPLE[-1:])).messages
            opening = render([*messages[:index], *answer]).rpartition(_ANSWER)[0]

        # The renderings are compared from the nearest mark before the turn.
        marks = (_mark_after(earlier) for earlier in reversed(range(index)))
        mark = next((mark for mark in marks if mark in whole and mark in opening), "")
        origin = whole.rindex(mark) + 1 if mark else 0
        opening = _tail(opening, mark)
        if whole.startswith(opening, origin):
            start = origin + len(opening)
        elif index == 0 or mark == _mark_after(index - 1):
            start = origin + self._shared_length(opening, whole[origin : origin + len(opening)])
        elif follows_answer and (ends := self._ends_in(opening)):
            start = previous_end + self._shared_length(opening[ends[-1] :], whole[previous_end:])
        else:
            raise _not_found(conversation, index, "renders what comes before it differently once it is there")

        closed = whole if index == len(messages) - 1 else render(messages[: index + 1])
        closed = _tail(closed, mark).removesuffix(self._trailer).rstrip()
        following = _MARK.search(whole, start)
        rest = whole[start : following.start() if following else None]
        if whole.startswith(closed, origin) and start <= (end := origin + len(closed)):
            # Where the next header is what ends a turn, the last turn has no such token.
            after = self._token.match(whole, end)
            is_open = not closed.endswith(tuple(self._ends))
            return start, after.end() if is_open and after and after[0] in self._ends else end
        # The turn was rewritten. It ends at the first end token that is not part of its own text.
        last_token = [token for token in self._token.findall(closed[-64:]) if closed.endswith(token)]
        ends, own = (
            self._ends_in(rest, *last_token),
            len(self._ends_in(text_of(messages[index]), *last_token)),
        )
        if len(ends) <= own:
            raise _not_found(conversation, index, "rewrites it with no token that ends it")
        return start, start + ends[own]

    def _ends_in(self, text: str, *also: str) -> list[int]:
        """The place after each token that ends a turn."""
        return [
            match.end() for match in self._token.finditer(text) if match[0] in self._ends or match[0] in also
        ]

    def _shared_length(self, opening: str, text: str) -> int:
        """In whole words and tags, so that `<think>` shares nothing with an answer that begins with `<b>`."""
        length = 0
        for word in self._word.findall(opening):
            if not text.startswith(word, length):
                break
            length += len(word)
        return length


def _mark_after(index: int) -> str:
    return chr(_FIRST_MARK + 1 + index % 0xFFFC)


def _tail(text: str, mark: str) -> str:
    return text.rpartition(mark)[2] if mark else text


def _with_marks(message: Message, index: int) -> Message:
    """The marks go inside any surrounding space, which the template may trim."""

    def marked(text: str) -> str:
        core = text.strip()
        return text.replace(core, chr(_FIRST_MARK) + core + _mark_after(index), 1)

    content = message.get("content", "")
    if isinstance(content, str):
        return message | {"content": marked(content)}
    return message | {"content": [part | {"text": marked(part["text"])} for part in content]}


def _check_rendered(conversation: Conversation, index: int, turn: str) -> None:
    message = conversation.messages[index]
    for call in message.get("tool_calls", ()):
        if function_of(call)["name"] not in turn:
            raise _not_found(conversation, index, "leaves out its tool call")
    # A template may drop the reasoning of an earlier turn, but not the answer after it.
    words = re.findall(r"\w+", text_of(message).rpartition("</think>")[2][-64:])
    if words and "tool_calls" not in message and words[-1].casefold() not in turn.casefold():
        raise _not_found(conversation, index, "leaves out its text")


def _not_found(conversation: Conversation, index: int, cause: str) -> Refusal:
    return Refusal(
        f"{conversation.where}: the assistant's message {index + 1} cannot be found in the rendered text, "
        f"because the chat template {cause}. Set data.chat_template to another, or remove the record."
    )
