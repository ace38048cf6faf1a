"""The tokens of a prompt with its answer, and of a prompt alone."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtrain.data.files import FileLocation
from shardtrain.data.read.conversations import Conversation
from shardtrain.data.read.documents import record_pieces
from shardtrain.data.read.fields import Record
from shardtrain.data.read.prompts import Answer
from shardtrain.data.settings import TextSettings
from shardtrain.data.text.conversation_encoder import ConversationEncoder
from shardtrain.data.text.tokenizer import Ids, Tokenizer


def encode_answer(
    tokenizer: Tokenizer, answer: Answer, record: Record, settings: TextSettings
) -> list[dict[str, NDArray[Any]]]:
    """Its sequences, as examples. A chat template that rewrites earlier turns makes several."""
    if isinstance(answer, Conversation):
        encoder = ConversationEncoder.of(tokenizer)
        sequences = encoder.encode(answer, record.note, allow_omissions=settings.allow_omissions)
    else:
        sequences = [encode_completion(tokenizer, *answer, record.where)]
    return [{"input_ids": ids, "loss_mask": counts} for ids, counts in sequences]


def encode_completion(
    tokenizer: Tokenizer, prompt: str, completion: str, where: FileLocation
) -> tuple[Ids, NDArray[np.bool_]]:
    """The tokens, and which count: those of the completion, with the token that ends it.

    The two never share a token, so a prompt has the same tokens in training as in sampling.
    """
    first, second = record_pieces(prompt, where), record_pieces(completion, where, prompt[-1:])
    parts, end = tokenizer.encode_pieces(first + second), np.array([tokenizer.end_of_text_id], np.int32)
    context = np.concatenate([end[:0], *parts[: len(first)]])
    answer = np.concatenate([end[:0], *parts[len(first) :]])
    spells_a_stop = completion.rstrip().endswith(tuple(tokenizer.stop_tokens))
    if not (len(answer) and (answer[-1] == end[0] or spells_a_stop)):
        answer = np.concatenate([answer, end])
    start = tokenizer.start_ids
    if not len(context) and len(answer) > len(start) and answer[: len(start)].tolist() == start:
        answer = answer[len(start) :]
    # The first token of a sample is never a target, so something must come before the completion.
    context = tokenizer.with_start(context) if len(context) or start else end
    return np.concatenate([context, answer]), np.arange(len(context) + len(answer)) >= len(context)


def encode_prompt(tokenizer: Tokenizer, prompt: Conversation | str, where: FileLocation) -> list[int]:
    """Those that come before the answer in training."""
    if isinstance(prompt, Conversation):
        return ConversationEncoder.of(tokenizer).prompt_ids(prompt)
    ids, counts = encode_completion(tokenizer, prompt, "", where)
    return list(ids[~counts].tolist())


def decode_completion(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Without the token that stopped it."""
    return tokenizer.decode(ids[:-1] if ids[-1] in tokenizer.stop_ids else ids)
