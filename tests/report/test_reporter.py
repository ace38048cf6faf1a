import json
import math
import os
import pty
import re
import sys
from contextlib import suppress

import pytest

from report.examples import header, record
from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import activity
from shardtrain.report import screen, text
from shardtrain.report.console import logging_to, print_error
from shardtrain.report.display import Display, Trend
from shardtrain.report.loggers import check_loggers
from shardtrain.report.reporter import Reporter
from shardtrain.report.run_files import iterate_metrics


def three_steps(run_dir, loggers=(), **changes):
    with Reporter(header(run_dir, **changes), loggers, {"optimizer": {"lr": 0.125}}) as reporter:
        reporter.step(record(1, skipped=True, grad_norm=math.inf))
        for step in (1, 2, 3):
            reporter.step(record(step))
            assert list(iterate_metrics(run_dir))[-1]["step"] == step
        reporter.validation(3, {"val_loss": 2.5})


def test_metrics_have_the_documented_fields(tmp_path):
    three_steps(tmp_path)
    three_steps(tmp_path)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert len(lines) == 10
    assert lines[0] == {
        "epoch": 0.0,
        "step": 1,
        "loss": 10,
        "grad_norm": None,
        "grad_zeros": 12,
        "loss_scale": 65536,
        "skipped": True,
        "lr": 1e-3,
        "tokens": 512,
        "step_seconds": 0.25,
        "tokens_per_second": 2048,
    }
    assert lines[-1] == {"step": 3, "val_loss": 2.5}


def test_redirected_output_is_plain(tmp_path, capsys):
    three_steps(tmp_path, title="\x1b[31m[bold]x", flops_per_token=1e9, peak_flops=4.096e12)
    out = capsys.readouterr().out
    assert out.startswith(r"\x1b[31m[bold]x  124,439,808 parameters")
    assert "\x1b" not in out
    assert "on host     475 MiB  gradients 237 MiB  masters 237 MiB" in out
    assert re.search(r"^step 3/3  loss 3\.3333 .* tokens/s 2\.05k .* MFU 50\.0%  loss scale 65536", out, re.M)
    assert out.endswith("step 3/3  val loss 2.5000\n")


def test_a_closed_pipe_does_not_lose_the_run(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        three_steps(tmp_path)
        print("the user's own line", flush=True)
    assert len(list(iterate_metrics(tmp_path))) == 5


def test_on_a_terminal(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr(screen, "REFRESHES_PER_SECOND", 0.01)  # Nobody reads until the end.
    command = "shardtrain resume " + "long/" * 30
    master, slave = pty.openpty()
    with open(slave, "w", encoding="utf-8") as terminal:
        monkeypatch.setattr(sys, "stdout", terminal)
        monkeypatch.setattr(sys, "stderr", terminal)
        with logging_to(None, visible=True), activity("Saving [b]", 10):
            three_steps(tmp_path)
            print_error(command)
        assert sys.stdout is sys.stderr is terminal
    raw = b""
    with open(master, "rb", buffering=0) as reader, suppress(OSError):
        while more := reader.read(65536):
            raw += more
    assert b"\x1b[?25l" not in raw
    shown = re.sub(r"\x1b\[[\d;]*\w", "", raw.decode())
    for part in (command, "Saving [b]", "3/3 ━━━", "3.3333 █▃▁", "2.5000 at step 3", "loss scale  65536"):
        assert part in shown


@pytest.mark.parametrize("width", [20, 40, 80, 200])
def test_the_panel_fits(tmp_path, width):
    display = Display(header(tmp_path, total_steps=10**6))
    for step in range(1, 300):
        display.step(record(step))
    lines = display.draw(width)
    assert max(line.cell_len for line in lines) < width
    assert width < 80 or ("2d 21h left" in lines[1] and not any("…" in line for line in lines))


def test_the_sparkline_covers_a_long_run_in_bounded_memory():
    trend = Trend()
    for value in range(100_000):
        trend.add(value)
    assert len(trend.means) < Trend.CAPACITY
    assert text.sparkline(trend.means, 8) == "▁▂▃▄▅▆▇█"


def test_loggers_are_checked(tmp_path, monkeypatch):
    with pytest.raises(Refusal, match="Did you mean tensorboard"):
        check_loggers(["tensorbord"])
    (tmp_path / "wandb").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    with pytest.raises(Refusal, match="pip install wandb"):
        check_loggers(["wandb"])


def test_tensorboard_reads_one_curve_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    three_steps(tmp_path, ["tensorboard"])
    with Reporter(header(tmp_path, first_step=3), ["tensorboard"], {}) as reporter:
        reporter.step(record(3, loss=1.0))
        reporter.validation(3, {"val_loss": 2.0})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(1, 10), (2, 5), (3, 1)]
    assert [(event.step, event.value) for event in events.Scalars("val_loss")] == [(3, 2)]


def test_wandb_records_the_run_offline(tmp_path, monkeypatch, capfd):
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        three_steps(tmp_path, ["wandb"])
    finally:
        wandb.teardown()
    assert capfd.readouterr().err == ""
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert path.stem == f"run-{(tmp_path / 'wandb' / 'run_id').read_text()}"
    # A protocol buffer holds each value as JSON text, a few bytes after its key.
    stored = path.read_bytes()
    for key, value in ((b"val_loss", b"2.5"), (b"loss", b"3.33333"), (b"optimizer", b'{"lr": ?0.125}')):
        assert re.search(key + b".{1,4}" + value, stored, re.DOTALL)
