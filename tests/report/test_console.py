import logging
import time
import warnings

import pytest

from shardtrain.core.io.progress import activity
from shardtrain.report import console, text
from shardtrain.report.console import logging_to, print_error

logger = logging.getLogger("shardtrain.test")


def test_the_innermost_destination_wins_and_all_is_put_back(tmp_path, capsys):
    root = logging.getLogger("shardtrain")
    before = list(root.handlers), root.level, root.propagate, warnings.showwarning
    with logging_to(None, visible=True):
        logger.info("outer")
        with logging_to(tmp_path / "inner", visible=False, rank=3):
            logger.warning("inner")
        logger.debug("detail")
        logger.warning("again")
    assert capsys.readouterr() == ("", "outer\nwarning: again\n")
    assert (tmp_path / "inner").read_text().endswith(" [rank 3] WARNING inner\n")
    assert (root.handlers, root.level, root.propagate, warnings.showwarning) == before


def test_text_stays_text(capsys):
    print_error("[red]:smile: \x1b[2J\r \udcff " + "x" * 300)
    assert capsys.readouterr().err == r"error: [red]:smile: \x1b[2J\r \udcff " + "x" * 300 + "\n"


@pytest.mark.parametrize("name", [".", "/dev/full"], ids=["a folder", "a full disk"])
def test_a_log_that_cannot_be_written_ends_nothing(tmp_path, capsys, name):
    with logging_to(tmp_path / name, visible=True):
        logger.info("shown")
    assert capsys.readouterr().err == "shown\n"


def test_a_log_follows_its_file_and_is_not_made_again(tmp_path):
    with logging_to(tmp_path / "log", visible=False):
        (tmp_path / "log").rename(tmp_path / "moved")
        logger.info("followed")
        assert (tmp_path / "moved").read_text().endswith(" INFO followed\n")
        (tmp_path / "moved").unlink()
        logger.info("lost")
    assert not list(tmp_path.iterdir())


def test_redirected_progress_is_plain_lines(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with logging_to(None, visible=True), activity("Tokenizing", 100) as advance:
        for _ in range(100):
            now[0] += console.PLAIN_PROGRESS_SECONDS / 40
            advance(1)
    assert capsys.readouterr().err.splitlines() == [
        "Tokenizing: 40%, 15.0 s left",
        "Tokenizing: 80%, 5.0 s left",
        "Tokenizing: done in 25.0 s",
    ]


def test_only_slow_work_is_announced(capsys, monkeypatch):
    with logging_to(None, visible=True):
        with activity("Quick"):
            pass
        monkeypatch.setattr(console, "QUIET_SECONDS", 0.01)
        with activity("Slow"):
            time.sleep(0.3)
            assert capsys.readouterr().err == "Slow ...\n"


@pytest.mark.parametrize(
    ("format_", "value", "expected"),
    [
        (text.count, 999.7, "1k"),
        (text.count, 124_439_808, "124M"),
        (text.size, 1023, "0.999 KiB"),
        (text.size, 3 * 2**30, "3 GiB"),
        (text.duration, 59.99, "1m 00s"),
        (text.duration, 90061, "1d 01h"),
        (text.loss, float("nan"), "nan"),
    ],
)
def test_numbers(format_, value, expected):
    assert format_(value) == expected
