"""The other commands that touch a GPU."""

import pytest

pytestmark = pytest.mark.simulated_gpu


def output_of(jobs, *arguments):
    finished = jobs.machine.shardtrain(*arguments)
    assert finished.status == 0, finished.output
    return finished.output


def test_doctor_checks_the_kernels_on_each_gpu(gpu):
    assert output_of(gpu, "doctor").count("cuda (CuPy RawKernels), self-check passed") == 8


def test_eval_gives_the_runs_own_validation_loss(gpu):
    run = gpu.trained("trainer.precision=fp32")
    assert f"loss {run.summary['val_loss']:.4f}" in output_of(gpu, "eval", run.folder)


def test_verify(gpu):
    output = output_of(gpu, "verify", *gpu.arguments("parallel.dp=2 parallel.zero=3"))
    assert "on cuda" in output and "Verified" in output


def test_a_layout_is_chosen_for_the_gpus_that_may_be_used(gpu):
    output = output_of(gpu, "verify", *gpu.arguments("parallel.auto=true parallel.ranks=2 parallel.dp=2"))
    assert "Chose parallel.dp=2" in output and "on cuda" in output and "Verified" in output
