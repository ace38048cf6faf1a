"""What comes with a derived Plan: refusals, first weights, resuming, planning and FLOPs."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.mixtral import modeling_mixtral

from models.families.tiny_models import save_tiny
from models.families.trial import one_step, overrides_for, request_with, try_family, write_tokens
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.models.hf.weights import conversion
from shardtrain.planner.subject import planner_for
from shardtrain.run.builders import build_model
from support.ranks import on_ranks
from support.runs import plain_model, request_for, train_here


def a_future_family(root):
    """Mistral, as if a later transformers let it reach past a layer, or mix the heads, in a new way."""
    from transformers.models.mistral import modeling_mistral as mistral

    attend, run_layer = mistral.MistralAttention.forward, mistral.MistralDecoderLayer.forward

    def with_a_skip(self, hidden_states, position_embeddings, **options):
        first = vars(position_embeddings[0]).setdefault("first_input", hidden_states)
        return run_layer(self, hidden_states, position_embeddings=position_embeddings, **options) + first

    def with_mixed_heads(self, *args, **options):
        hook = self.o_proj.register_forward_pre_hook(lambda _, x: x[0].roll(1, -1), prepend=True)
        try:
            return attend(self, *args, **options)
        finally:
            hook.remove()

    mistral.MistralDecoderLayer.forward, mistral.MistralAttention.forward = with_a_skip, with_mixed_heads
    return try_family(root, "mistral", ["parallel.pp=2", "parallel.tp=2", "parallel.dp=2 parallel.zero=3"])


def test_a_family_is_exact_or_refused(tmp_path):
    write_tokens(tmp_path)
    pipeline, tensor, data = on_ranks(2, a_future_family, tmp_path)[0]
    assert pipeline.verdict == "refused" and "parallel.pp=2 would not train Mistral" in pipeline.detail
    assert tensor.verdict == "exact" and "gathered" in tensor.split and "heads" not in tensor.split
    assert data.verdict == "exact"


def test_a_rank_reads_only_its_own_experts(tmp_path, monkeypatch):
    theirs, read, really_read = save_tiny(tmp_path, "mixtral"), [], conversion.read_weight
    model, source = build_model(request_with(tmp_path, write_tokens(tmp_path), ""))
    assert all(parameter.is_meta for parameter in model.parameters())
    monkeypatch.setattr(conversion, "read_weight", lambda *args: read.append(args) or really_read(*args))
    whole = theirs.get_parameter(name := "model.layers.1.mlp.experts.gate_up_proj")
    layout = Layout.whole(name, whole.shape).select(0, [range(2, 5)]).select(1, [range(3), range(40, 44)])
    assert torch.equal(source(layout), layout.take(whole))
    assert len(read) == 3 * 2, "a gate and an up matrix for each of three experts"


def test_experts_that_do_not_match_the_config_are_refused(tmp_path):
    config = save_tiny(tmp_path, "mixtral").config
    config.intermediate_size = 16
    config.save_pretrained(tmp_path)
    with pytest.raises(Refusal, match=r"experts.* make the shape \[8, .*config.json needs"):
        build_model(request_with(tmp_path, write_tokens(tmp_path), ""))


@pytest.mark.parametrize("kind", ["gemma2", "gpt2", "llama"])
def test_a_config_alone_starts_as_transformers_would(tmp_path, kind):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 256}
    sizes |= {} if kind == "gpt2" else {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 32}
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.05)
    config.save_pretrained(folder := tmp_path / "model")
    overrides = [o for o in overrides_for(folder, write_tokens(tmp_path)) if "tokenizer" not in o]
    request = request_for(overrides)
    ours, again = plain_model(request), plain_model(request)
    for name, expected in transformers.AutoModelForCausalLM.from_config(config).named_parameters():
        found = ours.get_parameter(name)
        assert torch.equal(found, again.get_parameter(name))
        assert found.mean().item() == pytest.approx(expected.mean().item(), abs=0.005), name
        assert found.std().item() == pytest.approx(expected.std().item(), rel=0.1), name


def test_the_padding_row_gets_no_gradient_in_the_built_in_llama(tmp_path):
    theirs, tokens = save_tiny(tmp_path, "llama", pad_token_id=40), write_tokens(tmp_path)
    assert 40 in np.load(tokens)[:48]
    request = request_for(overrides_for(tmp_path, tokens))
    assert request.model._target_.endswith("Llama")
    _, parameters = one_step(theirs, tokens)
    norm = torch.cat([gradient.flatten() for _, gradient in parameters.values()]).norm().item()
    assert train_here(request, 1)[0][0].grad_norm == pytest.approx(norm, rel=1e-4)


def test_a_balance_loss_of_another_kind_is_announced_or_refused(tmp_path, monkeypatch, caplog):
    save_tiny(tmp_path, "mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", lambda *_, **__: torch.tensor(7.0))
    spec = request_with(tmp_path, write_tokens(tmp_path), "").model
    assert spec.balance(spec.build()) is None and "which is not trained" in caplog.text
    with pytest.raises(Refusal, match="no balance loss of the usual kind"):
        replace(spec, router_loss=0.1).balance(spec.build())


@pytest.mark.parametrize("kind", ["qwen3", "mixtral"])
def test_flops_are_those_that_torch_counts(tmp_path, kind):
    theirs, tokens = save_tiny(tmp_path, kind), torch.arange(12)[None]
    theirs.set_attn_implementation("eager")
    theirs.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        theirs(tokens).logits.sum().backward()
    spec = request_with(tmp_path, write_tokens(tmp_path), "").model
    assert spec.flops_per_token(0, 12) == pytest.approx(counter.get_total_flops() / 12, rel=0.02)


@pytest.mark.parametrize("kind", ["gemma2", "mixtral"])
def test_the_planner_knows_each_ranks_share(tmp_path, kind):
    theirs, tokens = save_tiny(tmp_path, kind, tie_word_embeddings=False), write_tokens(tmp_path)
    request = request_with(tmp_path, tokens, "parallel.tp=2 parallel.pp=2")
    forecast = planner_for(request.config, ".").forecast(request.config, request.dims)
    forecast.by_world_rank()
    assert forecast.model.unknown is None
    assert 2 * sum(share.dense.nbytes + share.experts.nbytes for share in forecast.shares) == pytest.approx(
        4 * theirs.num_parameters(), rel=0.03
    )


@pytest.mark.families
def test_resuming_on_other_layouts_and_verifying(tmp_path):
    from shardtrain import train
    from shardtrain.cli import verify

    save_tiny(tmp_path / "model", "gemma2")
    common = [
        *overrides_for(tmp_path / "model", write_tokens(tmp_path)),
        "optimizer.momentum=0.5",
        "optimizer.lr=0.02",
    ]
    expected = [record.loss for record in train_here(request_for(common), 3)[0]]
    for step, layout in enumerate(["parallel.tp=2", "parallel.pp=2", "parallel.dp=2 parallel.zero=3"], 1):
        resume = [f"checkpoint.resume={tmp_path}/run{step - 1}"] if step > 1 else []
        train(
            [
                *common,
                *layout.split(),
                *resume,
                f"trainer.steps={step}",
                f"hydra.run.dir={tmp_path}/run{step}",
            ]
        )
        summary = json.loads((tmp_path / f"run{step}/summary.json").read_text())
        assert summary["loss"] == pytest.approx(expected[step - 1], rel=1e-5)
    assert verify.main([*common, "parallel.tp=2", "parallel.pp=2", "--steps=1"]) == 0
