"""Any other model, as transformers implements it. No code from the checkpoint is ever run."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardtrain.core.errors import Refusal
from shardtrain.core.parameters import parameters_on_meta
from shardtrain.models.hf.files.architectures import HEAD_KEY, not_causal
from shardtrain.models.hf.files.vision import auto_class, freeze_all_but_text
from shardtrain.models.hf.heads import build_with_head

_DROPOUT = re.compile(r".*(dropout|dropout_prob|dropout_rate|pdrop)")
# With these, a config.json could name code to fetch, or weights that are not safetensors.
_UNSAFE = re.compile(r"_.*|.*_implementation|auto_map|transformers_weights")


def build(config: str, dropout: float) -> nn.Module:
    """Its parameters are on the meta device, and its buffers have their values."""
    values = json.loads(config, object_hook=_without_unsafe_keys)
    with _loading() as transformers, parameters_on_meta():
        if values["model_type"] not in transformers.CONFIG_MAPPING:
            raise Refusal(
                f"model.pretrained: transformers {transformers.__version__} has no {values['model_type']} "
                "model, and a checkpoint's own code is never run. Upgrade transformers, or use model=custom."
            )
        settings = transformers.AutoConfig.for_model(**values)
        text = settings.get_text_config()
        text.use_cache = False
        if getattr(text, "output_router_logits", False):
            # Its own balance loss would be that of the micro-batch, and of one pipeline stage.
            text.output_router_logits = False
        if getattr(text, "rescale_every", 0):
            # RWKV would divide some weights in place to validate, which misses adapters and 4-bit weights.
            text.rescale_every = 0
        for key, value in text.to_dict().items():
            if _DROPOUT.fullmatch(key) and type(value) in (int, float):
                setattr(text, key, dropout)
        if head := values.get(HEAD_KEY):
            return build_with_head(settings, head, dtype=torch.float32, trust_remote_code=False)
        model: nn.Module = auto_class(settings).from_config(
            settings, dtype=torch.float32, trust_remote_code=False
        )
    freeze_all_but_text(model)
    # transformers builds encoders this way too, and they would learn to copy the next token.
    if {module.is_causal for module in model.modules() if hasattr(module, "is_causal")} == {False}:
        raise not_causal(f"{values['model_type']} model that sees later tokens")
    return model


def vision_language_model(config: str) -> nn.Module | None:
    """The checkpoint's own architecture, if it is one. `build` may give only its text model."""
    values = json.loads(config, object_hook=_without_unsafe_keys)
    if "vision_config" not in values:
        return None
    with _loading() as transformers, parameters_on_meta():
        settings = transformers.AutoConfig.for_model(**values)
        if type(settings) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return None
        whole: nn.Module = transformers.AutoModelForImageTextToText.from_config(
            settings, trust_remote_code=False
        )
    return whole


def setting(config: Any, key: str) -> Any:
    """None if the config lacks it. Where it varies by layer, transformers raises and this does not."""
    return vars(config)[key] if key in vars(config) else getattr(config, key, None)


def is_foreign(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__)


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    import transformers

    control = transformers.logging
    level, were_shown = control.get_verbosity(), control.is_progress_bar_enabled()
    control.set_verbosity_error()
    control.disable_progress_bar()
    try:
        yield transformers
    finally:
        control.set_verbosity(level)
        if were_shown:
            control.enable_progress_bar()


@contextmanager
def _loading() -> Iterator[Any]:
    with quiet_transformers() as transformers:
        try:
            yield transformers
        except Refusal:
            raise
        except Exception as error:  # Each architecture has checks of its own.
            cause = " ".join(str(error).split()).partition(". ")[0]
            raise Refusal(
                f"model.pretrained: transformers cannot load it ({cause}). "
                "Check that its config.json belongs to its weights."
            ) from error


def _without_unsafe_keys(values: Mapping[str, Any]) -> object:
    # transformers writes infinity as {"__float__": "Infinity"}.
    if values.keys() == {"__float__"}:
        return float(values["__float__"])
    return {key: value for key, value in values.items() if not _UNSAFE.fullmatch(key)}
