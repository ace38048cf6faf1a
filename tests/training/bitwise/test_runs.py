"""Whole runs: resuming on other ranks, replaying, and surviving the loss of some."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from launch.processes import IMPORT_PATH, free_port, run_to_end, wait_until
from run.runs import GPT, assert_identical, metrics, saved_steps, step_folder, summary, task, updates
from support.ranks import forked

JOB = f"{GPT} trainer.bitwise=true optimizer=came checkpoint.keep=null"


def manifest(run, step):
    return json.loads((step_folder(run, step) / "manifest.json").read_text())


def cut_short(run, copy, step):
    """As if it had been killed before any save later than `step`."""
    shutil.copytree(run, copy)
    for later in (saved for saved in saved_steps(copy) if saved > step):
        shutil.rmtree(step_folder(copy, later))
    Path(copy, "summary.json").write_text('{"status": "running", "format_version": 2}')


def srun(arguments, num_tasks, **variables):
    shared = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": str(num_tasks), **variables}
    shared |= {"SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": str(free_port()), **os.environ}
    (output := Path("output").absolute()).write_text("")
    tasks = [
        forked(task, {**shared, "SLURM_PROCID": str(rank)}, os.getcwd(), arguments, output)
        for rank in range(num_tasks)
    ]
    run_to_end(tasks)
    assert {each.exitcode for each in tasks} == {0}, output.read_text()
    return output.read_text()


def test_a_requeue_with_another_size_ends_in_the_same_bytes(command):
    command(f"{JOB} hydra.run.dir=whole")
    command(f"{JOB} hydra.run.dir=unsaved checkpoint.every=0")
    hashes = [manifest("whole", step)["state_hash"] for step in (2, 4, 6)]
    assert summary("whole")["state_hash"] == summary("unsaved")["state_hash"] == hashes[-1]
    assert len(set(hashes)) == 3

    cut_short("whole", "run", 2)
    output = srun(f"{JOB} hydra.run.dir=run parallel.dp=4 parallel.zero=3", 3, SLURM_RESTART_COUNT="1")
    assert "goes on with parallel.dp=3" in output and "Resumed after step 2" in output
    assert_identical("run", "whole")
    assert summary("run")["state_hash"] == hashes[-1]


def test_without_bitwise_any_number_of_ranks_keeps_the_batch(command):
    command(f"{GPT} hydra.run.dir=whole")
    cut_short("whole", "run", 2)
    srun(f"{GPT} hydra.run.dir=run", 3, SLURM_RESTART_COUNT="1")
    for ours, whole in zip(updates("run"), updates("whole"), strict=True):
        assert ours["tokens"] == whole["tokens"]
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx(
            (whole["loss"], whole["grad_norm"]), rel=1e-4
        )
    assert "without trainer.bitwise=true" in command.refused("verify run", "run")


@pytest.mark.layouts
def test_a_chosen_layout_takes_any_number_of_ranks_and_is_chosen_again_for_a_replay(command):
    command(f"{JOB} hydra.run.dir=base")
    job = f"{GPT} parallel.auto=true parallel.tp=1 parallel.pp=1 checkpoint.init_from=base lora.rank=2"
    assert "Chose parallel.dp=3" in srun(f"{job} hydra.run.dir=uneven", 3)
    command(f"{job} trainer.bitwise=true hydra.run.dir=run")
    shutil.rmtree("base")
    output = command("verify run")
    assert "Chose" in output and "steps 1 to 6 repeat" in output


def test_state_that_cannot_be_saved_costs_only_the_hash(command):
    Path("odd.py").write_text(
        "import torch\nclass Odd(torch.optim.SGD):\n    def step(self):\n        super().step()\n"
        "        self.state[self.param_groups[0]['params'][0]]['history'] = [1]\n"
    )
    output = command(f"{GPT} optimizer=sgd optimizer._target_=odd.Odd checkpoint.every=0 hydra.run.dir=run")
    assert "no state_hash" in output and summary("run")["status"] == "completed"


def test_a_replay_finds_one_flipped_bit(command, monkeypatch):
    shutil.copy(Path(__file__).with_name("own.py"), "cards.py")
    monkeypatch.setenv("FLIP_AT", "3")
    command(f"{JOB} parallel.dp=2 hydra.run.dir=run 'callbacks=[{{_target_:cards.FaultyCard}}]'")
    output = command("verify run", status=1)
    assert "Step 3 is the first that differs" in output and "grad_checksum was" in output
    assert "steps 5 to 6 repeat bit for bit" in command(f"verify {step_folder('run', 4)} parallel.pp=2")
    assert "optimizer.lr changes the bits" in command.refused("verify run optimizer.lr=1", "run")
    assert "is of step 6" in command.refused(f"verify {step_folder('run', 6)}", "run")


@pytest.mark.layouts
def test_a_replay_begins_where_the_settings_last_changed_and_checks_the_state(command):
    command(f"{JOB} hydra.run.dir=run trainer.precision=fp16 scaler.init_scale=1e7")
    assert any(line.get("skipped") for line in metrics("run"))
    assert "steps 1 to 3 repeat" in command("verify run --steps 3 parallel.dp=3")
    assert "trainer.steps changed" in command("resume run trainer.steps=9 checkpoint.every=0")
    assert "steps 7 to 9 repeat" in command("verify run")
    Path("run/summary.json").write_text(json.dumps(summary("run") | {"state_hash": "0"}))
    assert "Step 9 is the first that differs: state_hash was 0" in command("verify run", status=1)


@pytest.mark.faults
@pytest.mark.parametrize("victim", [0, 1])
def test_a_run_loses_an_agent_to_sigkill_and_gets_it_back(command, tmp_path, victim):
    """torchrun numbers the ranks in the order of the agents' process ids. The survivor has the rendezvous."""
    job = f"{JOB} trainer.steps=120 trainer.eval_every=50 checkpoint.every=7 model.dropout=0.1"
    command(f"{job} hydra.run.dir=whole")
    shutil.copy(Path(__file__).with_name("own.py"), "cards.py")
    port, agents = free_port(), []

    def start_agent(*, is_host):
        # A short last call and quick heartbeats only save time.
        conf = f"is_host={is_host},last_call_timeout=3,keep_alive_interval=3"
        words = "-m torch.distributed.run --nnodes=1:2 --max-restarts=3 --local-addr=127.0.0.1 "
        words += f"--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port} --rdzv-conf={conf} -m shardtrain "
        words += f"{job} 'callbacks=[{{_target_:cards.Paced}}]'"
        environment = {**os.environ, "PYTHONPATH": IMPORT_PATH, "TMPDIR": str(tmp_path)}
        # While the agents share a store, one that joins late waits for an address that is never sent again.
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        with Path("output").open("a") as output:
            arguments = [sys.executable, *shlex.split(words)]
            agents.append(subprocess.Popen(arguments, env=environment, stdout=output, stderr=output))

    def go_until(num_ranks, step):
        """The ranks dawdle unless they are as many as this, and have not passed that step."""
        Path("pace").write_text(f"{num_ranks} {step}")
        wait_until(lambda: Path(f"reached_{step}").exists() or agents[1 - victim].poll() is not None, 900)
        assert Path(f"reached_{step}").exists(), Path("output").read_text()

    try:
        start_agent(is_host=victim != 0)
        start_agent(is_host=victim != 1)
        go_until(2, 30)
        agents[victim].kill()
        go_until(1, 70)
        start_agent(is_host=False)
        go_until(2, 120)
        assert [agents[1 - victim].wait(300), agents[2].wait(300)] == [0, 0], Path("output").read_text()
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
    # It had no hydra.run.dir, and still stayed in one folder.
    (run,) = (about.parent for about in Path().rglob("run.json") if about.parent.name != "whole")
    assert summary(run)["world_size"] == 2
    assert summary(run)["state_hash"] == summary("whole")["state_hash"]
    assert_identical(run, "whole")
