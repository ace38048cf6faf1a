import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from launch.processes import IMPORT_PATH, is_running, noted_pids, wait_until
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.rank import Interrupted
from shardtrain.launch.host import threads_per_rank
from shardtrain.launch.job import Job, run, warm_up
from shardtrain.launch.local import client
from shardtrain.launch.policy import GRACE_SECONDS
from shardtrain.launch.signals import STOP_SIGNALS
from shardtrain.models.specs.transformers import TransformersSpec

LOOPBACK = "0100007F"


@pytest.fixture(scope="module", autouse=True)
def _no_server_left():
    yield
    client.shut_down()


@pytest.fixture
def launch(tmp_path):
    def launch(name, payload=None, world_size=2, **options):
        if isinstance(payload, dict):
            payload = {"folder": tmp_path, **payload}
        return run(Job(f"launch.targets:{name}", payload, world_size, "cpu", tmp_path / "log", **options))

    return launch


def failure_of(launch, tmp_path, *args, **options):
    with pytest.raises(ShardtrainError) as raised:
        launch(*args, **options)
    wait_until(lambda: not any(is_running(pid) for pid, _ in noted_pids(tmp_path)), 1)
    return raised.value


def test_ranks_follow_the_parent_from_job_to_job(launch, tmp_path, monkeypatch):
    handlers = [signal.getsignal(number) for number in STOP_SIGNALS]
    warm_up()
    servers = set()
    for world_size in (1, 3):
        (folder := tmp_path / f"job {world_size}").mkdir()
        monkeypatch.chdir(folder)
        monkeypatch.setenv("MARKER", folder.name)
        ranks = launch("describe", "given", world_size)
        assert [rank.pop("rank") for rank in ranks] == list(range(world_size))
        for rank in ranks:
            servers.add(rank.pop("server"))
            assert set(rank.pop("listening")) == {LOOPBACK}
            assert rank == {
                "payload": "given",
                "total": world_size * (world_size + 1) / 2,
                "device": "cpu",
                "restarts": 0,
                "threads": threads_per_rank(world_size),
                "folder": str(folder),
                "marker": folder.name,
            }
    assert len(servers) == 1
    assert [signal.getsignal(number) for number in STOP_SIGNALS] == handlers


def test_the_server_keeps_nothing_of_a_job(launch):
    server = Path(f"/proc/{launch('describe')[0]['server']}")
    idle = lambda: all(fd.resolve().name.startswith(("null", "socket")) for fd in server.glob("fd/*"))  # noqa: E731
    for _ in range(3):
        launch("describe")
    wait_until(lambda: idle() and len(list(server.glob("fd/*"))) == 5, 5)


def test_the_server_loads_transformers_only_once_a_job_needs_it(launch):
    client.shut_down()
    assert launch("has_transformers", world_size=1) == (False, False)
    assert launch("has_transformers", world_size=1, preload=TransformersSpec.slow_imports) == (True, False)
    assert launch("has_transformers", world_size=1) == (True, False)
    # BLAS ends its own threads at a fork. Any other would have been running when the ranks were forked.
    assert len(os.listdir(f"/proc/{launch('describe')[0]['server']}/task")) == 1


def test_each_job_imports_the_working_folder_afresh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for answer in (1, 22):
        Path("mine.py").write_text(f"def answer(payload, rank): return {answer}")
        assert run(Job("mine:answer", None, 1, "cpu", Path("log"))) == answer


def test_rank_0_is_shown_and_all_are_logged(launch, tmp_path, capfd):
    launch("talk", tmp_path)
    out, err = capfd.readouterr()
    assert sorted(out.split(";")) == ["", "printed by 0", "printed by 1"]
    assert [line.split(" (")[0] for line in err.splitlines()] == ["news of 0", "warning: worry of 0"]
    log = (tmp_path / "log").read_text()
    for rank in (0, 1):
        assert (tmp_path / f"exited{rank}").exists()
        for line in ("DEBUG detail", "INFO news", "WARNING worry"):
            assert f"[rank {rank}] {line} of {rank}" in log


@pytest.mark.parametrize(
    ("fault", "status", "said", "logged", "tries"),
    [
        ("refusal", 2, ["data.path is missing"], "Traceback", 1),
        ("wrapped", 2, ["model.width must be even"], "Error in call to target", 1),
        ("error", 1, ["too many bad batches"], "Traceback", 1),
        ("bug", 1, ["Rank 1 failed with KeyError: 'absent'", "targets.py:"], '{}["absent"]', 2),
        ("exit", 1, ["Rank 1 exited with status 7"], "status 7", 2),
        ("kill", 1, ["Rank 1 was killed by SIGKILL"], "SIGKILL", 2),
        ("segfault", 1, ["Rank 1 was killed by SIGSEGV"], "in string_at", 2),
        ("allocator", 1, ["Rank 1 ran out of memory", "trainer.micro_batch_size"], "Traceback", 1),
        ("memory_error", 1, ["Rank 1 ran out of memory", "parallel.zero"], "MemoryError", 1),
        ("gpu_memory", 1, ["out of memory, asking for 2.00 GiB", "trainer.offload"], "CUDA", 1),
    ],
)
def test_the_real_cause_is_raised_once(launch, tmp_path, capfd, fault, status, said, logged, tries):
    error = failure_of(launch, tmp_path, "fail", {"fault": fault}, 3, max_restarts=1)
    assert error.exit_status == status
    assert isinstance(error, Refusal) == (status == 2)
    assert all(part in str(error) for part in said), error
    assert logged in (tmp_path / "log").read_text()
    assert (tmp_path / "tries0").read_text() == "." * tries
    out, err = capfd.readouterr()
    assert (out, [line[:24] for line in err.splitlines()]) == ("", ["warning: Restart 1 of 1:"] * (tries - 1))


def test_ranks_that_do_not_notice_a_death_are_ended(launch, tmp_path):
    error = failure_of(launch, tmp_path, "fail", {"fault": "kill", "rank": 0, "deaf": True})
    assert str(error).startswith("Rank 0 was killed by SIGKILL")
    assert time.time() - (tmp_path / "tries0").stat().st_mtime < 10


def test_a_killed_rank_restarts_the_job(launch):
    assert launch("fail", {"fault": "kill", "rank": 0, "times": 2}, max_restarts=3) == 2


@pytest.mark.parametrize("fault", ["sleep", "block_with_gil", "suspend"])
def test_a_stall_ends_the_job_with_every_stack(launch, tmp_path, fault):
    error = failure_of(launch, tmp_path, "fail", {"fault": fault}, 3, timeout=1.5, max_restarts=1)
    _, first, second, advice = str(error).splitlines()
    assert first.startswith("  rank 1: suspended" if fault == "suspend" else "  rank 1: at ")
    assert "targets.py" in first
    assert second.startswith("  rank 0, 2: at ")
    assert "trainer.timeout" in advice
    stacks = (tmp_path / "log").read_text().split("Stack of rank ")[1:]
    assert [(stack[0], "in fail" in stack) for stack in stacks] == [("0", True), ("1", True), ("2", True)]


def test_heartbeats_keep_a_long_job_alive(launch):
    assert launch("loop", {"steps": 25}, timeout=1.5) == "finished"


@pytest.mark.parametrize("number", STOP_SIGNALS)
@pytest.mark.parametrize("to_parent", [True, False])
def test_a_signal_lets_every_rank_save(launch, tmp_path, number, to_parent):
    payload = {"signals": [number], "to": os.getpid() if to_parent else None}
    error = failure_of(launch, tmp_path, "loop", payload, max_restarts=1)
    assert isinstance(error, Interrupted)
    assert (error.exit_status, str(error)) == (128 + number, "Saved. Resume with: shardtrain resume run")
    assert len(list(tmp_path.glob("saved*"))) == 2


def test_a_slow_save_is_not_cut_short(launch, tmp_path):
    failure_of(launch, tmp_path, "loop", {"signals": [signal.SIGTERM], "save_seconds": GRACE_SECONDS + 1.5})
    assert (tmp_path / "saved0").exists()


def test_a_signal_before_the_loop_ends_the_job(launch, tmp_path):
    error = failure_of(launch, tmp_path, "loop", {"signals": [15], "to": os.getpid(), "listens": False})
    assert (error.exit_status, str(error)) == (143, "Stopped by SIGTERM before training began.")


def test_a_signal_that_comes_too_late_still_stops_the_caller(launch, tmp_path):
    payload = {"signals": [15], "to": os.getpid(), "stubborn": True, "steps": 2}
    assert failure_of(launch, tmp_path, "loop", payload).exit_status == 143


def test_a_second_ctrl_c_ends_everything(launch, tmp_path):
    payload = {"signals": [signal.SIGINT] * 2, "to": os.getpid(), "stubborn": True}
    error = failure_of(launch, tmp_path, "loop", payload)
    assert error.exit_status == 130
    assert "without saving" in str(error)
    assert not is_running(noted_pids(tmp_path)[0][1])


def test_ranks_do_not_outlive_their_server(launch, tmp_path):
    error = failure_of(launch, tmp_path, "fail", {"fault": "kill_parent"})
    assert "SIGKILL" in str(error)


UNGUARDED_SCRIPT = """
import os, resource, sys
from pathlib import Path
from shardtrain.launch.job import Job, run
print("script ran")
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
assert run(Job("launch.targets:open_files", None, 2, "cpu", Path("log"))) > 256
print(run(Job("launch.targets:describe", None, 2, "cpu", Path("log")))[0]["total"], "torch" in sys.modules)
payload = {"folder": ".", "signals": [9], "to": os.getpid()}
run(Job("launch.targets:loop", payload, 2, "cpu", Path("log")))
"""


def test_a_killed_script_leaves_nothing_behind(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    (temporary := tmp_path / "tmp").mkdir()
    environment = {**os.environ, "PYTHONPATH": IMPORT_PATH, "TMPDIR": str(temporary)}
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "inductor")
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGKILL, "script ran\n3.0 False\n", "")
    wait_until(lambda: not any(is_running(pid) for pair in noted_pids(tmp_path) for pid in pair), 1)
    assert time.time() - (tmp_path / "pids1").stat().st_mtime < 10
    assert not list(temporary.iterdir())
