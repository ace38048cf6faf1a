"""Holds one step of a layout against transformers' own loss and gradients, from the same folder."""

import logging
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

from models.families.tiny_models import save_tiny
from shardtrain.config.parallel_dims import arrange
from shardtrain.core.errors import Refusal
from shardtrain.models.hf.files import hub
from shardtrain.models.hf.files.architectures import model_settings
from shardtrain.models.specs.transformers import TransformersSpec
from shardtrain.training.main import build_trainer
from support.runs import request_for

SEQ_LEN, BATCH, LR = 12, 4, 1.0
DROPOUT = "dropout"
"""In place of a layout, it asks for `compare_dropout`."""
_DROPOUT_LAYOUTS = (
    "parallel.dp=2",
    "parallel.dp=2 trainer.micro_batch_size=1",
    "parallel.tp=2",
    "parallel.pp=2",
    "parallel.cp=2",
)


@dataclass
class Result:
    verdict: str
    """"exact", "refused" or "wrong", or empty for expert parallelism on a model that has no experts."""
    detail: str = ""
    split: frozenset = frozenset()
    """The kinds of Style in the layers, with "heads" for attention that is split by head."""


def write_tokens(folder):
    """They include the first ids, one of which is often the padding token."""
    np.save(
        path := Path(folder, "tokens.npy"), np.random.default_rng(0).integers(0, 64, 2000).astype(np.uint16)
    )
    return path


def one_step(model, tokens):
    """transformers' loss, and each parameter's value and gradient, under all of its names."""
    samples = torch.from_numpy(np.load(tokens).astype(np.int64)).unfold(0, SEQ_LEN + 1, SEQ_LEN)[:BATCH]
    logits = model(samples[:, :-1].contiguous(), use_cache=False).logits
    loss = F.cross_entropy(logits.flatten(0, 1), samples[:, 1:].flatten())
    loss.backward()
    named = model.named_parameters(remove_duplicate=False)
    return loss.item(), {n: (p.detach(), torch.zeros_like(p) if p.grad is None else p.grad) for n, p in named}


def overrides_for(folder, tokens):
    return [
        *(
            f"model.pretrained={folder}",
            f"data.path={tokens}",
            f"data.seq_len={SEQ_LEN}",
            "data.tokenizer=bytes",
        ),
        "data.val_split=tail",
        *("data.shuffle=false", f"trainer.batch_size={BATCH}", "trainer.device=cpu", "trainer.steps=3"),
        *("optimizer=sgd", f"optimizer.lr={LR}", "lr_schedule=constant", "clip.max_norm=null"),
    ]


@cache
def _composed(tokens, layout):
    sizes = "model.vocab_size=256", "model.num_heads=4", "model.width=8", "model.num_layers=4"
    sizes += "model=llama", "model.num_experts=2"
    return request_for([*overrides_for("null", tokens), *sizes, *layout.split()], tokens.parent)


def request_with(folder, tokens, layout, dropout=0.0):
    """Composing a config takes longer than a step, so each layout's is made once and given each model."""
    request = _composed(tokens, layout)
    settings = model_settings(str(folder), hub.read_config(str(folder)))
    model = TransformersSpec(**settings, pretrained=str(folder), dropout=dropout)
    config = replace(request.config, model=model)
    return replace(request, config=config, dims=arrange(config, 0))


def compare(folder, tokens, layout, expected):
    """On every rank. With plain SGD, a weight's change is its gradient."""
    loss, parameters = expected
    try:
        request = request_with(folder, tokens, layout)
        with build_trainer(request, torch.device("cpu")) as trainer:
            record = trainer.attempt()[0]
            assert request.model.flops_per_token(trainer.model.num_multiplied, SEQ_LEN) > 0
            split = _kinds_of_split(request.model, request.dims.tp)
            shards = [(shard.layout, shard.master) for shard in trainer.optimizer.store.shards.values()]
            faults = [] if abs(record.loss - loss) <= 1e-5 * loss else [f"loss {record.loss} for {loss}"]
            typical = torch.cat([grad.flatten() for _, grad in parameters.values()]).square().mean().sqrt()
            for part, master in shards:
                before, gradient = map(part.take, parameters[part.name])
                limit = (
                    1e-3 * max(gradient.norm(), 0.01 * typical * gradient.numel() ** 0.5)
                    + 1e-7 * before.norm()
                )
                if not ((before - master.view_as(before)) / LR - gradient).norm() <= limit:
                    faults.append(f"gradient of {part.name}")
        result = Result("wrong", faults[0]) if faults else Result("exact", split=split)
    except Refusal as refusal:
        result = Result("") if "this model is neither" in str(refusal) else Result("refused", str(refusal))
    except Exception:
        # At once, since the other rank may be waiting in a collective that this one will never join.
        traceback.print_exc()
        result = Result("wrong", traceback.format_exc()[-1500:])
    results = [None] * dist.get_world_size()
    dist.all_gather_object(results, result)
    return max(results, key=lambda result: result.verdict != "exact")


def compare_dropout(folder, tokens):
    """On every rank. transformers draws other masks, so the layouts are held against each other."""

    def step(layout):
        with build_trainer(request_with(folder, tokens, layout, 0.2), torch.device("cpu")) as trainer:
            record = trainer.attempt()[0]
            return [record.loss, record.grad_norm]

    faults = []
    for lora in "", "lora.rank=2 lora.dropout=0.2":
        found = {}
        for layout in _DROPOUT_LAYOUTS:
            with suppress(Refusal):
                found[layout] = step(f"{layout} {lora}")
        expected = next(iter(found.values()), None)
        faults += [f"{name} {lora}" for name, one in found.items() if not np.allclose(one, expected, 1e-4, 0)]
        if not (found or lora):
            return Result("refused")
    return Result("differs", f"With dropout, {faults} differ.") if faults else Result("exact")


def _kinds_of_split(spec, tp):
    styles = spec.tiny_copy(tp, 1)[1].tensor.values() if tp > 1 else ()
    return frozenset("heads" if style.kind == "row" and style.heads else style.kind for style in styles)


_GROUPS, _new_group = {}, dist.new_group


def _shared_group(ranks, timeout):
    if tuple(ranks) not in _GROUPS:
        _GROUPS[tuple(ranks)] = _new_group(ranks, timeout)
    return _GROUPS[tuple(ranks)]


def try_family(root, kind, layouts, **options):
    """On every rank: a Result for each layout, or the reason why transformers makes no tiny model."""
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    folder, tokens, made = Path(root, kind), Path(root, "tokens.npy"), [None]
    if dist.get_rank() == 0:
        try:
            model = save_tiny(folder, kind, **options)
            # An unknown option keeps GPT-2 and Llama from the built-in models, which have tests of their own.
            model.config.through_transformers = True
            model.config.save_pretrained(folder)
            made = [one_step(model, tokens)]
        except Exception as error:
            made = [" ".join(f"{type(error).__name__}: {error}".split())[:300]]
    dist.broadcast_object_list(made)
    if isinstance(made[0], str):
        return made[0]
    # Each new group keeps threads awake for good, so the meshes of all the trials share theirs.
    with patch.object(dist, "new_group", _shared_group):
        return [
            compare_dropout(folder, tokens) if layout == DROPOUT else compare(folder, tokens, layout, made[0])
            for layout in layouts
        ]
