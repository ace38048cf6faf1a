"""`checkpoint.init_from` starts from an earlier run's weights, with other data and other positions."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from models.hf.tiny import load, save_tiny
from shardtrain.cli import export
from shardtrain.core.errors import Refusal
from shardtrain.run.folder import open_checkpoint, record_request
from shardtrain.run.original import keep_original
from shardtrain.training.checkpointing import begin
from shardtrain.training.loop import Loop
from shardtrain.training.main import build_trainer
from support.ranks import on_ranks
from support.runs import request_for

CPU, RANK = torch.device("cpu"), SimpleNamespace(heartbeat=lambda: None, stop_signal=0)
SIZES = "model.num_layers=2 model.num_heads=2 model.width=16 model.context_length=8"
COMMON = "trainer.device=cpu trainer.batch_size=4 data.shuffle=false data.val_fraction=0 lr_schedule=constant"
FIRST = "data.path=first.txt data.seq_len=8"
SECOND_TEXT = "now is the winter of our discontent " * 4


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("first.txt").write_text("to be or not to be, that is what was said of a cut " * 4)
    Path("second.txt").write_text(SECOND_TEXT)


def ask(overrides, name="new"):
    return request_for(f"{COMMON} lr_schedule.warmup_steps=0 {overrides}".split(), Path(name).absolute())


def train(name, overrides):
    """Two steps, saved as a run. Returns the last weights."""
    request = ask(f"trainer.steps=2 {overrides}", name)
    request.run_dir.mkdir()
    with build_trainer(request, CPU) as trainer:
        begin(trainer, None)
        record_request(request)
        keep_original(request)
        Loop(trainer, RANK).run(None)
        return trainer.optimizer.whole_weights()


def first_step(request):
    with build_trainer(request, CPU) as trainer:
        return trainer.attempt()[0].loss


def test_with_the_optimizers_state_it_goes_on_as_the_run_would():
    # One batch is the whole of the data, so the second stage sees what a longer run sees.
    Path("first.txt").write_text("abcdefghij" * 3 + "klm")
    model = f"{FIRST} {SIZES} data.tokenizer=chars"
    train("one", model)
    longer = train("long", f"{model} trainer.steps=4")
    second = "checkpoint.init_from=one data.path=first.txt"
    kept, fresh = train("two", f"{second} checkpoint.init_optimizer=true"), train("three", second)
    assert all(torch.equal(kept[name], weight) for name, weight in longer.items())
    assert not all(torch.equal(fresh[name], weight) for name, weight in longer.items())


def test_a_longer_table_of_positions_on_another_layout():
    weights = train("one", f"{FIRST} {SIZES} data.tokenizer=bytes")
    second = "checkpoint.init_from=one data.path=second.txt data.seq_len=12"
    with build_trainer(ask(second), CPU) as trainer:
        table = weights["embed.positions.weight"]
        weights["embed.positions.weight"] = torch.cat([table, table[:4]])
        assert all(torch.equal(weights[name], w) for name, w in trainer.optimizer.whole_weights().items())
        loss = trainer.attempt()[0].loss
    split = ask(f"{second} parallel.tp=2 parallel.dp=2 parallel.zero=3")
    assert on_ranks(4, first_step, split) == pytest.approx([loss] * 4, rel=1e-5)
    with pytest.raises(Refusal, match="changed its size"):
        train("two", f"{second} checkpoint.init_optimizer=true")


@pytest.mark.parametrize(
    ("kind", "scaling"), [("llama", ""), ("qwen2", "+model.rope_scaling={rope_type:linear,factor:2.0}")]
)
def test_other_rotary_settings_are_trained_and_exported(kind, scaling):
    save_tiny("base", kind, max_position_embeddings=8, initializer_range=0.5)
    train("one", f"{FIRST} model.pretrained=base")
    second = f"checkpoint.init_from=one data.path=second.txt data.seq_len=16 +model.rope_theta=3 {scaling}"
    train("two", f"{second} optimizer.lr=1e-12")
    export.main(["two", "out"])
    config = json.loads(Path("out/config.json").read_text())
    assert (config["max_position_embeddings"], config["rope_parameters"]["rope_theta"]) == (16, 3)
    assert config["rope_parameters"].get("factor") == (2 if scaling else None)
    with build_trainer(ask(second), CPU) as trainer, torch.no_grad():
        (batch,) = (micro.entries for micro in trainer.batches.loader.batch(0))
        logits = load("out")(batch["input_ids"]).logits
        expected = F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten()).item()
    assert first_step(ask(second)) == pytest.approx(expected, rel=1e-5)


def test_short_records_do_not_shorten_the_next_stages_windows():
    save_tiny(Path("base"), "gpt2")
    Path("pairs.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 4)
    train("one", "data.path=pairs.jsonl model.pretrained=base")
    config = ask("checkpoint.init_from=one data.path=second.txt").config
    assert config.data.sample_length == config.model.context_length > 4


def test_refusals():
    train("one", f"{FIRST} {SIZES} data.tokenizer=bytes")
    for overrides, message in (
        ("checkpoint.init_from=none", "does not exist"),
        ("model.width=32", "contradicts checkpoint.init_from"),
        ("+model.rope_theta=5", "no rotary settings"),
        ("data.tokenizer=bpe", "would not fit the weights"),
        ("lora.rank=2 checkpoint.init_optimizer=true", "Only one of"),
        ("optimizer=sgd checkpoint.init_optimizer=true", "choose that optimizer"),
    ):
        with pytest.raises(Refusal, match=message):
            train("two", f"checkpoint.init_from=one data.path=second.txt {overrides}")
    request = ask(f"{SIZES} data.seq_len=8 data.tokenizer=bytes data.path=second.txt")
    with build_trainer(request, CPU) as trainer, pytest.raises(Refusal, match=r"checkpoint\.init_from=.*one"):
        begin(trainer, open_checkpoint(Path("one")))
