import json
import math
import os
import random

import pytest

from report.examples import run_folder
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.report.run_files import iterate_metrics, read_summary, rewind_metrics, write_summary


@pytest.mark.parametrize("seed", range(5))
def test_rewinding_gives_the_file_as_it_was_at_that_step(tmp_path, seed):
    rng, lines, as_it_was = random.Random(seed), [], [[]]
    for step in range(1, 9):
        lines += [{"step": step, "skipped": True, "loss": None}] * rng.randrange(3)
        lines += [{"step": step, "skipped": False, "loss": rng.random()}]
        lines += [{"step": step, "val_loss": rng.random()}] * rng.randrange(2)
        as_it_was.append(list(lines))
    for step, expected in enumerate(as_it_was):
        path = run_folder(tmp_path / str(step), lines) / "metrics.jsonl"
        path.write_text(path.read_text() + '{"step": 9, "skipped": false, "loss": 0.5}'[: rng.randrange(40)])
        assert list(iterate_metrics(path.parent)) == lines
        rewind_metrics(path.parent, step)
        assert path.read_text() == "".join(f"{json.dumps(line)}\n" for line in expected)
        assert list(path.parent.iterdir()) == [path]


def test_a_damaged_line_is_named(tmp_path, caplog):
    (tmp_path / "metrics.jsonl").write_bytes(b'\xef\xbb\xbf{"step": 1}\r\n\r\n\xff\x00\n{"step": 3}\r\n')
    assert list(iterate_metrics(tmp_path)) == [{"step": 1}, {"step": 3}]
    assert [message[:6] for message in caplog.messages] == ["Line 3"]


def test_a_run_with_no_files(tmp_path):
    assert (list(iterate_metrics(tmp_path)), read_summary(tmp_path)) == ([], None)


def test_the_summary_is_strict_json(tmp_path):
    write_summary(tmp_path, {"loss": math.nan, "nested": {"list": (math.inf, 1.5)}})
    expected = {"loss": None, "nested": {"list": [None, 1.5]}, "format_version": 2}
    assert json.loads((tmp_path / "summary.json").read_text()) == read_summary(tmp_path) == expected


def test_a_full_disk_leaves_the_old_summary(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, os.strerror(28))

    write_summary(tmp_path, {"steps": 1})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ShardtrainError, match=r"summary\.json: No space left"):
        write_summary(tmp_path, {"steps": 2})
    assert read_summary(tmp_path)["steps"] == 1
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("content", "said"),
    [('{"format_version": 3}', "Upgrade"), ("{", "Cannot read"), ("{}", "format_version")],
)
def test_a_summary_that_cannot_be_trusted_is_refused(tmp_path, content, said):
    (tmp_path / "summary.json").write_text(content)
    with pytest.raises(Refusal, match=said):
        read_summary(tmp_path)
