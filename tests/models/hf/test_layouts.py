"""Fine-tuning under any layout gives the losses of transformers' own model under plain SGD."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.hf.tiny import fine_tuning, plain_sgd, save_tiny, write_text
from shardtrain.core.layout import Layout
from shardtrain.models.hf.weights import importing
from shardtrain.run.builders import build_model
from shardtrain.training.main import build_trainer
from support.ranks import on_ranks
from support.runs import TOLERANCES, plain_model, request_for, train_here


def losses_of(requests):
    return [[record.loss for record in train_here(request, 3)[0]] for request in requests]


def check(folder, world_size, kinds, layouts):
    text, requests, expected = write_text(folder), [], []
    for kind in kinds:
        losses = plain_sgd(save_tiny(folder / kind, kind, shard_size="9KB"), text, 3)
        for layout in layouts:
            requests.append(request_for([*fine_tuning(folder / kind, text), *layout.split()]))
            expected.append(pytest.approx(losses, rel=TOLERANCES[requests[-1].config.trainer.precision][0]))
    assert (
        on_ranks(world_size, losses_of, requests)[0] if world_size > 1 else losses_of(requests)
    ) == expected


def test_built_in_models(tmp_path):
    layouts = [
        "parallel.dp=2 parallel.tp=2 parallel.zero=3 parallel.sequence=true",
        "parallel.tp=2 parallel.pp=2",
        "parallel.tp=4",
    ]
    check(tmp_path, 4, ["gpt2", "llama"], layouts)


def test_models_of_transformers(tmp_path):
    layouts = [
        "parallel.zero=0",
        "parallel.zero=1 trainer.precision=bf16",
        "parallel.zero=2 trainer.offload=cpu trainer.precision=fp16",
        "parallel.zero=3 trainer.offload=cpu trainer.offload_params=true trainer.recompute=true",
    ]
    check(tmp_path, 2, ["qwen2"], [f"parallel.dp=2 {layout}" for layout in layouts])


def test_a_checkpoint_that_transformers_must_convert(tmp_path):
    check(tmp_path, 1, ["mixtral"], ["parallel.zero=3"])


@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_only_a_rectangle_is_read_and_no_model_is_built_whole(tmp_path, monkeypatch, kind):
    theirs, sizes, really_read = save_tiny(tmp_path, kind), [], importing.read_weight

    def watched(*args):
        sizes.append((block := really_read(*args)).numel())
        return block

    monkeypatch.setattr(importing, "read_weight", watched)
    model, source = build_model(request_for(fine_tuning(tmp_path, write_text(tmp_path))))
    assert all(parameter.is_meta for parameter in model.parameters())
    name = "blocks.1.mlp.up.weight" if kind == "gpt2" else "model.layers.1.mlp.up_proj.weight"
    whole = theirs.transformer.h[1].mlp.c_fc.weight.T if kind == "gpt2" else theirs.get_parameter(name)
    layout = Layout.whole(name, whole.shape).select(0, [range(1, 3), range(30, 35)]).select(1, [range(4, 7)])
    assert torch.equal(source(layout), layout.take(whole))
    assert sizes == [6, 15]


def test_rotary_frequencies_stay_exact_in_fp16(tmp_path):
    theirs = save_tiny(tmp_path, "qwen2")
    request = request_for([*fine_tuning(tmp_path, write_text(tmp_path)), "trainer.precision=fp16"])
    with build_trainer(request, torch.device("cpu")) as trainer:
        ours = trainer.model.buffer_values()["model.rotary_emb.inv_freq"]
    assert ours.dtype == torch.float32
    assert torch.equal(ours, theirs.model.rotary_emb.inv_freq)


def test_the_original_gpt2_form_with_no_prefix_and_stored_masks(tmp_path):
    theirs, file = save_tiny(tmp_path, "gpt2"), tmp_path / "model.safetensors"
    tensors = {key.removeprefix("transformer."): value.clone() for key, value in load_file(file).items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, tmp_path / "new")
    (tmp_path / "new").replace(file)
    ids = torch.arange(20)[None]
    ours = plain_model(request_for(fine_tuning(tmp_path, write_text(tmp_path))))
    torch.testing.assert_close(ours(ids), theirs(ids).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        ("gpt2", {"activation_function": "relu"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"tie_word_embeddings": False}),
        ("gpt2", {"layer_norm_epsilon": 0.1}),
        ("gpt2", {"n_inner": 50}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
        ("llama", {"attention_bias": True}),
        ("llama", {"mlp_bias": True}),
        ("llama", {"head_dim": 8}),
        ("llama", {"hidden_act": "gelu"}),
    ],
)
def test_an_option_that_we_lack_still_takes_effect(tmp_path, kind, option):
    theirs, ids = save_tiny(tmp_path, kind, **option), torch.arange(20)[None]
    ours = plain_model(request_for(fine_tuning(tmp_path, write_text(tmp_path))))
    assert ours.training, "the checkpoint's dropout must be off even so"
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, atol=1e-5, rtol=0)
