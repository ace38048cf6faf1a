"""Turns a conversation into the tokens that a model trains on, or that it is prompted with."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data.read.conversations import Conversation
from shardtrain.data.text.assistant_turns import TurnFinder
from shardtrain.data.text.tokenizer import Ids, Tokenizer


class ConversationEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._finder = tokenizer, TurnFinder(tokenizer)
        self.end_of_turn = self._finder.end_of_turn

    def encode(
        self, conversation: Conversation, note: Callable[[str], None]
    ) -> list[tuple[Ids, NDArray[np.bool_]]]:
        """Sequences of tokens, each with which of them count. `note` is told what the user should hear of."""
        text, spans = self._finder.spans(conversation, note)
        ((ids, offsets),) = self._tokenizer.encode_with_spans([text])
        counts = np.zeros(len(ids), bool)
        for start, end in spans:
            counts |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
        counts[:1] = False
        if not counts.any():
            raise Refusal(f"{conversation.where}: the assistant's turns have no tokens. Remove the record.")
        return [(ids, counts)]

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """The tokens after which the model writes the next answer."""
        template = self._finder.template
        text = template.render(template.adapted(conversation), add_generation_prompt=True)
        return self._tokenizer.encode(text, add_start=False)
