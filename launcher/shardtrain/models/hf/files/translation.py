"""How a built-in model is written in a Hugging Face checkpoint. It does not import torch."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

HEAD = "lm_head.weight"

# Keys of any config.json that have no bearing on the logits. Dropout is the user's to set.
_INERT = re.compile(
    r"_.*|.*_(token_ids?|version|pdrop|dropout)|architectures|model_type|(torch_)?dtype|initializer_range"
    r"|use_cache|task_specific_params|id2label|label2id|gradient_checkpointing|output_past|return_dict"
    r"|do_sample|max_length|temperature|top_[kp]|tokenizer_class|transformers\.js_config"
)


class Stored(NamedTuple):
    name: str
    transposed: bool = False
    parts: tuple[str, ...] = ()
    """For a stack of experts that are stored one by one: the names of the equal parts of their rows."""

    def tensors(self, shape: Sequence[int]) -> dict[str, tuple[Any, ...]]:
        """Each stored name, with its index into a parameter of this shape."""
        if not self.parts:
            return {self.name: (...,)}
        height = shape[1] // len(self.parts)
        return {
            f"{self.name}.{expert}.{part}.weight": (expert, slice(number * height, (number + 1) * height))
            for expert in range(shape[0])
            for number, part in enumerate(self.parts)
        }


@dataclass(frozen=True)
class Translation:
    model_type: str
    architecture: str
    target: str
    """Our class."""
    sizes: Mapping[str, tuple[str, Any]]
    """For each of our settings, its key in config.json, and what transformers takes if that is absent."""
    fixed: Callable[[Mapping[str, Any]], dict[str, Any]]
    """From our settings, the one value that we implement of each other option."""
    dropouts: tuple[str, ...]
    inert: str
    """A pattern for further keys that have no bearing on the logits."""
    prefix: str
    """Some checkpoints leave it off the names."""
    parameters: Callable[[Mapping[str, Any]], dict[str, Stored]]
    """From our settings, where each of our parameters is stored. A tied one appears once."""
    leftovers: str
    """A pattern for the constants that old checkpoints store."""

    def settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        flat = _flattened(config)
        return {ours: flat.get(key, default) for ours, (key, default) in self.sizes.items()}

    def unimplemented(self, config: Mapping[str, Any]) -> Iterator[str]:
        """Each option that is on and not ours. One that we have never heard of counts too."""
        fixed, sizes = self.fixed(self.settings(config)), dict(self.sizes.values())
        for key, value in _flattened(config).items():
            if key in sizes or _INERT.fullmatch(key) or re.fullmatch(self.inert, key):
                continue
            if value is not None and value != fixed.get(key, False):
                yield f"{key}={value}"

    def config(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        config = {"model_type": self.model_type, "architectures": [self.architecture]}
        sizes = {key: settings[ours] for ours, (key, _) in self.sizes.items()}
        return config | sizes | self.fixed(settings) | dict.fromkeys(self.dropouts, settings["dropout"])


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """One spelling of each option. transformers 5 moved `rope_theta`, and has two names for our GELU."""
    flat = dict(config)
    if isinstance(flat.get("rope_parameters"), dict):
        flat |= flat.pop("rope_parameters")
    if flat.get("rope_type") == "default":
        del flat["rope_type"]
    if flat.get("activation_function") == "gelu_new":
        flat["activation_function"] = "gelu_pytorch_tanh"
    return flat
