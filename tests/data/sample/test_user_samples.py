"""The user's own dataset: its collate_fn, its workers, its validation data, and iterable ones."""

import json
import os
import random
import signal
import time
from multiprocessing import Pipe
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset

from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.data.sample.loader import Loader
from shardtrain.data.sample.user_samples import UserSamples, UserStream, loading_ahead
from shardtrain.data.workers import Workers
from shardtrain.report.reporter import Reporter
from shardtrain.tasks.model_loss import ModelLoss
from shardtrain.training.main import build_trainer
from shardtrain.training.summary import run_header
from support.runs import request_for


class Ragged:
    def __init__(self, size=20, value=1.0):
        self.size, self.value = size, value

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        length = 1 + index % 4
        return {"x": torch.full((length,), self.value), "num_targets": length, "noise": random.random()}

    def collate_fn(self, samples):
        x = pad_sequence([sample["x"] for sample in samples], batch_first=True)
        return {"x": x, "noise": [sample["noise"] for sample in samples], "pid": os.getpid()}


class Stream(IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for n in range(7):
            yield {
                "x": torch.tensor([n + 1.0]),
                "noise": 10 * getattr(self, "epoch", 0) + n + random.random(),
            }


class OwnWorkers(Ragged):
    def __init__(self, workers):
        super().__init__(size=10 * workers)


class Mean(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))

    def forward(self, x, **_):
        return self.scale.mean() * x.sum() / x.count_nonzero()


def loader(dataset, ranks=1, rank=0, size=2):
    options = {"seed": 1, "shuffle": True, "batch_size": 12, "micro_batch_size": size}
    return Loader(dataset, ModelLoss(), data=Axis(ranks, rank), **options)


def noise(micros):
    return [
        float(n) for micro in sorted(micros, key=lambda m: m.first_sample) for n in micro.entries["noise"]
    ]


def trainer_on(name, *overrides):
    own = f"model=custom model._target_={__name__}.Mean data=custom data._target_={__name__}.{name}"
    request = request_for([*own.split(), "trainer.device=cpu", *overrides])
    return build_trainer(request, torch.device("cpu"))


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    try:
        return stat.read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_workers_give_what_the_rank_would_and_end_with_it():
    training, validation = UserSamples(Ragged()), UserSamples(Ragged(5, 2.0))

    def everything():
        batches = [loader(training).batch(position) for position in (0, 12, 24, 5)]
        return [*batches, *loader(validation).evaluation()]

    alone = everything()
    assert all(micro.num_targets == micro.entries["x"].count_nonzero() for micro in alone[0])
    with loading_ahead(training, validation, 2):
        ahead = everything()
    assert list(map(noise, ahead)) == list(map(noise, alone))
    assert ahead[-1][0].entries["x"].max() == 2
    pids = {micro.entries["pid"] for batch in ahead for micro in batch}
    assert len(pids) == 2
    assert not any(map(is_running, pids))


def test_workers_load_the_next_step_unasked():
    class Marking(Ragged):
        def __getitem__(self, index):
            Path(f"loaded-{index}").touch()
            return super().__getitem__(index)

    samples, deadline = UserSamples(Marking(100)), time.monotonic() + 30
    with loading_ahead(samples, None, 1):
        loader(samples).batch(0)
        while len(list(Path().glob("loaded-*"))) < 24:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(3), "worker died")]
)
def test_a_workers_fault_reaches_the_rank(fault, message):
    class Faulty(Ragged):
        def __getitem__(self, index):
            fault()

    samples = UserSamples(Faulty())
    with loading_ahead(samples, None, 2), pytest.raises(ShardtrainError, match=message):
        loader(samples).batch(0)


def test_a_worker_outlasts_a_stop_signal_but_not_a_killed_rank():
    ours, theirs = Pipe()
    if (rank := os.fork()) == 0:
        try:
            workers = Workers(1, os.getpid)
            os.kill(workers.submit().result(), signal.SIGTERM)
            theirs.send(workers.submit().result())
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(rank, 0)
    assert ours.poll()
    worker, deadline = ours.recv(), time.monotonic() + 30
    while is_running(worker):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_stream_is_the_same_on_any_layout_and_after_a_resume():
    whole = loader(UserStream(Stream()))
    unbroken = [n for position in (0, 12, 24) for n in noise(whole.batch(position))]
    assert list(map(int, unbroken)) == [10 * (n // 7) + n % 7 for n in range(36)]
    assert noise(whole.batch(12)) == unbroken[12:24]
    resumed = [micro for rank in range(3) for micro in loader(UserStream(Stream()), 3, rank, 4).batch(24)]
    assert noise(resumed) == unbroken[24:]
    with loading_ahead(stream := UserStream(Stream()), None, 1):
        assert noise(loader(stream).batch(12)) + noise(loader(stream).batch(24)) == unbroken[12:]


def test_a_validation_dataset_of_its_own_and_speed_in_samples(capsys):
    built = trainer_on("Ragged", "+data.val_dataset.value=3.0", "data.workers=1")
    with built as trainer, Reporter(run_header(trainer), [], {}) as reporter:
        assert (trainer.batches.loader.num_samples, trainer.validate(None)["val_loss"]) == (20, 3.0)
        reporter.step(trainer.attempt()[0])
    line, shown = json.loads(Path("metrics.jsonl").read_text()), capsys.readouterr().out
    assert line["samples_per_second"] == pytest.approx(12 / line["step_seconds"])
    assert "samples/s" in shown
    assert "tokens/s" not in shown


def test_training_on_a_stream():
    built = trainer_on("Stream", f"+data.val_dataset._target_={__name__}.Stream")
    with built as trainer:
        assert trainer.validate(None)["val_loss"] == pytest.approx(4)
        assert trainer.attempt()[0].loss == pytest.approx((28 + 15) / 12)
        assert run_header(trainer).epochs == 0
    for override, message in ("trainer.epochs=1", "no __len__"), ("data.workers=2", "only one process"):
        with pytest.raises(Refusal, match=message), trainer_on("Stream", override):
            pass


def test_a_dataset_with_an_argument_named_as_a_key_of_ours_can_be_given_it():
    with trainer_on("OwnWorkers", "+data.arguments.workers=3") as trainer:
        assert trainer.batches.loader.num_samples == 27
        assert trainer.batches.loader.batch(0)[0].entries["pid"] == os.getpid()
