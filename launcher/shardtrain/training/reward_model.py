"""A reward model as a reward function. It has its own tokenizer, and the rank holds all of it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardtrain.core.batches.batch import call_model
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.core.parameters import rebind
from shardtrain.data.files import FileLocation
from shardtrain.data.read.conversations import Conversation
from shardtrain.data.text.answers import encode_completion
from shardtrain.data.text.rendering import ChatTemplate
from shardtrain.data.text.tokenizer_files import load_tokenizer
from shardtrain.models.specs.base import ModelSpec


class RewardModel:
    def __init__(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype, *, chat: bool) -> None:
        """With `chat`, a prompt that is only text is a user's message, if this model has a template."""
        self._name, self._info, self._device = spec.source, spec.info(), device
        self._tokenizer = load_tokenizer(spec.source)
        self._chat = chat and bool(self._tokenizer.extras.get("chat_template"))
        weights = spec.first_weights(model := spec.build(), 0)
        assert weights is not None
        for name, parameter in model.named_parameters():
            rebind(parameter, weights(Layout.whole(name, parameter.shape)).view(parameter.shape).to(dtype))
        self._model = model.to(device).eval()

    def __call__(self, prompts: list[Any], completions: list[Any], **columns: Any) -> list[float]:
        return [self._score(self._ids(*pair)) for pair in zip(prompts, completions, strict=True)]

    def _ids(self, prompt: Any, completion: Any) -> list[int]:
        if isinstance(prompt, str):
            if not self._chat:
                where = FileLocation(Path(self._name))
                return list(encode_completion(self._tokenizer, prompt, completion, where)[0].tolist())
            prompt = [{"role": "user", "content": prompt}]
            completion = [{"role": "assistant", "content": completion}]
        template = ChatTemplate(self._tokenizer)
        text = template.render(template.adapted(Conversation(self._name, prompt + completion)))
        return self._tokenizer.encode(text, add_start=False)

    @torch.no_grad()
    def _score(self, ids: list[int]) -> float:
        """At the last token that is not padding, where `objective=reward` and transformers read it."""
        if len(ids) > (most := self._info.context_length or len(ids)):
            raise Refusal(f"It takes {most:,} tokens, and got {len(ids):,}. Lower generation.max_tokens.")
        end = np.flatnonzero(np.array(ids) != self._info.padding).max(initial=0) + 1
        output = call_model(self._model, (torch.tensor([ids[:end]], device=self._device),), {})
        return float(getattr(output, "logits", output)[0, -1, 0])
