"""What shardtrain relies on in Hydra. These fail if a private name that it uses changes."""

import logging
import sys

import pytest
from hydra import compose, initialize
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import get_args_parser
from hydra.errors import MissingConfigException
from hydra.experimental.callback import Callback

from shardtrain.cli import hydra_job, main, train
from shardtrain.config.compose import composing

EVENTS = []


class Recorder(Callback):
    def __getattribute__(self, name):
        return lambda **arguments: EVENTS.append(name) if name.startswith("on_") else None


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command with nothing to train, and returns its exit status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "warm_up", lambda: None)
    monkeypatch.setattr(hydra_job, "run_job", lambda *_, **__: {"loss": 1.0, "val_loss": None})

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["shardtrain", *words])
        return main.main(), capsys.readouterr().out

    # Hydra's --info sends all logging to the stream that this test captures.
    root = logging.getLogger()
    level = root.level
    monkeypatch.setattr(root, "handlers", list(root.handlers))
    yield run
    root.setLevel(level)


def test_a_run_is_composed_once(command, monkeypatch):
    calls, load = [], ConfigLoaderImpl.load_configuration
    monkeypatch.setattr(ConfigLoaderImpl, "load_configuration", lambda *a: calls.append(a) or load(*a))
    assert command("+recipe=tiny") == (0, "")
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("words", "events"),
    [
        ([], "run_start job_start job_end run_end"),
        (["-m"], "multirun_start job_start job_end multirun_end"),
        (["hydra.mode=MULTIRUN", "seed=1,2"], f"multirun_start {'job_start job_end ' * 2} multirun_end"),
    ],
)
def test_callbacks_are_called_as_under_hydra_main(command, monkeypatch, words, events):
    monkeypatch.setitem(sys.modules, "recording", sys.modules[__name__])
    EVENTS.clear()
    assert command(*words, "+hydra.callbacks.mine._target_=recording.Recorder")[0] == 0
    assert [event.removeprefix("on_") for event in EVENTS] == events.split()


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["--help"], "shardtrain doctor"),
        (["--hydra-help"], "--multirun,-m : Run a sweep"),
        (["+recipe=tiny", "--cfg", "job", "--resolve", "-p", "model.width"], "64\n"),
        (["--info", "defaults"], "optimizer/adamw"),
        (["-sc", "install=bash"], "-F hydra_bash_completion shardtrain"),
    ],
)
def test_the_flags_that_only_show_something(command, words, shown):
    status, output = command(*words)
    assert status == 0
    assert shown in output


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra's parser cannot be built")
def test_our_flags_are_hydras():
    def flags(parser):
        actions = (a for a in parser._actions if a.dest != "experimental_rerun")
        return {tuple(a.option_strings): (a.dest, a.nargs, list(a.choices or ())) for a in actions}

    assert flags(train._parser()) == flags(get_args_parser())


def test_the_users_own_hydra_app_does_not_get_our_folders():
    with composing() as composer:
        composer.compose([])
    with initialize(version_base=None), pytest.raises(MissingConfigException):
        compose("train")
