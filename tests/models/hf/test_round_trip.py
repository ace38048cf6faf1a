"""What comes in goes out: an export is the original folder with new weights."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from models.hf.tiny import CONTEXT, fine_tuning, load, plain_sgd, run_in, save_tiny, write_text
from shardtrain.cli import export, resume
from shardtrain.core.errors import Refusal
from shardtrain.data.text.vocabularies import bytes_tokenizer
from shardtrain.training.main import build_trainer
from support.runs import request_for, write_tokens

IDS = torch.arange(40, 80)[None]
TEXT = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
TEXT |= {"max_position_embeddings": CONTEXT, "bos_token_id": 255, "eos_token_id": 255, "pad_token_id": None}
SMALL_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL_VIT |= {"image_size": 8, "patch_size": 4}


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if "safetensors" not in file.name}


def tensors_of(folder):
    return {key: t for file in folder.glob("*.safetensors") for key, t in load_file(file).items()}


def edit_tensors(folder, change):
    save_file(change(tensors_of(folder)), folder / "model.safetensors", {"format": "pt"})


def exported(run, out, *arguments):
    assert export.main([str(run), str(out), *arguments]) == 0
    return out


def round_trip(tmp_path, *overrides):
    """Trains from `original`, moves that folder away, and exports. Returns both folders."""
    run = run_in(tmp_path / "run", *fine_tuning(tmp_path / "original", write_text(tmp_path)), *overrides)
    return (tmp_path / "original").rename(tmp_path / "moved"), exported(run, tmp_path / "out")


def changed_tensors(original, out):
    """Also checks that nothing else differs."""
    before, after = tensors_of(original), tensors_of(out)
    assert files_of(out) == files_of(original)
    assert {k: (t.shape, t.dtype) for k, t in after.items()} == {
        k: (t.shape, t.dtype) for k, t in before.items()
    }
    return {key for key in before if not torch.equal(before[key], after[key])}


@pytest.fixture(scope="module")
def chat_run(tmp_path_factory):
    """A built-in Llama from a folder as an older transformers wrote it, and a run on token files."""
    folder = tmp_path_factory.mktemp("chat")
    original = folder / "original"
    save_tiny(original, "llama", dtype=torch.bfloat16, tie_word_embeddings=True)
    config = json.loads((original / "config.json").read_text())
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 1e6, "torch_dtype": "bfloat16", "pad_token_id": None, "attention_dropout": 0.1}
    (original / "config.json").write_text(json.dumps(config))
    generation = {"eos_token_id": [255, 3], "pad_token_id": 7, "do_sample": True, "top_p": 0.9}
    (original / "generation_config.json").write_text(json.dumps(generation))
    (original / "LICENSE").write_text("Terms")
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.rand(3), "mtp.count": torch.tensor(5)}
    edit_tensors(original, lambda t: t | extra | {"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    overrides = *fine_tuning(original, write_tokens(folder)), "optimizer.lr=1e-30"
    run = run_in(folder / "run", *overrides)
    return run, original.rename(folder / "moved")


def test_a_rate_of_nearly_0_gives_the_original_back(chat_run, tmp_path):
    run, original = chat_run
    assert changed_tensors(original, exported(run, tmp_path / "out")) == set()


def test_a_run_that_goes_on_in_a_new_folder_takes_the_original_along(chat_run, tmp_path):
    run, original = chat_run
    assert resume.main([str(run), f"hydra.run.dir={tmp_path}/next", "trainer.steps=4"]) == 0
    assert changed_tensors(original, exported(tmp_path / "next", tmp_path / "out")) == set()


def test_an_update_that_the_originals_dtype_would_round_is_kept_in_fp32(chat_run, tmp_path, capsys, caplog):
    run = shutil.copytree(chat_run[0], tmp_path / "run")
    caplog.set_level("INFO")
    exported(run, tmp_path / "unchanged")
    assert resume.main([str(run), "trainer.steps=4", "optimizer.lr=1e-3"]) == 0
    exact = tensors_of(exported(run, tmp_path / "exact", "--dtype=fp32"))
    assert "stored in fp32" not in caplog.text + capsys.readouterr().err
    kept = tensors_of(exported(run, tmp_path / "kept"))
    assert "stored in fp32" in caplog.text + capsys.readouterr().err
    assert all(torch.equal(exact[key], tensor) for key, tensor in kept.items())
    assert kept["model.norm.weight"].dtype == torch.float32
    assert json.loads((tmp_path / "kept/config.json").read_text())["torch_dtype"] == "float32"


def test_only_what_the_user_changes_is_changed(chat_run, tmp_path):
    run, original = chat_run
    other = tmp_path / "other"
    shutil.copytree(original, other, ignore=shutil.ignore_patterns("*.safetensors", "generation*"))
    settings = json.loads((other / "tokenizer_config.json").read_text())
    (other / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "A"}))
    out = exported(run, tmp_path / "out", "--dtype=fp32", f"data.tokenizer={other}")
    assert {tensor.dtype for tensor in tensors_of(out).values()} == {torch.float32, torch.int64}
    before, after = (
        {n: json.loads(c) for n, c in files_of(f).items() if "config" in n} for f in (original, out)
    )
    before["config.json"]["torch_dtype"] = "float32"
    before["generation_config.json"]["eos_token_id"] = [255, 3, ord("A")]
    before["tokenizer_config.json"]["eos_token"] = "A"
    assert after == before


def test_a_run_without_its_copy_says_what_it_reads_instead(chat_run, tmp_path, capsys, caplog):
    run, original = shutil.copytree(chat_run[0], tmp_path / "run"), chat_run[1]
    next((run / "original").glob("*.safetensors")).unlink()
    with pytest.raises(Refusal, match=r"original is damaged \(it lacks model\.layers"):
        exported(run, tmp_path / "out")
    shutil.rmtree(run / "original")
    assert changed_tensors(original, exported(run, tmp_path / "out", f"model.pretrained={original}")) == set()
    assert load(exported(run, tmp_path / "rebuilt")).config.rope_parameters["rope_theta"] == 1e6
    assert "So the export lacks its generation config" in caplog.text + capsys.readouterr().err


def test_what_is_not_trained_is_not_rounded(tmp_path):
    options = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = transformers.AutoConfig.for_model("glm4_moe", **TEXT, **options, first_k_dense_replace=0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    bias = "model.layers.0.mlp.gate.e_score_correction_bias"
    model.get_buffer(bias).uniform_(6, 7)
    model.save_pretrained(tmp_path / "original")
    bytes_tokenizer().save(tmp_path / "original")
    overrides = "trainer.precision=bf16", "param_groups=[{match:'*embed*',frozen:true}]"
    request = request_for([*fine_tuning(tmp_path / "original", write_text(tmp_path)), *overrides])
    with build_trainer(request, torch.device("cpu")) as trainer:
        assert torch.equal(trainer.model.buffer_values()[bias], model.get_buffer(bias))
        ours = {name: tensor.dtype for name, tensor in trainer.model.roots[0].state_dict().items()}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "original", dtype=torch.bfloat16)
    assert ours == {name: tensor.dtype for name, tensor in theirs.state_dict().items()}

    original, out = round_trip(tmp_path, *overrides)
    assert tensors_of(out).keys() - changed_tensors(original, out) == {bias, "model.embed_tokens.weight"}
    narrow = tensors_of(exported(tmp_path / "run", tmp_path / "narrow", "--dtype=bf16"))
    wide = {name for name, dtype in ours.items() if dtype == torch.float32}
    assert bias in wide and {key for key, tensor in narrow.items() if tensor.dtype != torch.bfloat16} == wide


@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        ("llava", {"model_type": "llama"}, SMALL_VIT),
        (
            "qwen3_5",
            {"layer_types": ["full_attention"]},
            {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
        ),
    ],
)
def test_the_text_model_of_a_vision_checkpoint_trains(tmp_path, kind, text, vision):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, text_config=TEXT | text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(tmp_path / "original")
    bytes_tokenizer().save(tmp_path / "original")
    (tmp_path / "original/preprocessor_config.json").write_text('{"do_resize": true}')
    original, out = round_trip(tmp_path)
    assert changed_tensors(original, out) == {k for k in tensors_of(out) if "language" in k or "lm_head" in k}
    plain_sgd(model, write_text(tmp_path), 3)
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(out)
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


def test_the_users_own_transformers_encoder_exports(tmp_path):
    targets = [
        "model._target_=models.hf.own_encoder.encoder",
        "data._target_=models.hf.own_encoder.Labelled",
    ]
    run = run_in(tmp_path / "run", "model=custom", "data=custom", *targets, "trainer.steps=1")
    _, found = transformers.AutoModelForSequenceClassification.from_pretrained(
        exported(run, tmp_path / "out", *targets), output_loading_info=True
    )
    assert not any(found.values())


@pytest.mark.parametrize("kind", ["bert", "mpnet"])
def test_a_headless_encoder_is_called_one(tmp_path, kind):
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **TEXT)).save_pretrained(
        tmp_path
    )
    bytes_tokenizer().save(tmp_path)
    with pytest.raises(Refusal, match="not a causal language model"):
        request_for(fine_tuning(tmp_path, write_text(tmp_path))).model.build()
