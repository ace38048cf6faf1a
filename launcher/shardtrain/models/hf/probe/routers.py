"""Finds the routers of a transformers mixture, and how its experts are to be balanced."""

import json
import logging
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardtrain import lora
from shardtrain.core.batches.batch import as_tuple
from shardtrain.core.errors import Refusal
from shardtrain.core.experts import (
    ROUTER_BIAS_RATE,
    ROUTER_LOSS,
    Balance,
    no_router_biases,
    plain_balance_loss,
    router_biases,
)
from shardtrain.models.hf.files.hub import text_part
from shardtrain.models.hf.model import quiet_transformers
from shardtrain.models.hf.probe.tiny_copy import tiny_copy

log = logging.getLogger(__name__)


def balance_of(
    model: Any,
    config: str,
    experts_per_token: int,
    *,
    weight: float | None,
    bias_rate: float | None,
    is_new: bool,
) -> Balance | None:
    """What the user left open follows the checkpoint, which asks for the loss by `output_router_logits`.

    A model that `is_new` is always balanced: by its routers' biases if it has them, and else by the loss.
    """
    biases, balance = router_biases(model), None
    if bias_rate and not biases:
        raise no_router_biases()
    if any(lora.is_adapter(name) for name, _ in model.named_parameters()):
        is_new = False
        if bias_rate:
            raise Refusal("model.router_bias_rate would change the base model of LoRA. Leave it out.")
    is_asked = bool(text_part(json.loads(config)).get("output_router_logits"))
    own_weight = getattr(model, "router_aux_loss_coef", None) or getattr(model, "aux_loss_coef", 0)
    default = own_weight * is_asked or (ROUTER_LOSS if is_new and not biases else 0)
    if chosen := default if weight is None else weight:
        fault = (
            f"{type(model).__name__} has no balance loss of the usual kind, over the softmax of its routers"
        )
        if (routers := _routers(model)) and _is_the_usual_loss(config, experts_per_token):
            balance = Balance(chosen, routers, _num_experts(model, routers), experts_per_token)
        elif weight is None:
            log.warning(f"The experts need a balance loss, which is not trained: {fault}.")
        else:
            raise Refusal(f"model.router_loss cannot be trained: {fault}. Set it to 0.")
    rate = ROUTER_BIAS_RATE * is_new if bias_rate is None else bias_rate
    return replace(balance or Balance(), bias_rate=rate, biases=biases) if rate and biases else balance


def _routers(model: nn.Module) -> dict[str, int]:
    """The modules from which transformers itself collects `router_logits`."""
    recorders: list[Any] = [
        getattr(m, "can_record_outputs", {}).get("router_logits") for m in model.modules()
    ]
    return {
        name: recorder.index
        for recorder in recorders
        if getattr(recorder, "target_class", None)
        for name, module in model.named_modules()
        if isinstance(module, recorder.target_class) and (recorder.layer_name or "") in name
    }


def _num_experts(model: nn.Module, routers: dict[str, int]) -> int:
    """The rows of a router's matrix, or of the last one if it has several."""
    return [len(p) for p in model.get_submodule(next(iter(routers))).parameters() if p.ndim == 2][-1]


@torch.no_grad()
def _is_the_usual_loss(config: str, experts_per_token: int) -> bool:
    """Tried on a tiny copy. A model that returns no such loss of its own, as DeepSeek's, takes ours."""
    try:
        tiny = tiny_copy(config, 1)
        routers = _routers(tiny.model)
        found = [as_tuple(tiny.calls[name].output)[place].flatten(0, -2) for name, place in routers.items()]
        with quiet_transformers():
            theirs = getattr(deepcopy(tiny.model)(tiny.tokens, output_router_logits=True), "aux_loss", None)
        # A tiny copy sends each token to at most two experts.
        ours = plain_balance_loss(torch.stack(found), min(experts_per_token, 2))
    except Exception:  # A model whose routers differ may fail in any way.
        log.debug("The routers of a tiny copy give no balance loss.", exc_info=True)
        return False
    has_all_logits = found[0].shape == (tiny.tokens.numel(), _num_experts(tiny.model, routers))
    return has_all_logits and (theirs is None or bool(torch.isclose(theirs, ours, rtol=1e-4)))
