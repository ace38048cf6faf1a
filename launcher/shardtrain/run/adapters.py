"""What a run with LoRA trains: adapters, the rows of some tokens, and any weights that are new."""

import json
import logging
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardtrain import lora
from shardtrain.checkpoint.stored import Checkpoint, newest_sound
from shardtrain.config.schema import Config, LoRA
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.lora.names import ROWS, beside, ranks_in, renamed, tokens_in
from shardtrain.lora.stacks import stacks_of
from shardtrain.lora.targets import Candidates
from shardtrain.lora.tokens import read_rows, unlearnt
from shardtrain.models.hf.files.translation import EXPERT_PARTS
from shardtrain.models.hf.model import names_in_whole, vision_language_model
from shardtrain.models.hf.probe.idle_layers import idle_layers
from shardtrain.models.hf.weights.fresh_weights import is_new
from shardtrain.models.hf.weights.peft_tensors import Tensors, read_adapter
from shardtrain.models.specs.base import ModelSpec
from shardtrain.models.specs.transformers import TransformersSpec
from shardtrain.optim.groups import embeddings_and_head
from shardtrain.optim.settings import GroupRule
from shardtrain.run.earlier_weights import saved_adapter, saved_shapes
from shardtrain.run.folder import CHECKPOINTS, open_checkpoint
from shardtrain.run.request import Request

log = logging.getLogger(__name__)

_ROWS_RATE, _MOST_ROWS_SCALE = 5e-3, 25.0


def adapt(
    request: Request, model: nn.Module, base: WeightSource | None, start: Path | None, *, is_resumed: bool
) -> WeightSource | None:
    """Changes `model`, and returns the source of all its weights. A resumed run keeps the adapters it had."""
    settings, spec, given = request.config.lora, request.model, Tensors()
    whole = _trained_whole(spec, model)
    if is_resumed:
        own = newest_sound(request.run_dir / CHECKPOINTS)
        resumed = own or open_checkpoint(Path(str(request.config.checkpoint.resume)))
        saved, shapes = saved_adapter(resumed, with_values=False), saved_shapes(resumed)
        ranks, tokens = ranks_in(saved), tokens_in(saved)
        whole = [name for name in whole if name in shapes]
        if foreign := ranks.keys() - dict(model.named_parameters()).keys():
            raise Refusal(
                f"{resumed.path} is of another model: it adapts {min(foreign)}, which this one lacks."
            )
    else:
        if start and (given := saved_adapter(Checkpoint.open(start))):
            ranks = ranks_in(given)
        else:
            ranks, given = _chosen(settings, spec, model, whole)
            given |= {name: given[name] - rows for name, rows in base_rows(model, base, given).items()}
        tokens = _tokens_to_train(request, model, base, ranks, tokens_in(given))
    _add(settings, model, ranks, whole)
    lora.add_rows(model, tokens)
    log.info(_described(spec, model))
    return lora.first_weights(model, base, request.config.seed, given)


def adapt_for_planning(settings: LoRA, spec: ModelSpec, model: nn.Module) -> None:
    """Without the rows of tokens, which only the data and the weights can tell, and which are small."""
    whole = _trained_whole(spec, model)
    _add(settings, model, _chosen(settings, spec, model, whole)[0], whole)
    lora.mark_quantized(model, quantized_weights(spec, model, spec.quantize))


def quantized_weights(spec: ModelSpec, model: nn.Module, quantize: str | None) -> list[str]:
    """The names of those that take 4 bits, with that value of `model.quantize`."""
    if not quantize or spec.runs_user_code:  # Its `quantize` would be an argument of its own.
        return []
    # A head for classes trains whole.
    head = set() if spec.has_classes else embeddings_and_head(model)
    whole = _trained_whole(spec, model)
    return [n for n in lora.quantizable(model) if n not in whole and model.get_parameter(n) not in head]


def rules_for_rows(config: Config, model: nn.Module) -> list[GroupRule]:
    """Adam and its kin move a weight by about the rate in a step, whatever the gradient.

    At an adapter's rate, a token's row would need many more steps than the adapter to part from its twins.
    """
    rate = config.as_dict()["optimizer"].get("lr")
    if not rate or config.optimizer._target_.endswith("SGD") or not any(map(lora.has_rows, model.modules())):
        return []
    return [GroupRule(match=f"*.{ROWS}", lr_scale=min(max(_ROWS_RATE / rate, 1.0), _MOST_ROWS_SCALE))]


def whole_architecture(spec: ModelSpec) -> nn.Module | None:
    """The vision-language model that servers load the checkpoint as, if it is one."""
    return vision_language_model(json.dumps(spec.hf_config())) if spec.head == "causal_lm" else None


def peft_names(spec: ModelSpec, model: nn.Module) -> dict[str, str]:
    """For each layer, its name in the checkpoint's own architecture."""
    whole = whole_architecture(spec)
    return _layer_names(spec, model) if whole is None else names_in_whole(model, whole)


def _layer_names(spec: ModelSpec, model: nn.Module) -> dict[str, str]:
    """The name that each layer with a weight has where transformers or peft loads the model."""
    names = {}
    for ours, stored in spec.stored_names().items():
        # transformers renames a mixture's parts as it loads them.
        (layer, _, key), theirs = ours.rpartition("."), stored.replace("block_sparse_moe", "mlp")
        names[layer] = theirs.removesuffix(f".{key}")
        if key in EXPERT_PARTS:
            names[ours] = f"{theirs}.{key}_proj"
    return names or {name: name for name, _ in model.named_modules()}


def _described(spec: ModelSpec, model: nn.Module) -> str:
    names = _layer_names(spec, model)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def counted(weights: Collection[str], *, keep: int) -> str:
        layers = (renamed(weight, names).removesuffix(".weight").split(".") for weight in weights)
        kinds = Counter(".".join([part for part in parts if not part.isdigit()][-keep:]) for parts in layers)
        return ", ".join(f"{count} × {kind}" if count > 1 else kind for kind, count in kinds.items())

    ranks = ranks_in(trained)
    parts = [f"adapters on {counted(ranks, keep=2)}"] if ranks else []
    if tokens := tokens_in(trained | dict(model.named_buffers())):
        ids = sorted({token for ids in tokens.values() for token in ids})
        parts.append(f"the rows of tokens {', '.join(map(str, ids[:10]))}{' and more' * (len(ids) > 10)}")
    if whole := [name for name in trained if not lora.is_adapter(name)]:
        parts.append(f"all of {counted(whole, keep=3)}")
    stacks = [name for name in stacks_of(model) if not lora.is_adapter(name)]
    frozen = stacks and not any(name in ranks or name in trained for name in stacks)
    hint = " The routed experts stay as they are: to adapt them, name their projections in lora.targets."
    return f"LoRA trains {'; '.join(parts)}.{hint if frozen else ''}"


def base_rows(model: nn.Module, base: WeightSource | None, adapter: Mapping[str, torch.Tensor]) -> Tensors:
    """The frozen rows under those of `adapter`, by the same names. peft stores the sum of the two."""
    rows = {}
    for name, ids in tokens_in(adapter).items():
        table = model.get_parameter(name)
        rows[beside(name, ROWS)] = (
            read_rows(Layout.whole(name, table.shape), base, ids) if base else table.data[ids]
        )
    return rows


def _trained_whole(spec: ModelSpec, model: nn.Module) -> list[str]:
    """Frozen at its random first values, a weight would stay random."""
    heads = spec.trained_whole(model)
    return [name for name, parameter in model.named_parameters() if name in heads or is_new(parameter)]


def _chosen(
    settings: LoRA, spec: ModelSpec, model: nn.Module, whole: Collection[str]
) -> tuple[dict[str, int], Tensors]:
    """The rank of each weight that gets an adapter, and the tensors of `lora.init_from`."""
    names = peft_names(spec, model)
    idle = idle_layers(model, spec.config) if isinstance(spec, TransformersSpec) else ()
    candidates, targets, folder = Candidates(model, names, idle), settings.target_list, settings.init_from
    given = read_adapter(folder, model, names, candidates.weights) if folder else {}
    if targets:
        ranks = candidates.named_by(targets, settings.rank)
    elif given and settings.targets is None:
        ranks = ranks_in(given)
        candidates.check(ranks, "lora.init_from")
    else:
        ranks = candidates.by_default(settings.rank, embeddings_and_head(model))
    if left_out := ranks_in(given).keys() - ranks.keys():
        raise Refusal(
            f"lora.init_from={folder} adapts {min(left_out)}, which has no adapter here. "
            "Leave lora.targets out."
        )
    return {name: rank for name, rank in (ranks | ranks_in(given)).items() if name not in whole}, given


def _add(settings: LoRA, model: nn.Module, ranks: Mapping[str, int], whole: Collection[str]) -> None:
    lora.add_adapters(model, ranks, settings.scale, settings.dropout)
    for name in whole:
        model.get_parameter(name).requires_grad_(True)


def _tokens_to_train(
    request: Request,
    model: nn.Module,
    base: WeightSource | None,
    adapted: Collection[str],
    given: Mapping[str, list[int]],
) -> dict[str, list[int]]:
    """By table: the `given` tokens, the new ones, and the data's special ones that were never learnt."""
    corpus, rule = request.corpus, request.config.lora.tokens
    if corpus is None or base is None or not request.model.pretrained:
        return dict(given)
    tables, tokens = _tables(request.model, model), set(corpus.new_tokens)
    if rule == "special":
        tokens.update(corpus.special_tokens)
    elif rule == "unlearnt" and corpus.special_tokens:
        tokens.update(token for table in tables for token in unlearnt(table, base, corpus.special_tokens))
    # peft cannot give one layer both an adapter and rows.
    names = [table.name for table in tables if tokens and table.name not in adapted]
    return {**given, **{name: list(dict.fromkeys([*given.get(name, ()), *sorted(tokens)])) for name in names}}


def _tables(spec: ModelSpec, model: Any) -> list[Layout]:
    """The embedding, and the head if that has a weight of its own."""
    if isinstance(spec, TransformersSpec):
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    else:
        styles = model.plan().styles(model)
        layers = [model.get_submodule(name) for name, style in styles.items() if style.kind == "vocabulary"]
    weights = {layer.weight for layer in layers if isinstance(layer, nn.Embedding | nn.Linear)}
    return [Layout.whole(name, p.shape) for name, p in model.named_parameters() if p in weights]
