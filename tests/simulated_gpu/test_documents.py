"""Attention on a GPU: one kernel a layer, no mask over a row, and one wait a step."""

import json
import os
import random

import pytest

from models.hf.tiny import fine_tuning, save_tiny, write_text
from simulated_gpu.jobs import STEPS, Jobs
from simulated_gpu.machine import Machine
from simulated_gpu.timeline import Timeline, of_kind
from tasks import tiny

pytestmark = pytest.mark.simulated_gpu
LLAMA = "model=llama model.num_kv_heads=1 model.num_layers=2 model.num_heads=2 model.width=16"
SLIDING = {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 1, "attention_dropout": 0}


@pytest.mark.parametrize(
    ("model", "precision", "kernel"),
    [("llama", "fp32", "efficient"), ("llama", "fp16", "flash"), ("sliding", "fp16", "flash")],
)
def test_packed_records(gpu, cpu, tmp_path, model, precision, kernel):
    rng, path = random.Random(0), tmp_path / "records.jsonl"
    lines = (
        json.dumps({"q": "same", "a": "".join(rng.choices("bcd", k=rng.randint(1, 9)))}) for _ in range(200)
    )
    path.write_text("\n".join(lines))
    if model == "sliding":
        save_tiny(tmp_path / "model", "qwen2", hidden_size=32, **SLIDING)
    overrides = (
        f"{LLAMA if model == 'llama' else f'model.pretrained={tmp_path}/model'} data.path={path} "
        "data.prompt_field=q data.completion_field=a data.tokenizer=bytes data.pack=true data.seq_len=24 "
        f"trainer.batch_size=4 trainer.steps={STEPS} trainer.precision={precision} scaler.init_scale=64 "
        "optimizer=sgd optimizer.lr=0.1 lr_schedule=constant parallel.dp=1"
    ).split()
    run, plain = (jobs.train_exactly(overrides) for jobs in (gpu, cpu))
    for key in "loss", "grad_norm":
        assert run.curve(key) == pytest.approx(plain.curve(key), rel=1e-4 if precision == "fp32" else 5e-3)
    for events in Timeline(run).steps(1):
        assert [event.name for event in of_kind("variable_length_attention", events)] == [kernel] * 2
        assert len([event for event in of_kind("sync", events) if event.main_thread]) == 1


def test_a_stream_of_text_in_a_model_of_transformers(gpu, cpu, tmp_path):
    """On the CPU, transformers builds its own masks."""
    save_tiny(tmp_path, "qwen2", hidden_size=32, **SLIDING)
    job = *fine_tuning(tmp_path, write_text(tmp_path)), f"trainer.steps={STEPS}", "parallel.dp=1"
    run, plain = (
        jobs.train_exactly([*job, "trainer.precision=fp16", "scaler.init_scale=64"]) for jobs in (gpu, cpu)
    )
    for key in "loss", "grad_norm":
        assert run.curve(key) == pytest.approx(plain.curve(key), rel=5e-3)
    for events in Timeline(run).steps(1):
        # The first layer sees whole rows, of one length, and the second has the window.
        assert [(call.masked, call.may_be_cudnn) for call in of_kind("attention", events)] == [(False, True)]
        assert [call.name for call in of_kind("variable_length_attention", events)] == ["flash"]
        assert len([event for event in of_kind("sync", events) if event.main_thread]) == 1


@pytest.mark.parametrize(("more", "is_fused"), [("", True), ("trainer.precision=fp32", False)])
def test_a_classifier_drops_in_a_fused_kernel_that_needs_no_plan(gpu, tmp_path, more, is_fused):
    model = tiny.save_tiny(tmp_path / "model", "bert")
    data = tiny.write_csv(tmp_path / "data.csv", tiny.records(80))
    job = f"+recipe=classify model.pretrained={model} data.path={data} parallel.dp=1 {more}"
    run = gpu.train_exactly([*job.split(), f"trainer.steps={STEPS}"])
    assert ("change with the layout" in run.output) == is_fused
    for events in Timeline(run).steps(1):
        calls = [(call.dropout, call.may_be_cudnn) for call in of_kind("attention", events)]
        assert calls == [(0.1, False)] * 2 * is_fused


FLASH_ATTENTION_3 = """
import os
import torch

# torch looks for these two. It registers its callers of them for CUDA, where no simulated tensor goes.
library = torch.library.Library("flash_attn_3", "DEF")
for name in "fwd", "bwd":
    library.define(f"{name}() -> ()")
if os.path.exists("broken"):
    raise ImportError("undefined symbol")
"""


def test_flash_attention_3_is_taken_where_it_is_installed_and_can_serve(environment, tmp_path):
    (tmp_path / "flash_attn_interface.py").write_text(FLASH_ATTENTION_3)
    path = f"{environment['PYTHONPATH']}{os.pathsep}{tmp_path}"
    with Machine(tmp_path, environment | {"PYTHONPATH": path}) as machine:
        jobs, job = Jobs(machine, tmp_path, "cuda"), "trainer.precision=bf16 trainer.steps=1"
        assert "uses FlashAttention-3" in jobs.train(job).output
        for more in "trainer.deterministic=true", "model.dropout=0.1 trainer.attention_dropout=fused":
            assert "FlashAttention-3" not in jobs.train(f"{job} {more}").output
        (tmp_path / "broken").touch()
        assert "FlashAttention-3 failed its self-check (undefined symbol)" in jobs.train(job).output
