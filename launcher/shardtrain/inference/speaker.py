"""Shows a model's text as it is drawn, in this process, for `shardtrain sample`."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from shardtrain.core.config.generation import Generation
from shardtrain.core.errors import Refusal
from shardtrain.core.mesh import Mesh
from shardtrain.core.seeds import derive_seed
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.inference.loading import load_generator
from shardtrain.models.hf.files.architectures import has_only_settings
from shardtrain.run.request import Request

log = logging.getLogger(__name__)


class Speaker:
    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        settings: Generation,
        seed: int,
        show: Callable[[str], object],
    ) -> None:
        self.tokenizer, self.settings, self.show = tokenizer, settings, show
        self._model, self._seed, self._calls = request.config.model, seed, 0
        self.context = self._model.context_length or math.inf
        """The tokens that the model sees at once. One from scratch knows only its samples' positions."""
        if not self._model.pretrained or has_only_settings(self._model.pretrained):
            self.context = min(self.context, request.config.data.sample_length or math.inf)
        device = torch.device("cuda:0" if request.dims.device == "cuda" else "cpu")
        self._generator = load_generator(request, tokenizer, Mesh.build(), device)

    def check(self, prompt: list[int]) -> None:
        if (size := self._model.vocab_size) is not None and max(prompt) >= size:
            raise Refusal(
                f"The prompt starts or goes on with token {max(prompt)}, beyond "
                f"model.vocab_size={size}. Give a --prompt in the text that it was trained on."
            )
        if len(prompt) > self.context:
            log.warning(
                f"The prompt has {len(prompt):,} tokens, and the model sees the last {self.context:,}."
            )

    def go_on(self, prompt: list[int]) -> str:
        """Shows and returns the text that follows. Past the context, each token sees those just before it.

        It decodes in context: a token may hold part of a character, or owe its space to the one before.
        tokenizers' DecodeStream does not serve. It drops the text that it holds back when the tokens end, and
        it raises when a byte-fallback tokenizer's valid byte is followed by an invalid one.
        """
        ids, stops, whole = list(prompt), self.tokenizer.stop_ids, self.tokenizer.decode(prompt)
        start = shown = len(whole)

        def on_token(token: int) -> None:
            nonlocal whole, shown
            ids.append(token)
            whole = whole if token in stops else self.tokenizer.decode(ids)
            if not whole.endswith("\ufffd"):
                self.show(whole[shown:])
                shown = len(whole)

        while left := self.settings.max_tokens - len(ids) + len(prompt):
            seen, self._calls = ids[int(max(len(ids) - self.context, 0)) :], self._calls + 1
            settings = replace(self.settings, max_tokens=int(min(left, self.context + 1 - len(seen))))
            self._generator.complete(
                [seen], [derive_seed(self._seed, self._calls)], settings, on_token=on_token
            )
            if ids[-1] in stops:
                break
        self.show(f"{whole[shown:]}\n")
        return whole[start:]
