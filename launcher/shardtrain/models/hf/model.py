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
from shardtrain.models.hf.heads import build_with_head

_DROPOUT = re.compile(r".*(dropout|dropout_prob|dropout_rate|pdrop)")
# With these, a config.json could name code to fetch, or weights that are not safetensors.
_UNSAFE = re.compile(r"_.*|.*_implementation|auto_map|transformers_weights")


def build(config: str, dropout: float) -> nn.Module:
    """Its parameters are on the meta device, and its buffers have their values."""
    with _building(config) as (transformers, settings):
        text, options = settings.get_text_config(), {"dtype": torch.float32, "trust_remote_code": False}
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
        if head := json.loads(config).get(HEAD_KEY):
            return build_with_head(settings, head, **options)
        if type(settings) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            model: nn.Module = transformers.AutoModelForCausalLM.from_config(settings, **options)
        elif type(settings) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            model = transformers.AutoModelForImageTextToText.from_config(settings, **options)
        else:
            raise not_causal(f"{settings.model_type} model")
    _freeze_all_but_text(model)
    # transformers builds encoders this way too, and they would learn to copy the next token.
    if {module.is_causal for module in model.modules() if hasattr(module, "is_causal")} == {False}:
        raise not_causal(f"{settings.model_type} model that sees later tokens")
    return model


def _freeze_all_but_text(model: Any) -> None:
    """Text never reaches a vision or audio tower, so it needs no gradients, masters or optimizer state."""
    if model.config.get_text_config() is model.config or model.get_output_embeddings() is None:
        return
    parts = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
    text = {parameter for part in parts for parameter in part.parameters()}
    for parameter in set(model.parameters()) - text:
        parameter.requires_grad_(False)


def vision_language_model(config: str) -> Any:
    """The checkpoint's own architecture if it is one, or None. `build` may give only its text model."""
    if "vision_config" not in json.loads(config):
        return None
    with _building(config) as (transformers, settings):
        if type(settings) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return None
        return transformers.AutoModelForImageTextToText.from_config(settings, trust_remote_code=False)


def names_in_whole(model: Any, whole: Any) -> dict[str, str]:
    """Each module's name in the vision-language model `whole`, of which `model` may be the text alone.

    The modules that `model` lacks are listed too, under their names there.
    """
    ours, theirs = ({module: name for name, module in each.named_modules()} for each in (model, whole))
    names: dict[str, str] = {}
    for part in "get_decoder", "get_output_embeddings":
        here, there = getattr(model, part)(), getattr(whole, part)()
        names |= {ours[m]: f"{theirs[there]}.{name}".strip(".") for name, m in here.named_modules()}
    return {name: name for name in set(theirs.values()) - set(names.values())} | names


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
def _building(config: str) -> Iterator[tuple[Any, Any]]:
    """Yields transformers and the config in its terms. Parameters that are made meanwhile get no values."""
    values = json.loads(config, object_hook=_without_unsafe_keys)
    with quiet_transformers() as transformers, parameters_on_meta():
        if values["model_type"] not in transformers.CONFIG_MAPPING:
            raise Refusal(
                f"model.pretrained: transformers {transformers.__version__} has no {values['model_type']} "
                "model, and a checkpoint's own code is never run. Upgrade transformers, or use model=custom."
            )
        try:
            yield transformers, transformers.AutoConfig.for_model(**values)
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
