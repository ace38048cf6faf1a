"""The tokens of a prompt with its answer where no chat template frames them, and of any prompt alone."""

import numpy as np
from numpy.typing import NDArray

from shardtrain.data.files import FileLocation
from shardtrain.data.read.conversations import Conversation
from shardtrain.data.read.documents import record_pieces
from shardtrain.data.text.conversation_encoder import ConversationEncoder
from shardtrain.data.text.tokenizer import Ids, Tokenizer


def encode_completion(
    tokenizer: Tokenizer, prompt: str, completion: str, where: FileLocation
) -> tuple[Ids, NDArray[np.bool_]]:
    """The tokens, and which count: those of the completion, with the token that ends it.

    The two never share a token, so a prompt has the same tokens in training as in sampling.
    """
    first, second = record_pieces(prompt, where), record_pieces(completion, where, prompt[-1:])
    parts, end = tokenizer.encode_pieces(first + second), np.array([tokenizer.end_of_text_id], np.int32)
    context, answer = (
        np.concatenate([end[:0], *some]) for some in (parts[: len(first)], parts[len(first) :])
    )
    if not len(answer) or not (
        answer[-1] == end[0] or completion.rstrip().endswith(tuple(tokenizer.stop_tokens))
    ):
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
