"""The text model inside a vision-language checkpoint."""

from typing import Any

from shardtrain.models.hf.files.architectures import not_causal


def auto_class(settings: Any) -> Any:
    """The class of transformers that builds a config as a model that predicts the next token of a text."""
    import transformers

    if type(settings) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(settings) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise not_causal(f"{settings.model_type} model")


def freeze_all_but_text(model: Any) -> None:
    """Text never reaches a vision or audio tower, so it needs no gradients, masters or optimizer state."""
    if model.config.get_text_config() is model.config or model.get_output_embeddings() is None:
        return
    parts = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
    text = {parameter for part in parts for parameter in part.parameters()}
    for parameter in set(model.parameters()) - text:
        parameter.requires_grad_(False)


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
