"""Saving in the background: what training waits for, and what failures and kills leave."""

import errno
import os
import resource
import shutil
import threading
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from shardtrain.checkpoint import snapshot, writer
from shardtrain.checkpoint.loading import load
from shardtrain.checkpoint.saver import Saver
from shardtrain.checkpoint.stored import newest_sound
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.layout import Layout
from shardtrain.report.records import RunHeader
from shardtrain.report.reporter import Reporter
from shardtrain.report.run_files import iterate_metrics, read_summary, write_summary
from support.ranks import on_ranks


def save_steps(folder, steps, keep, value=0.0):
    saver = Saver(folder, Axis(), keep)
    for step in steps:
        saver.save(step, {"x": torch.full((4,), step + value)}, {})
    saver.close()


def newest_x(folder, size=4):
    x = torch.zeros(size)
    load(newest_sound(folder), {"x": x})
    return x.unique().item()


def names(folder):
    return [name.removeprefix("step_0000000") for name in sorted(os.listdir(folder))]


@pytest.mark.parametrize("num_copied", [0, 6, 9])
def test_release_copies_its_budget_and_waits_for_the_rest(tmp_path, monkeypatch, num_copied):
    monkeypatch.setattr(snapshot, "CHUNK_BYTES", 40)
    monkeypatch.setattr(snapshot, "COPY_BYTES", 40 * num_copied)
    permits, bytes_of = threading.Semaphore(0), writer._bytes_of
    monkeypatch.setattr(writer, "_bytes_of", lambda piece: permits.acquire(timeout=60) and bytes_of(piece))
    x, values, saver = torch.ones(100), {"seen": [1]}, Saver(tmp_path, Axis(), None)
    saver.save(1, {"x": x}, values)
    values["seen"].append(2)
    releasing = threading.Thread(target=saver.release, daemon=True)
    releasing.start()
    for _ in range(10 - num_copied):
        releasing.join(0.02)
        assert releasing.is_alive()
        permits.release()
    releasing.join(30)
    assert not releasing.is_alive()
    x.fill_(2)
    permits.release(10)
    saver.close()
    assert newest_x(tmp_path, 100) == 1 and newest_sound(tmp_path).values == {"seen": [1]}


def test_keep_counts_only_whole_checkpoints_up_to_the_new_one(tmp_path):
    save_steps(tmp_path, [1, 2, 3, 8, 9], keep=None)
    (tmp_path / "step_00000003" / "rank_00000.bin").unlink()
    (tmp_path / "notes").touch()
    save_steps(tmp_path, [4], keep=2)
    assert names(tmp_path) == ["notes", "2", "3", "4", "8", "9"]
    save_steps(tmp_path, [5], keep=2)
    assert names(tmp_path) == ["notes", "4", "5", "8", "9"]
    with pytest.raises(Refusal, match=r"checkpoint\.keep"):
        Saver(tmp_path, Axis(), 0)


def test_pruning_a_link_spares_what_it_points_to(tmp_path):
    save_steps(tmp_path / "other", [1], keep=1)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "step_00000001").symlink_to(tmp_path / "other" / "step_00000001")
    save_steps(tmp_path / "run", [2], keep=1)
    assert names(tmp_path / "run") == ["2"] and newest_x(tmp_path / "other") == 1


@pytest.mark.parametrize("step", [1, 2], ids=["replacing", "pruning"])
def test_a_kill_between_any_two_file_operations_loses_nothing(tmp_path, monkeypatch, caplog, step):
    folder, moments = tmp_path / "live", []
    save_steps(folder, [1], keep=1)

    def photographed(operation):
        def wrapper(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return operation(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("rename", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, photographed(getattr(os, name)))
        save_steps(folder, [step], keep=1, value=0.5)
    found = [newest_x(moment) for moment in moments]
    assert found == sorted(found) and set(found) == {1, step + 0.5} and "Falling back" not in caplog.text
    for moment in moments:
        save_steps(moment, [3], keep=None)
        assert names(moment) in (["1", "3"], ["2", "3"], ["1", "2", "3"])


def test_everything_is_synced_before_the_commit(tmp_path, monkeypatch):
    events, rename = [], os.rename
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "rename", lambda *paths: events.append("commit") or rename(*paths))
    save_steps(tmp_path, [1], keep=None)
    step, commit = tmp_path / "step_00000001", events.index("commit")
    assert {path.stat().st_ino for path in [step, *step.iterdir()]} <= set(events[:commit])
    assert events[commit + 1] == tmp_path.stat().st_ino


@pytest.mark.parametrize(
    ("tensor", "values", "cause"),
    [
        (torch.ones(4), {"loss": float("nan")}, "JSON"),
        (Layout.whole("x", (4,)).rows(0, 3).attach(torch.ones(3)), {}, "'x' do not hold each"),
        (replace(Layout.whole("x", (4,)), counts=False).attach(torch.ones(4)), {}, "'x' do not hold each"),
    ],
)
def test_state_that_would_not_load_is_never_committed(tmp_path, tensor, values, cause):
    save_steps(tmp_path, [1], keep=1)
    saver = Saver(tmp_path, Axis(), 1)
    saver.save(2, {"x": tensor}, values)
    with pytest.raises(ShardtrainError, match=cause):
        saver.close()
    assert names(tmp_path) == ["1"]


def test_a_failure_on_one_rank_reaches_all_in_the_same_call(tmp_path, capfd):
    def disk_is_full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def train():
        world = Axis.of(dist.group.WORLD)
        layout = Layout.whole("x", (4,)).rows(2 * world.rank, 2 * world.rank + 2)
        x, saver, outcomes = layout.attach(torch.ones(2)), Saver(tmp_path, world, 1), []
        saver.save(1, {"x": x}, {})
        saver.close()
        faults = [(1, writer, "_bytes_of"), (1, os, "fsync"), (0, os, "mkdir"), (0, os, "rename")]
        for failing_rank, module, name in faults:
            with pytest.MonkeyPatch.context() as patch, pytest.raises(ShardtrainError) as caught:
                if world.rank == failing_rank:
                    patch.setattr(module, name, disk_is_full)
                saver.save(2, {"x": x}, {})
                for update in range(10_000):  # noqa: B007
                    saver.release()
                    world.all_reduce(x.add_(1).clone())
                    time.sleep(0.002)
            dist.barrier()
            outcomes.append((update, str(caught.value), names(tmp_path), newest_x(tmp_path)))
            dist.barrier()
        saver.save(3, {"x": x, "y": torch.ones(1 + world.rank)}, {})
        with pytest.raises(ShardtrainError, match="ranks disagree on y"):
            saver.close()
        saver.save(3, {"x": x.fill_(3)}, {})
        saver.close()
        return outcomes

    first, second = on_ranks(2, train)
    assert first == second
    for _, message, left, x in first:
        assert "step 2" in message and "the disk is full" in message and "checkpoints are whole" in message
        assert (left, x) == (["1"], 1)
    assert (names(tmp_path), newest_x(tmp_path), capfd.readouterr().err) == (["3"], 3, "")


def test_a_write_that_fails_at_its_last_byte_leaves_nothing_that_passes_for_sound(tmp_path):
    """The kernel cuts each write at the limit on a file's size, as a disk does when it fills."""

    def on_rank(folder):
        def failing_at(size, write):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1, resource.RLIM_INFINITY))
            with pytest.raises(ShardtrainError, match="File too large"):
                write()
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

        def save(saver, step, size):
            saver.save(step, {"x": torch.ones(size)}, {}, is_best=True)
            saver.close()

        # The data file is the larger with 1,000 numbers, and the manifest with 1.
        for size in 1000, 1:
            saver = Saver(folder / str(size), Axis(), 1)
            save(saver, 1, size)
            largest = max(file.stat().st_size for file in saver.folder.glob("best/*"))
            failing_at(largest, partial(save, saver, 2, size))
            assert names(saver.folder) == ["best", "1"] and newest_x(saver.folder, size) == 1

        write_summary(folder, {"steps": 1})
        failing_at((folder / "summary.json").stat().st_size, partial(write_summary, folder, {"steps": 2}))
        assert read_summary(folder)["steps"] == 1

        with Reporter(RunHeader("", "", "", "", [], 0, {}, 1, 1, folder), [], {}) as reporter:
            reporter.log(1, {})
            failing_at(2 * (folder / "metrics.jsonl").stat().st_size, partial(reporter.log, 2, {}))
            reporter.log(3, {})
        assert list(iterate_metrics(folder)) == [{"step": 1}, {"step": 3}]

    on_ranks(1, on_rank, tmp_path)
