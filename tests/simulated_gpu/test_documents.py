"""Attention on a GPU: one kernel a layer, no mask over a row, and one wait a step."""

import json
import random

import pytest

from models.hf.tiny import fine_tuning, save_tiny, write_text
from simulated_gpu.jobs import STEPS
from simulated_gpu.timeline import Timeline, of_kind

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
