"""From a Hugging Face folder, through a layout, to a folder that transformers loads."""

import shutil
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from models.hf.tiny import fine_tuning, load, plain_sgd, run_in, save_tiny, write_text
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.cli import export, resume
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.inference import exporting
from shardtrain.run.builders import build_model
from shardtrain.run.earlier_weights import saved_adapter
from support.runs import request_for, write_tokens

IDS = torch.arange(40, 80)[None]


def exported(run, out, *arguments):
    assert export.main([str(run), str(out), *arguments]) == 0
    return load(out)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("gpt2", "parallel.tp=2"), ("llama", "parallel.pp=2"), ("mixtral", "parallel.zero=3")],
)
def test_resume_and_export_do_without_the_original(tmp_path, monkeypatch, kind, layout):
    original, text = tmp_path / "original", write_text(tmp_path)
    expected = save_tiny(original, kind)
    plain_sgd(expected, text, 3)
    run = run_in(tmp_path / "run", *fine_tuning(original, text), layout, "trainer.steps=2")
    shutil.rmtree(original)
    assert resume.main([str(run), "trainer.steps=3"]) == 0
    text.unlink()
    monkeypatch.setattr("shardtrain.models.hf.files.original.SHARD_BYTES", 30_000)
    model = exported(run, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, atol=1e-4, rtol=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer("né two").input_ids == list("né two".encode())
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id == 255
    assert model.generation_config.use_cache is not False


@pytest.fixture(scope="module")
def scratch_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scratch")
    sizes = "model=llama", "model.width=16", "model.num_layers=1", "data.seq_len=8", "trainer.steps=1"
    return run_in(folder / "run", *sizes, f"data.path={write_tokens(folder)}")


def test_a_step_folder_alone_exports_in_16_bits(scratch_run, tmp_path):
    step = shutil.copytree(scratch_run / "checkpoints/step_00000001", tmp_path / "step_00000001")
    exact = exported(scratch_run, tmp_path / "fp32")
    exported(step, tmp_path / "deep/bf16", "--dtype", "bf16", "data.tokenizer=bytes")
    assert (exact.config.vocab_size, exact.config.intermediate_size) == (53, 64)
    rounded = load_file(tmp_path / "deep/bf16/model.safetensors")
    torch.testing.assert_close(rounded, exact.bfloat16().state_dict(), atol=0, rtol=0)
    assert [(tmp_path / out / "tokenizer.json").exists() for out in ("fp32", "deep/bf16")] == [False, True]


def test_an_export_takes_the_values_that_its_step_did_not_save(scratch_run, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FIRST", str(scratch_run))
    monkeypatch.setenv("ALPHA", "8")
    hidden = "checkpoint.init_from=${oc.env:FIRST}", "lora.alpha='${oc.decode:${oc.env:ALPHA}}'"
    plain = f"data.path={write_tokens(tmp_path)}", "data.seq_len=8", "trainer.steps=1", "lora.rank=2"
    run = run_in(tmp_path / "run", *plain, *hidden, "optimizer.lr=0.1")
    # By itself, the step has no copy of its base.
    step = shutil.copytree(run / "checkpoints/step_00000001", tmp_path / "step_00000001")
    given = f"checkpoint.init_from={scratch_run}/checkpoints/step_00000001", "lora.alpha=8"
    merged, base = exported(step, tmp_path / "out", *given), exported(scratch_run, tmp_path / "base")
    adapter = saved_adapter(Checkpoint.open(step))
    update = adapter["blocks.0.mlp.up.lora_B"] @ adapter["blocks.0.mlp.up.lora_A"]
    after, before = (model.model.layers[0].mlp.up_proj.weight for model in (merged, base))
    assert update.any() and "has no effect" not in caplog.text
    torch.testing.assert_close(after - before, 4 * update, atol=1e-7, rtol=1e-4)


def test_nothing_is_overwritten_or_left_half_written(scratch_run, tmp_path, monkeypatch):
    (tmp_path / "mine").write_text("kept")
    for out, arguments, message in [
        (tmp_path, [], "is there already"),
        (tmp_path / "mine", [], "is there already"),
        (tmp_path / "mine/out", [], "Cannot write"),
        (tmp_path / "out", ["--dtype=int8"], "--dtype cannot be int8"),
        (tmp_path / "out", ["model.num_heads=2"], "model.num_heads is 2"),
    ]:
        with pytest.raises(Refusal, match=message):
            exported(scratch_run, out, *arguments)

    def full_disk(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(exporting, "write_config", full_disk)
    with pytest.raises(ShardtrainError, match="No space left"):
        exported(scratch_run, tmp_path / "out")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine", "kept")]


def test_a_stopped_export_leaves_nothing(scratch_run, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "export", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(ShardtrainError, match="Stopped by SIGTERM") as stopped:
        export.main([str(scratch_run), str(tmp_path / "out")])
    assert stopped.value.exit_status == 143
    assert not list(tmp_path.iterdir())


def test_the_next_export_clears_up_after_a_killed_one_but_not_a_live_one(scratch_run, tmp_path):
    script = (
        "import os, sys, pathlib; from shardtrain.cli.export import _all_or_nothing\n"
        "with _all_or_nothing(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    )
    with export._all_or_nothing(tmp_path / "live") as folder:
        (folder / "weights").touch()
        subprocess.run([sys.executable, "-c", script, tmp_path / "killed"], check=False)
        assert list(tmp_path.glob(".killed.partial-*"))
        assert export.main([str(scratch_run), str(tmp_path / "out")]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["live", "out"]
    assert (tmp_path / "live/weights").exists()


def test_a_model_that_builds_itself_in_16_bits_keeps_its_masters(tmp_path):
    targets = [
        f"{k}._target_=models.hf.own_encoder.{v}" for k, v in (("model", "in_bf16"), ("data", "Labelled"))
    ]
    run = run_in(tmp_path / "run", *(own := ["model=custom", "data=custom", *targets]), "trainer.steps=1")
    assert export.main([str(run), str(tmp_path / "out"), *targets]) == 0
    masters = load_file(tmp_path / "out/model.safetensors")["classifier.weight"]
    assert not masters.equal(masters.bfloat16().float())
    model, _ = build_model(request_for([*own, f"checkpoint.init_from={run}"]))
    assert model.classifier.weight.float().equal(masters)
