"""Sorts a model's parameters into the optimizer's groups."""

import difflib
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn

from shardtrain.core.config.settings import checked
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.core.plan import Plan
from shardtrain.optim.base import Group
from shardtrain.optim.muon import Muon
from shardtrain.optim.settings import GroupRule

_NORM = re.compile(r"(layer|rms|group|batch|instance)norm|norm$", re.IGNORECASE)
_NOT_A_WEIGHT = re.compile(r"(^|_)(bias|biases|norm|A_log)(_|$)")


def parameter_groups(
    model: nn.Module,
    rules: Iterable[GroupRule | Mapping[str, Any]],
    optimizer: Callable[..., Any],
    *,
    orthogonalizes_experts: bool = True,
) -> list[Group]:
    """Groups the trainable parameters of the whole model, and freezes those that `rules` say to.

    Where several rules set one thing for a parameter, the last wins. A tied weight answers to all its names.
    """
    optimizer = optimizer.func if isinstance(optimizer, partial) else optimizer
    named = dict(model.named_parameters(remove_duplicate=False))
    options: dict[nn.Parameter, Group] = {param: {"lr_scale": 1.0} for param in named.values()}
    for param in _never_decayed(model):
        options[param]["weight_decay"] = 0.0
    if isinstance(optimizer, type) and issubclass(optimizer, Muon):
        outer = embeddings_and_head(model)
        for param, option in options.items():
            layout = Layout.of(param)
            if layout.by_expert and orthogonalizes_experts:
                # With two dims, it is the experts' biases.
                option["orthogonalize"] = layout.is_stack
            else:
                option["orthogonalize"] = len(layout.shape) == 2 and param not in outer

    frozen = {}
    for number, given in enumerate(rules):
        rule = checked(
            GroupRule, vars(given) if isinstance(given, GroupRule) else given, f"param_groups[{number}]"
        )
        if rule.weight_decay and not _takes_weight_decay(optimizer):
            raise Refusal(
                f"The parameter group {rule.match!r} sets weight_decay, which {optimizer.__name__} "
                "does not take. Remove it, or choose another optimizer."
            )
        for param in _matching(rule.match, named):
            if rule.lr_scale is not None:
                options[param]["lr_scale"] = rule.lr_scale
            if rule.weight_decay is not None:
                options[param]["weight_decay"] = rule.weight_decay
            if rule.frozen is not None:
                frozen[param] = rule.frozen
    for param, is_frozen in frozen.items():
        param.requires_grad_(not is_frozen and param.is_floating_point())

    members = defaultdict(list)
    for param, option in options.items():
        if param.requires_grad:
            members[tuple(sorted(option.items()))].append(param)
    if not members:
        raise Refusal(
            f"{type(model).__name__} has no parameter to train. "
            "Narrow the patterns of frozen parameter groups, or add a later one with frozen: false."
        )
    return [{"params": params, **dict(option)} for option, params in members.items()]


def _never_decayed(model: nn.Module) -> Iterator[nn.Parameter]:
    """Vectors, and at any shape the biases, the norms and the decay rates of state-space layers."""
    for module in model.modules():
        is_norm = any(_NORM.search(kind.__name__) for kind in type(module).__mro__)
        for name, param in module.named_parameters(recurse=False):
            if is_norm or _NOT_A_WEIGHT.search(name) or len(Layout.of(param).shape) < 2:
                yield param


def _matching(pattern: str, named: Mapping[str, nn.Parameter]) -> list[nn.Parameter]:
    matches = [param for name, param in named.items() if fnmatchcase(name, pattern)]
    if not matches:
        raise Refusal(
            f"The parameter group {pattern!r} matches no parameter. {_nearest(pattern, list(named))}"
        )
    return matches


def _nearest(pattern: str, names: list[str]) -> str:
    """The one name that is closest to a pattern. A model has too many to list them all."""
    for wider in (f"{pattern}.*", f"{pattern}*", f"*{pattern}", f"*{pattern}*"):
        if any(fnmatchcase(name, wider) for name in names):
            return f"A pattern must fit the whole name. Did you mean {wider!r}?"
    nearest = difflib.get_close_matches(pattern, names, n=1, cutoff=0)
    return f"The nearest name is {nearest[0]}." if nearest else "The model has none."


def _takes_weight_decay(optimizer: Callable[..., Any]) -> bool:
    arguments = inspect.signature(optimizer).parameters.values()
    return any(entry.name == "weight_decay" or entry.kind is entry.VAR_KEYWORD for entry in arguments)


def embeddings_and_head(model: nn.Module) -> set[nn.Parameter]:
    """Finds the embeddings and the output layer.

    The output layer is the one that the Plan splits by vocabulary. Failing that, it is the widest Linear with
    as many outputs as an embedding has rows, or else the last Linear.
    """
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    plan = Plan.of(model)
    styles = plan.styles(model) if plan else {}
    heads = [model.get_submodule(name) for name, style in styles.items() if style.kind == "vocabulary"]
    if all(module in tables for module in heads):
        linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
        sizes = {table.num_embeddings for table in tables}
        linears.sort(key=lambda layer: layer.out_features if layer.out_features in sizes else 0)
        heads = [*linears[-1:]]
    return {param for module in (*tables, *heads) for param in module.parameters()}
