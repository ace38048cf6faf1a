import json
import os
import signal
import subprocess
import sys
import time

import pytest

from launch import given_rank
from launch.processes import IMPORT_PATH, free_port, is_running, noted_pids, run_to_end, wait_until
from support.ranks import forked


def results(folder, rank):
    return [json.loads(line) for line in (folder / f"results{rank}").read_text().splitlines()]


def srun(folder, *jobs_of_each_rank):
    """Starts tasks with the variables that srun sets. Returns their exit statuses and their output."""
    shared = {
        "SLURM_JOB_ID": "77",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": str(len(jobs_of_each_rank)),
        "SLURM_STEP_NODELIST": "localhost",
        "MASTER_PORT": str(free_port()),
    }
    tasks = [
        forked(
            given_rank.as_task,
            {**shared, "SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)},
            folder,
            jobs,
        )
        for rank, jobs in enumerate(jobs_of_each_rank)
    ]
    run_to_end(tasks)
    return [task.exitcode for task in tasks], (folder / "output").read_text()


def test_a_sweep_under_srun_outlives_a_failed_job(tmp_path):
    jobs = [{"target": "describe"}, {"target": "fail", "payload": {"fault": "bug"}}, {"target": "describe"}]
    statuses, output = srun(tmp_path, jobs, jobs, jobs)
    assert statuses == [1, 1, 1]
    assert output.startswith("error: Rank 1 failed with KeyError")
    assert output.count("error:") == 1
    assert results(tmp_path, 0) == results(tmp_path, 1) == results(tmp_path, 2)
    (name, before), _, (_, after) = results(tmp_path, 2)
    assert name == "chosen by rank 0 on try 0"
    for ranks in (before, after):
        assert [(rank["rank"], rank["total"]) for rank in ranks] == [(0, 6), (1, 6), (2, 6)]
        assert {address for rank in ranks for address in rank["listening"]} == {"0100007F"}


def test_a_host_that_lacks_the_runs_folder_still_keeps_its_log(tmp_path):
    jobs = ([{"target": "fail", "payload": {"fault": "bug"}, "log": f"host{n}/log"}] for n in (0, 1))
    srun(tmp_path, *jobs)
    assert "KeyError" in (tmp_path / "host1" / "log").read_text()


def test_ranks_that_differ_are_refused(tmp_path):
    ours, theirs = (
        [{"target": "describe", "fingerprint": {"seed": "1", "the data": d}}] for d in ("a1", "b2")
    )
    statuses, output = srun(tmp_path, ours, ours, theirs)
    assert statuses == [2, 2, 2]
    assert output.startswith("error: The ranks disagree on the data: rank 0 has a1, and rank 2 has b2.")
    assert len(output.splitlines()) == 1


def test_a_refusal_on_one_host_is_told_by_rank_0(tmp_path):
    job = {"target": "describe"}
    outcome = srun(tmp_path, [job, job], [{**job, "lacks": "a.txt"}, job])
    assert outcome == ([2, 2], "error: On rank 1: a.txt does not exist.\n")
    assert results(tmp_path, 0)[1][1][0]["total"] == 3


def test_each_rank_gets_a_gpu_of_its_own_and_enough_open_files(tmp_path):
    seen_by_each_rank = [
        [(None, "ab"), (None, "ab")],
        [(None, "a"), (None, "b")],
        [(None, "a"), (None, "a")],
        [(None, "ab"), (None, "ba")],
        [("one", "a"), ("two", "a")],
    ]
    jobs = [[{"target": "describe", "gpus": seen[rank]} for seen in seen_by_each_rank] for rank in (0, 1)]
    srun(tmp_path, *([*own, {"target": "open_files"}] for own in jobs))
    *outcomes, open_files = (result for _, result in results(tmp_path, 1))
    shared = "Ranks 0 and 1 would share one GPU (a)"
    assert [o[: len(shared)] if isinstance(o, str) else [r["device"] for r in o] for o in outcomes] == [
        ["cpu:0", "cpu:1"],
        ["cpu:0", "cpu:0"],
        shared,
        shared,
        ["cpu:0", "cpu:0"],
    ]
    assert open_files > 256


def test_a_layout_of_another_size_is_refused(tmp_path):
    statuses, output = srun(tmp_path, *[[{"target": "describe", "world_size": 4}]] * 2)
    assert statuses == [2, 2]
    assert "is 4, but the launcher started 2 ranks" in output


@pytest.mark.parametrize(("victim", "deaf"), [(0, False), (2, False), (0, True), (2, True)])
def test_a_killed_rank_ends_the_others(tmp_path, victim, deaf):
    jobs = [{"target": "fail", "payload": {"fault": "kill", "rank": victim, "deaf": deaf}}]
    statuses, output = srun(tmp_path, jobs, jobs, jobs)
    assert time.time() - (tmp_path / "tries0").stat().st_mtime < 10
    assert statuses == [-signal.SIGKILL if rank == victim else 1 for rank in range(3)]
    assert output.startswith(f"error: Rank {victim} was killed")
    assert len(output.splitlines()) == 1


def test_a_stall_ends_all_ranks_with_their_stacks(tmp_path):
    jobs = [{"target": "fail", "payload": {"fault": "sleep"}, "timeout": 1.5}]
    statuses, output = srun(tmp_path, jobs, jobs)
    assert statuses == [1, 1]
    assert output.count("error: The job stalled") == 1
    stacks = (tmp_path / "log").read_text().split("Stack of rank ")[1:]
    assert sorted((stack[0], "in fail" in stack) for stack in stacks) == [("0", True), ("1", True)]


def test_a_rank_that_keeps_the_gil_ends_too(tmp_path):
    jobs = [{"target": "fail", "payload": {"fault": "block_with_gil", "rank": 0}, "timeout": 1}]
    statuses, output = srun(tmp_path, jobs, jobs)
    assert statuses == [1, 1]
    assert output.count("error: The job stalled") == 1
    assert "in <lambda>" in (tmp_path / "log").read_text()


def test_a_signal_to_one_rank_lets_all_save(tmp_path):
    jobs = [{"target": "loop", "payload": {"signals": [int(signal.SIGUSR1)], "save_seconds": 2}}]
    statuses, output = srun(tmp_path, jobs, jobs)
    assert statuses == [128 + signal.SIGUSR1] * 2
    assert output.splitlines()[-1].endswith("shardtrain resume run")
    assert len(list(tmp_path.glob("saved*"))) == 2


def test_a_signal_before_the_loop_ends_all_ranks(tmp_path):
    jobs = [{"target": "loop", "payload": {"signals": [15], "listens": False}}]
    assert srun(tmp_path, jobs, jobs) == ([143, 143], "error: Stopped by SIGTERM before training began.\n")


def test_two_torchrun_agents_restart_into_the_same_folder_and_take_their_ranks_along(tmp_path):
    jobs = [{"target": "fail", "payload": {"fault": "kill", "times": 1}, "sweep": False}, {"target": "loop"}]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = {**os.environ, "PYTHONPATH": IMPORT_PATH, "TMPDIR": str(tmp_path)}
    with (tmp_path / "output").open("w") as output:
        agents = [
            subprocess.Popen(
                [*command, f"--node-rank={node}", given_rank.__file__, str(tmp_path), json.dumps(jobs)],
                env=environment,
                stdout=output,
                stderr=output,
            )
            for node in (0, 1)
        ]
    try:
        wait_until(lambda: (tmp_path / "results1").exists() or agents[0].poll() is not None, 300)
        wait_until(lambda: (tmp_path / "looping").exists(), 60)
        assert results(tmp_path, 0)[-1] == results(tmp_path, 1)[-1] == ["chosen by rank 0 on try 0", 1]
        agents[1].kill()
        wait_until(lambda: not any(is_running(pid) for pid, _ in noted_pids(tmp_path)), 10)
        assert (tmp_path / "output").read_text().count("The torchrun agent of rank 1 has ended") == 1
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
