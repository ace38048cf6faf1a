"""A mixture that starts from random weights is balanced, by its routers' biases where it has them."""

import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers

from models.hf.tiny import load, run_in, write_text
from shardtrain.cli import export, resume
from shardtrain.core.errors import Refusal
from shardtrain.core.experts import expert_layers
from shardtrain.core.rank import Rank
from shardtrain.parallel.expert.balance import ExpertUse
from shardtrain.run import builders
from shardtrain.training.main import build_trainer
from shardtrain.verify.compare import verify_rank
from shardtrain.verify.findings import TOLERANCES
from support.ranks import on_ranks
from support.runs import plain_model, request_for

STEPS, BATCH, SEQ_LEN, LR, CPU = 3, 8, 12, 0.1, torch.device("cpu")
BIAS = "e_score_correction_bias"
SIZES = {"vocab_size": 256, "hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 6}
SIZES |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}
SIZES |= {"bos_token_id": 255, "eos_token_id": 255, "pad_token_id": None}
EXPERTS = {
    "glm4_moe": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 8,
        "first_k_dense_replace": 0,
        "head_dim": 8,
    },
    "laguna": {
        "num_experts": 4,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
        "head_dim": 8,
    },
    "minimax_m2": {"num_local_experts": 4},
    "mixtral": {"num_local_experts": 4},
}


def job_for(folder, kind, *, weights=False):
    config = transformers.AutoConfig.for_model(kind, **SIZES | EXPERTS[kind])
    (transformers.AutoModelForCausalLM.from_config(config) if weights else config).save_pretrained(
        folder / kind
    )
    return (
        f"model.pretrained={folder / kind} data.path={write_text(folder)} data.tokenizer=bytes "
        f"data.seq_len={SEQ_LEN} data.shuffle=false data.val_fraction=0 trainer.batch_size={BATCH} "
        "trainer.device=cpu "
        f"optimizer=sgd optimizer.lr={LR} optimizer.momentum=0 lr_schedule=constant clip.max_norm=null"
    ).split()


def train_plainly(request):
    """The losses and the last biases, by the rule of Wang et al. on whole batches."""
    model, loads, losses = plain_model(request), {}, []
    for name, layer in expert_layers(model).items():
        layer.register_forward_pre_hook(partial(lambda name, _, args: loads.update({name: args[1]}), name))
    biases = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if BIAS in name}
    for bias in biases.values():
        bias.requires_grad_(False)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=LR)
    with open(request.config.data.path, "rb") as file:
        tokens = torch.tensor(list(file.read()))
    for samples in tokens.unfold(0, SEQ_LEN + 1, SEQ_LEN).split(BATCH)[:STEPS]:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(samples[:, :-1]).logits.flatten(0, 1), samples[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        for bias, chosen in zip(biases.values(), loads.values(), strict=True):
            load = chosen.flatten().bincount(minlength=bias.numel()).float()
            bias += 0.01 * (load.mean() - load).sign()
    assert all(bias.any() for bias in biases.values())
    return losses, {name: bias.data for name, bias in biases.items()}


def train(request):
    with build_trainer(request, CPU) as trainer:
        losses = []
        while trainer.step < STEPS:
            record = trainer.attempt()[0]
            losses += [] if record.skipped else [record.loss]
        tensors = trainer.model.buffer_values() | trainer.optimizer.whole_weights()
        return losses, {name: tensor for name, tensor in tensors.items() if BIAS in name}


@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        (
            "glm4_moe",
            [
                "parallel.dp=2 parallel.ep=2 trainer.micro_batch_size=2 trainer.recompute=true",
                "parallel.cp=2 parallel.zero=3",
                "parallel.pp=2",
                "parallel.tp=2 parallel.sequence=true",
            ],
        ),
        # Its bias is a frozen parameter, which ZeRO shards.
        ("laguna", ["parallel.dp=2 parallel.zero=1", "parallel.dp=2 parallel.zero=3"]),
    ],
)
def test_the_bias_follows_the_global_batch_on_every_layout(kind, layouts, tmp_path):
    job = job_for(tmp_path, kind)
    requests = [request_for([*job, *layout.split()]) for layout in layouts]
    losses, biases = train_plainly(requests[0])
    for layout, *results in zip(layouts, *on_ranks(2, lambda: list(map(train, requests))), strict=True):
        assert {name for _, found in results for name in found} == biases.keys()
        for found_losses, found in results:
            assert found_losses == pytest.approx(losses, rel=1e-5), layout
            torch.testing.assert_close(found, {name: biases[name] for name in found}, atol=0, rtol=0)


def test_an_overflow_moves_no_bias_and_16_bits_do_not_round_it(tmp_path):
    overflows = "trainer.precision=fp16", "scaler.init_scale=4194304"
    with build_trainer(request_for([*job_for(tmp_path, "minimax_m2"), *overflows]), CPU) as trainer:
        skipped = 0
        while trainer.attempt()[0].skipped:
            skipped += 1
        bias = next(tensor for name, tensor in trainer.model.buffer_values().items() if BIAS in name)
    assert skipped and bias.abs().max().item() == torch.tensor(0.01).item()


def test_it_resumes_without_the_folder_and_is_exported(tmp_path):
    job = job_for(tmp_path, "glm4_moe")
    biases = train_plainly(request_for(job))[1]
    run = run_in(tmp_path / "run", *job, "trainer.steps=1")
    shutil.rmtree(tmp_path / "glm4_moe")
    resume.main([str(run), f"trainer.steps={STEPS}"])
    export.main([str(run), str(tmp_path / "out")])
    exported = load(tmp_path / "out")
    torch.testing.assert_close({name: exported.get_buffer(name) for name in biases}, biases, atol=0, rtol=0)


def test_verify_passes_and_notices_a_bias_that_stays(tmp_path, monkeypatch):
    request = request_for(job_for(tmp_path, "glm4_moe"))

    def mismatches():
        return [
            m for step in verify_rank((request, 2), Rank(CPU)) for m in step.mismatches(TOLERANCES["fp32"])
        ]

    assert not mismatches()
    monkeypatch.setattr(ExpertUse, "bias_steps", lambda _: ())
    assert BIAS in mismatches()[0]


@pytest.mark.parametrize(
    ("kind", "weights", "overrides", "expected"),
    [
        ("glm4_moe", False, "", (0, 0.01)),
        ("glm4_moe", False, "model.router_bias_rate=0", None),
        ("glm4_moe", True, "", None),
        ("glm4_moe", True, "model.router_bias_rate=0.001", (0, 0.001)),
        ("glm4_moe", True, "model.router_bias_rate=0.001 lora.rank=2", "base model of LoRA"),
        ("mixtral", False, "", (0.01, 0)),
        ("mixtral", False, "model.router_loss=0", None),
        ("mixtral", False, "model.router_bias_rate=0.001", "has none"),
        ("mixtral", True, "", None),
    ],
)
def test_the_weight_of_the_loss_and_the_rate_of_the_bias(kind, weights, overrides, expected, tmp_path):
    request = request_for([*job_for(tmp_path, kind, weights=weights), *overrides.split()])
    model = builders.build_model(request)[0]
    if isinstance(expected, str):
        with pytest.raises(Refusal, match=expected):
            request.model.balance(model)
    else:
        balance = request.model.balance(model)
        assert (balance and (balance.weight, balance.bias_rate)) == expected
