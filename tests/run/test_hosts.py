"""The command under srun's variables and under torchrun."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from launch.processes import free_port, run_to_end
from run.runs import GPT, LINE, TROUBLED, assert_identical, contents, furnish, saved_steps, task
from support.ranks import forked

TWO_RANKS = f"{TROUBLED} parallel.dp=2"


def srun(arguments, folders=(".", "."), **variables):
    """Runs a task in each folder. Returns their one exit status, and their output."""
    shared = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", **variables}
    shared |= {"SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": str(free_port()), **os.environ}
    (output := Path("output").absolute()).write_text("")
    tasks = [
        forked(task, {**shared, "SLURM_PROCID": str(rank)}, os.path.abspath(folder), arguments, output)
        for rank, folder in enumerate(folders)
    ]
    run_to_end(tasks)
    assert tasks[0].exitcode == tasks[1].exitcode, output.read_text()
    return tasks[0].exitcode, output.read_text()


def test_a_requeued_job_goes_on(command, finished):
    job = f"{TROUBLED} hydra.run.dir=run checkpoint.resume=auto"
    status, output = srun(job, TROUBLE="SIGUSR1:3")
    assert (status, saved_steps("run")) == (138, [2, 3]), output
    assert output.count("shardtrain resume") == output.splitlines()[-1].count("shardtrain resume") == 1
    before = contents("run")
    status, output = srun("resume run model._target_=own_code.Troubled seed=1")
    assert (status, output.count("error: seed is 1")) == (2, 1), output
    assert contents("run") == before
    status, output = srun(job, SLURM_RESTART_COUNT="1")
    assert (status, output.count("Resumed after step 3")) == (0, 1), output
    assert_identical("run", finished(TWO_RANKS))


def test_an_error_in_one_task_saves_first(command, finished):
    status, output = srun(f"{TWO_RANKS} hydra.run.dir=run", TROUBLE="bug:2")
    assert (status, output.count("error: Rank 1 failed with KeyError"), saved_steps("run")) == (1, 1, [1]), (
        output
    )
    command.last_line_of(output)
    assert_identical("run", finished(TWO_RANKS))


def test_hosts_with_different_data_are_refused(command, tmp_path):
    (other := tmp_path / "other host").mkdir()
    furnish(other)
    np.save(other / "tokens.npy", np.load("tokens.npy")[::-1])
    status, output = srun(f"{GPT} hydra.run.dir={tmp_path}/run", (".", other))
    assert (status, output.count("error: The ranks disagree on the data")) == (2, 1), output
    (other / "own_code.py").write_text(Path("own_code.py").read_text().replace("size=40", "size=44"))
    status, output = srun(f"{LINE} hydra.run.dir={tmp_path}/run", (".", other))
    assert (status, output.count("rank 0 has 40 samples, and rank 1 has 44")) == (2, 1), output


RESUME = "resume run model._target_=own_code.Troubled"


def test_a_checkpoint_that_one_task_cannot_read_stops_all_before_the_folder_changes(command, died):
    """With no ZeRO, loading has no collective in which the other task could notice."""
    before = contents(run := died(TWO_RANKS, step=2))
    status, output = srun(f"{RESUME} parallel.zero=0", DISK="unreadable")
    assert (status, output.count("cannot be read: Input/output error")) == (2, 1), output
    changed = {path.name for path, content in contents(run).items() if before.get(path) != content}
    assert changed <= {"shardtrain.log"}


@pytest.mark.parametrize(
    ("job", "kills"),
    [
        pytest.param(RESUME, 0, id="resumed"),
        pytest.param(RESUME, 1, marks=pytest.mark.faults, id="resumed and killed"),
        pytest.param(f"{TROUBLED} hydra.run.dir=new", 1, marks=pytest.mark.faults, id="new and killed"),
    ],
)
def test_two_torchrun_agents(command, died, finished, tmp_path, job, kills):
    run = died(TWO_RANKS, step=2) if job.startswith("resume") else Path("new")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with Path("output").open("w") as output:
        agents = [
            subprocess.Popen(
                [*torchrun, f"--node-rank={node}", "-m", "shardtrain", *shlex.split(job)],
                env={**os.environ, "TROUBLE": "SIGKILL:4" * kills, "TMPDIR": str(tmp_path)},
                stdout=output,
                stderr=output,
            )
            for node in (0, 1)
        ]
    try:
        assert [agent.wait(600) for agent in agents] == [0, 0], Path("output").read_text()
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
    assert Path("output").read_text().count("error: Rank 1 was killed") == kills
    assert_identical(run, finished(TWO_RANKS))
