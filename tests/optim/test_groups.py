from functools import partial

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from shardtrain.core.errors import Refusal
from shardtrain.core.plan import Plan
from shardtrain.optim.adamw import AdamW
from shardtrain.optim.groups import parameter_groups
from shardtrain.optim.muon import Muon


class Net(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.head = nn.Linear(4, 11, bias=False)
        self.tokens, self.positions = nn.Embedding(11, 4), nn.Embedding(4, 4)
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        if tied:
            self.head.weight = self.tokens.weight


class Planned(Net):
    def plan(self):
        return Plan([], {"blocks.0": Plan.vocabulary()})


def setting(model, key, rules=(), optimizer=AdamW):
    groups = optimizer(parameter_groups(model, rules, optimizer)).param_groups
    values = {param: group[key] for group in groups for param in group["params"]}
    return {name: values[param] for name, param in model.named_parameters() if param in values}


def test_matrices_decay_and_biases_do_not():
    layer = nn.Linear(2, 2)
    for param in layer.parameters():
        param.data.fill_(1)
        param.grad = torch.zeros_like(param)
    AdamW(parameter_groups(layer, [], AdamW), lr=0.1, weight_decay=0.1).step()
    assert (layer.weight.unique().item(), layer.bias.unique().item()) == (pytest.approx(0.99), 1)


def test_later_rules_win_setting_by_setting():
    rules = OmegaConf.create(
        [
            {"match": "*", "frozen": True, "lr_scale": 0.5},
            {"match": "blocks.*", "frozen": False, "lr_scale": None},
            {"match": "blocks.1.*", "weight_decay": 0.3, "lr_scale": 2},
        ]
    )
    with torch.device("meta"):
        model = Net()
    assert list(setting(model, "lr_scale", rules).values()) == [0.5, 0.5, 2, 2]
    assert list(setting(model, "weight_decay", rules, partial(AdamW, weight_decay=0.2)).values()) == [
        0.2,
        0,
        0.3,
        0.3,
    ]
    assert not model.head.weight.requires_grad


def test_a_tied_weight_answers_to_either_name_and_appears_once():
    model = Net(tied=True)
    groups = parameter_groups(model, [{"match": "tokens.weight", "lr_scale": 3}], AdamW)
    assert [len(group["params"]) for group in groups] == [1, 3, 2] and groups[0]["lr_scale"] == 3


@pytest.mark.parametrize(
    ("build", "hidden"),
    [
        (Net, ["blocks.0.weight", "blocks.1.weight"]),
        (partial(Net, tied=True), ["blocks.0.weight", "blocks.1.weight"]),
        (Planned, ["head.weight", "blocks.1.weight"]),
        (lambda: nn.Sequential(nn.Conv1d(1, 2, 3), nn.Linear(2, 9), nn.Linear(9, 2)), ["1.weight"]),
    ],
)
def test_muon_orthogonalizes_only_hidden_matrices(build, hidden):
    flags = setting(build(), "orthogonalize", optimizer=partial(Muon, lr=0.1))
    assert [name for name, flag in flags.items() if flag] == hidden


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            {"match": "blokcs.1.bias", "frozen": True},
            "matches no parameter. The nearest name is blocks.1.bias",
        ),
        ({"match": "blocks.0", "frozen": True}, r"Did you mean 'blocks\.0\.\*'"),
        ({"match": "bias", "frozen": True}, r"Did you mean '\*bias'"),
        ({"match": "*", "lr_scael": 2}, r"Did you mean param_groups\[0\]\.lr_scale"),
        ({"match": "*", "lr_scale": -1}, "lr_scale must be .* 0 or more"),
        ({"match": "*", "frozen": "maybe"}, "frozen must be true or false"),
        ({"match": "*", "frozen": True}, "no parameter to train"),
        ({"match": "*", "weight_decay": 0.1}, "Rprop does not take"),
        ({"match": "*"}, "changes nothing"),
        ({"frozen": True}, "match is missing"),
    ],
)
def test_bad_rules_are_refused(rule, message):
    with pytest.raises(Refusal, match=message):
        parameter_groups(Net(), [rule], torch.optim.Rprop)


@pytest.mark.parametrize(
    ("kind", "sizes", "spared"),
    [
        ("mamba", {}, {"A_log"}),
        ("cohere", {"use_qk_norm": True}, {"q_norm.weight", "k_norm.weight"}),
        ("gpt_oss", {"num_local_experts": 4}, {"gate_up_proj_bias", "down_proj_bias"}),
    ],
)
def test_biases_norms_and_a_log_are_not_decayed_whatever_their_shape(kind, sizes, spared):
    import transformers

    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config)
    groups = parameter_groups(model, [], torch.optim.AdamW)
    found = {param for group in groups if group.get("weight_decay") == 0 for param in group["params"]}
    named = dict(model.named_parameters())
    expected = {name for name in named if name.endswith(tuple(spared))}
    assert len(expected) == len(spared)
    assert {name for name, param in named.items() if param in found and param.ndim > 1} == expected
