"""Reads a transformers model's weights by transformers' own rules for renaming and merging stored tensors.

A tensor that is only renamed is read by rectangles. Experts that are stored one by one are read one by one.
Any other conversion holds just the stored tensors that make up one parameter.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.models.hf.files.architectures import refuse_unused
from shardtrain.models.hf.files.quantization import Weight, check_is_float
from shardtrain.models.hf.files.reading import read_weight
from shardtrain.models.hf.weights.fresh_weights import mark_as_new
from shardtrain.models.hf.weights.importing import imported_weights

_LEFTOVERS = r"\.(inv_freq|position_ids|(attn|attention)\.(masked_)?bias)$|^lm_head\.weight$"


@dataclass
class _Group:
    """The stored tensors that one conversion turns into one or more of the model's."""

    target: str
    converter: Any
    sources: dict[str, list[str]] = field(default_factory=dict)
    """The stored names that match each of the converter's patterns, in order."""

    def convert(self, model: Any, read: Callable[[str], torch.Tensor], pick: slice) -> dict[str, Any]:
        converter = deepcopy(self.converter)
        for pattern, keys in self.sources.items():
            for key in keys[pick]:
                converter.add_tensor(self.target, key, pattern, read(key))
        results = converter.convert(self.target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    @property
    def goes_by_expert(self) -> bool:
        """Whether row n of the result comes from the nth tensor of each pattern alone."""
        first, *rest = self.converter.operations
        stacks = isinstance(first, loading.MergeModulelist) and first.dim == 0
        return stacks and all(isinstance(step, loading.Concatenate) and step.dim > 0 for step in rest)


def converted_weights(
    model: Any, name: str, tensors: Mapping[str, Weight], fresh: WeightSource, allow_unused: bool
) -> WeightSource:
    """Also fills the model's buffers. `fresh` is for tensors that transformers lets a checkpoint lack."""
    wanted = model.state_dict(keep_vars=True)
    renamed, groups = _sorted_out(model, name, wanted, tensors, allow_unused)
    # A tied tensor may be stored under any of its names.
    aliases: dict[torch.Tensor, list[str]] = {}
    for key, tensor in wanted.items():
        aliases.setdefault(tensor, []).append(key)
    stored_as = {
        keys[0]: next((key for key in keys if key in renamed or key in groups), None)
        for keys in aliases.values()
    }
    missing = sorted(key for key, found in stored_as.items() if found is None)
    if required := [key for key in missing if not may_be_missing(model, key)]:
        raise Refusal(f"model.pretrained={name} lacks {required[0]}. Name a whole model.")
    for key in missing:
        mark_as_new(wanted[key])
    places = {key: tensors[renamed[found]] for key, found in stored_as.items() if found in renamed}
    head = getattr(model.get_output_embeddings(), "weight", None)
    read_rectangles = imported_weights(model, tensors, places, head=head)

    # Some conversions read sizes off the model, which will have been split by the time that they run.
    unsplit = deepcopy(model) if groups else model

    def read(layout: Layout) -> torch.Tensor:
        if (found := stored_as[layout.name]) is None:
            return fresh(layout)
        if layout.name in places:
            return read_rectangles(layout)
        return _read_converted(unsplit, groups[found], found, layout, tensors)

    for key, buffer in model.named_buffers():
        if stored_as.get(key):
            buffer.copy_(read(Layout.whole(key, buffer.shape)).view(buffer.shape))
    return read


def match_keys(
    model: Any, wanted: dict[str, torch.Tensor], keys: Iterable[str]
) -> tuple[dict[str, tuple[str, str | None]], list[Any]]:
    """For each stored name, the model's name and its converter's pattern. Also the rules that applied."""
    rules, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    matches = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        matches[key] = (key, None) if target not in wanted and key in wanted else (target, pattern)
    return matches, [rule for rule in rules if rule.was_used()]


def may_be_missing(model: Any, name: str) -> bool:
    return _matches(model._keys_to_ignore_on_load_missing, name)


def _sorted_out(
    model: Any, name: str, wanted: dict[str, torch.Tensor], tensors: Mapping[str, Weight], allow_unused: bool
) -> tuple[dict[str, str], dict[str, _Group]]:
    """By the model's names: the stored name of each tensor that needs no conversion, and the groups."""
    matches, rules = match_keys(model, wanted, tensors)
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    renamed, groups, unused = dict[str, str](), dict[str, _Group](), {}
    for key, (target, pattern) in matches.items():
        if target not in wanted:
            unused[key] = target
            continue
        if isinstance(wanted[target], nn.Parameter) and wanted[target].is_floating_point():
            check_is_float(name, tensors[key])
        if pattern is None:
            renamed[target] = key
        else:
            group = groups.setdefault(target, _Group(target, by_pattern[pattern]))
            group.sources.setdefault(pattern, []).append(key)
    refuse_unused(_unexplained(model, tensors, unused), allow_unused)
    return renamed, {
        target: group for group in groups.values() for target in _made(model, group, wanted, tensors)
    }


def _made(model: Any, group: _Group, wanted: Mapping[str, Any], tensors: Mapping[str, Weight]) -> list[str]:
    """A conversion of tensors with no values shows which of the model's it makes."""
    try:
        results = group.convert(
            model, lambda key: torch.empty(tensors[key].shape, device="meta"), slice(None)
        )
    except (RuntimeError, ValueError, KeyError) as error:
        cause = str(error).partition("\n")[0]
        raise _mismatch(group.target, f"do not fit together ({cause})") from error
    for target in (made := [target for target in results if target in wanted]):
        if (found := list(results[target].shape)) != (needed := list(wanted[target].shape)):
            raise _mismatch(target, f"make the shape {found}, but its config.json needs {needed}")
    return made


def _unexplained(model: Any, stored: Iterable[str], unused: Mapping[str, str]) -> list[str]:
    """`unused` has, for each stored name, the one that it would have in the model."""
    text = model.config.get_text_config()
    ignored = [_LEFTOVERS, *(model._keys_to_ignore_on_load_unexpected or ())]
    # The layers that predict further tokens follow the model's own.
    for number in range(getattr(text, "num_nextn_predict_layers", 0) or 0):
        ignored.append(rf"layers\.{text.num_hidden_layers + number}\.")
    # Of a model with towers, the text model may be all that is built.
    has_towers = any(re.search(r"(language|text)_model\.", key) for key in stored)
    parts = tuple({".".join(key.split(".")[:2]) for key in model.state_dict()})
    buffers = dict(model.named_buffers())
    return [
        key
        for key, target in unused.items()
        if (not has_towers or target.startswith(parts))
        and not any(name in buffers or _matches(ignored, name) for name in (key, target))
    ]


def _read_converted(
    model: Any, group: _Group, target: str, layout: Layout, tensors: Mapping[str, Weight]
) -> torch.Tensor:
    def read(key: str) -> torch.Tensor:
        return read_weight(tensors[key])

    if not group.goes_by_expert:
        return layout.take(group.convert(model, read, slice(None))[target]).float()
    local, rectangles = torch.empty(layout.local_shape), list(layout.rectangles())
    for expert in range(layout.shape[0]):
        if wanted := [r for r in rectangles if r.logical[0].start <= expert < r.logical[0].stop]:
            (matrix,) = group.convert(model, read, slice(expert, expert + 1))[target]
            for (experts, *sides), place in wanted:
                local[place][expert - experts.start] = matrix[*sides]
    return local


def _matches(patterns: Any, key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())


def _mismatch(target: str, fault: str) -> Refusal:
    return Refusal(
        f"model.pretrained: the stored tensors of {target} {fault}. Use the config that it was saved with."
    )
