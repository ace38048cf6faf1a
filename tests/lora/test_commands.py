"""A run with LoRA, through checkpoints, resuming, eval, sample, export and verify."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from examples.own_models import Classifier
from lora.adapters import IDS, STEPS
from models.hf.tiny import fine_tuning, load, loss_of, run_in, samples_of
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.cli import eval as evaluate
from shardtrain.cli import export, resume, sample
from shardtrain.core.errors import Refusal
from shardtrain.core.rank import Rank
from shardtrain.verify.compare import verify_rank
from shardtrain.verify.findings import TOLERANCES
from shardtrain.verify.shrink import rehearsal
from support.ranks import on_ranks
from support.runs import request_for


@pytest.fixture(scope="module")
def run(case, tmp_path_factory):
    """It began under tp=2, and went on in one process without the adapter that it began from."""
    folder, gpt2 = tmp_path_factory.mktemp("run"), case("gpt2")
    adapter = shutil.copytree(gpt2.adapter, folder / "adapter")
    first = f"lora.init_from={adapter}", "parallel.tp=2", "trainer.steps=2"
    run = run_in(folder / "run", *fine_tuning(gpt2.base, gpt2.text), *first)
    shutil.rmtree(adapter)
    assert resume.main([str(run), f"trainer.steps={STEPS}", "parallel.tp=1", "parallel.zero=3"]) == 0
    return run


def test_a_checkpoint_holds_only_the_adapter(run, case):
    entries = Checkpoint.open(run / "checkpoints/step_00000003").entries
    saved = sum(torch.Size(entry.shape).numel() for key, entry in entries.items() if "optimizer" not in key)
    assert saved == case("gpt2").trained.get_nb_trainable_parameters()[0]
    assert not list(run.rglob("*.safetensors"))


def test_the_exports_are_what_peft_trains(run, case, tmp_path):
    assert export.main([str(run), str(tmp_path / "merged")]) == 0
    assert export.main([str(run), str(tmp_path / "adapter"), "--adapter"]) == 0
    for model in (
        load(tmp_path / "merged"),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
    ):
        torch.testing.assert_close(model(IDS).logits, case("gpt2").trained(IDS).logits, atol=1e-4, rtol=0)
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert config["target_modules"] == ["c_attn", "c_fc", "c_proj"]


def test_a_16_bit_run_merges_into_the_exact_weights(case, tmp_path):
    conv1d = case("conv1d")
    options = "lora.rank=2", "lora.targets=h.1.mlp.c_fc", "trainer.precision=bf16", "lora.dropout=0.1"
    run = run_in(tmp_path / "run", *fine_tuning(conv1d.base, conv1d.text), *options)
    assert export.main([str(run), str(tmp_path / "merged")]) == 0
    assert export.main([str(run), str(tmp_path / "adapter"), "--adapter"]) == 0
    before, after = (load_file(folder / "model.safetensors") for folder in (conv1d.base, tmp_path / "merged"))
    assert [k for k in before if not torch.equal(before[k], after[k])] == ["transformer.h.1.mlp.c_fc.weight"]
    theirs = peft.PeftModel.from_pretrained(load(conv1d.base), tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(load(tmp_path / "merged").state_dict(), theirs.state_dict(), atol=1e-7, rtol=0)


def test_eval_and_sample_use_the_adapter(run, case, capsys):
    gpt2 = case("gpt2")
    assert evaluate.main([str(run), "--data", str(gpt2.text), "--json"]) == 0
    expected = loss_of(gpt2.trained, samples_of(gpt2.text)).item()
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected, rel=1e-5)
    assert sample.main([str(run), "--prompt", "one ", "--temperature", "0", "--max-tokens", "6"]) == 0
    drawn = gpt2.trained.generate(torch.tensor([list(b"one ")]), max_new_tokens=6, do_sample=False)
    printable = [chr(token) for token in drawn[0] if 32 <= token < 127]
    assert [c for c in capsys.readouterr().out if c in printable] == printable


def test_a_changed_base_is_refused_and_a_moved_one_is_not(run, case, tmp_path):
    run, base = shutil.copytree(run, tmp_path / "run"), shutil.copytree(case("gpt2").base, tmp_path / "base")
    moved = f"model.pretrained={base}"
    assert export.main([str(run), str(tmp_path / "out"), moved]) == 0
    tensors = load_file(base / "model.safetensors")
    tensors["transformer.ln_f.bias"][3] += 1e-6
    save_file(tensors, base / "model.safetensors")
    for command, *words, message in [
        (export, str(tmp_path / "other"), moved, "base model has changed"),
        (resume, "trainer.steps=4", moved, "base model has changed"),
        (evaluate, "lora.alpha=9", "lora.alpha is 9.0, but"),
    ]:
        with pytest.raises(Refusal, match=message):
            command.main([str(run), *words])


def test_the_users_own_model_with_a_head_that_is_trained_whole(tmp_path, capsys):
    own = "model=custom model._target_=examples.own_models.Classifier +model.width=8 lora.rank=2"
    data = "data=custom data._target_=examples.own_models.Readings trainer.batch_size=8 trainer.steps=4"
    head = "param_groups=[{match:layers.2.*,frozen:false}]"
    run = run_in(tmp_path / "run", *own.split(), *data.split(), head, "optimizer.lr=0.1")
    named = [str(run), *(word for word in f"{own} {data}".split() if "_target_" in word)]
    capsys.readouterr()
    assert evaluate.main([*named, "--json"]) == 0
    val_loss = json.loads((run / "summary.json").read_text())["val_loss"]
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(val_loss, rel=1e-5)

    assert export.main([named[0], str(tmp_path / "out"), *named[1:]]) == 0
    torch.manual_seed(0)
    before, after = Classifier(8).state_dict(), load_file(tmp_path / "out/model.safetensors")
    changed = {name for name in after if not torch.equal(before[name], after[name])}
    assert changed == {"layers.0.weight", "layers.2.weight", "layers.2.bias", "num_passes"}
    assert torch.linalg.matrix_rank(after["layers.0.weight"] - before["layers.0.weight"], atol=1e-5) == 2
    with pytest.raises(Refusal, match=r"also trained layers\.2"):
        export.main([named[0], str(tmp_path / "adapter"), "--adapter", *named[1:]])


def verify_each(requests):
    return [verify_rank((request, 2), Rank(torch.device("cpu"))) for request in requests]


def test_verify_passes_with_other_optimizers(case):
    requests = []
    for optimizer in "muon", "adafactor", "lamb":
        kept = [word for word in case("llama").overrides if not word.startswith("optimizer")]
        request = request_for([*kept, f"optimizer={optimizer}", "parallel.tp=2", "lora.dropout=0.2"])
        config, sizes = rehearsal(request.config, 0)
        requests.append(replace(request, config=config, dims=sizes))
    for steps in on_ranks(2, verify_each, requests)[0]:
        assert len(steps[-1].gradients) == 4 * 7 * 2
        assert [findings.mismatches(TOLERANCES["fp32"]) for findings in steps] == [[], []]
