"""Writes reference/keys.md from the config's schema. `make docs` runs it."""

import ast
import inspect
import json
from collections import defaultdict
from dataclasses import MISSING, fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import get_args

from omegaconf import OmegaConf

from shardtrain.config.compose import composing
from shardtrain.config.parse import GROUPS, schema_of
from shardtrain.config.schema import Settings, UserData
from shardtrain.core.config.settings import describe, types_of
from shardtrain.optim.settings import OPTIMIZERS

PAGE = Path(__file__).with_name("reference") / "keys.md"
HEAD = """# Keys

Every key, with its default in the base config. `make docs` writes this page from the schema, so do not
edit it. `shardtrain +recipe=NAME --cfg job` prints a recipe's values. An unset key has the value `null`.
A number must be finite, except under `clip`, and a list is written as `[a,b]`.
In a group, `_target_` names a class of your own.
"""
# Error messages spell a type out. In a column of types, its short name is easier to scan.
SHORT_NAMES = {
    "a whole number": "integer",
    "a finite number": "number",
    "a number": "number",
    "a list like [a,b]": "list",
    "true or false": "boolean",
}


def meanings(schema):
    """The docstring under each field, here or in a base class."""
    found = {}
    for kind in filter(is_dataclass, reversed(schema.__mro__)):
        for first, second in pairwise(ast.parse(inspect.getsource(kind)).body[0].body):
            if isinstance(first, ast.AnnAssign) and isinstance(second, ast.Expr):
                found[first.target.id] = " ".join(second.value.value.split())
    return found


def rows(schema, prefix, chosen=None):
    """Each key's name, values, meaning and default. `chosen` holds the values of a group's option."""
    for entry in fields(schema):
        key, kind = prefix + entry.name, types_of(schema)[entry.name]
        if is_dataclass(kind) or entry.name in ("_target_", "arguments"):
            continue
        default = entry.default if entry.default_factory is MISSING else entry.default_factory()
        default = (chosen or {}).get(entry.name, default)
        takes = describe(kind).removesuffix(", or null") if default is None else describe(kind)
        for spelt_out, short in SHORT_NAMES.items():
            takes = takes.replace(spelt_out, short)
        yield key, takes, meanings(schema).get(entry.name, ""), shown(default)
        for item in sections_in(kind):
            # What an item shares with its section, as a source does with `data`, takes one line.
            shared = [name for name in types_of(item) if name in types_of(schema)]
            yield from (row for row in rows(item, f"{key}[].") if row[0].rpartition(".")[2] not in shared)
            if shared:
                yield f"{key}[].KEY", f"as `{prefix}KEY`", f"Its own {', '.join(shared)}.", shown(None)


def sections_in(kind):
    if isinstance(kind, type) and is_dataclass(kind):
        return [kind]
    return [item for part in get_args(kind) for item in sections_in(part)]


def shown(value):
    if value is MISSING:
        return "required"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def table(head, lines):
    lines = [head, ["---"] * len(head), *lines]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def key_table(found):
    lines = ([f"`{key}`", default, values, meaning] for key, values, meaning, default in found)
    return table(["Key", "Default", "Takes", "Meaning"], lines)


def group_section(composer, group):
    """One table for all options. A default names its options, unless all the built-in ones have it."""
    options, targets, defaults = composer.loader.get_group_options(group), {}, defaultdict(dict)
    for option in options:
        values = OmegaConf.to_container(composer.compose([f"{group}={option}"])[group], resolve=True)
        targets[option] = values.get("_target_")
        schema = schema_of(group, values) or (UserData if group == "data" else None)
        for *row, default in rows(schema, f"{group}.", values) if schema else ():
            defaults[tuple(row)].setdefault(default, []).append(option)
    ours = set(options) - {"custom"}
    found = [
        (
            *row,
            "; ".join(d if set(who) >= ours else f"{d} ({', '.join(who)})" for d, who in by_default.items()),
        )
        for row, by_default in defaults.items()
    ]
    default = composer.compose([]).hydra.runtime.choices[group]
    parts = [
        f"## {group}\n",
        f"Choose among {', '.join(f'`{option}`' for option in options)} with `{group}=NAME`. "
        f"The default is `{default}`.\n",
        *([key_table(found)] if found else []),
    ]
    if group == "optimizer":
        settings = {option: OPTIMIZERS[target] for option, target in targets.items()}
        rates = ([name, *map(shown, (s.lr, s.finetune_lr, s.lora_lr))] for name, s in settings.items())
        parts.append(table(["Default `optimizer.lr`", "From scratch", "Pretrained", "LoRA"], rates))
    return parts


def page():
    parts = [HEAD, key_table(rows(Settings, ""))]
    with composing() as composer:
        for group in GROUPS:
            parts += group_section(composer, group)
    for name, kind in types_of(Settings).items():
        if is_dataclass(kind):
            parts += [f"## {name}\n", key_table(rows(kind, f"{name}."))]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.parent.mkdir(exist_ok=True)
    PAGE.write_text(page())
