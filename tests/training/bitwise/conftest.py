import pytest

pytest.register_assert_rewrite("training.bitwise.courses")

from run.runs import Command, furnish  # noqa: E402


@pytest.fixture
def command(tmp_path, capfd, monkeypatch):
    """The `shardtrain` command, in a working folder with data and a user's code."""
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    return Command(capfd, monkeypatch)
