"""Faults that a run on the CPU cannot show must each fail here."""

import pytest

from simulated_gpu.jobs import assert_same_training
from simulated_gpu.timeline import Timeline, gathers, reductions

wide = pytest.mark.simulated_gpu


def planted(fault):
    return f"trainer.offload=cpu lr_schedule._target_=simulated_gpu.planted.{fault}"


@wide
def test_planting_alone_changes_nothing(gpu, cpu):
    assert_same_training(gpu.train(planted("nothing")), cpu.trained("trainer.precision=fp16"), "fp16")


@pytest.mark.parametrize(
    ("fault", "layout", "message"),
    [
        ("host_tensor_in_the_model", "", "Expected all tensors to be on the same device"),
        ("side_streams_do_not_wait", "", "Missing wait"),
        pytest.param(
            "computation_does_not_wait",
            "parallel.zero=3 trainer.offload_params=true",
            "Missing wait",
            marks=wide,
        ),
        pytest.param("host_does_not_wait", "trainer.micro_batch_size=4", "Missing wait", marks=wide),
        pytest.param("collectives_are_not_awaited", "parallel.dp=2", "Missing wait", marks=wide),
    ],
)
def test_a_fault_stops_the_run(gpu, fault, layout, message):
    _, finished = gpu.attempt(f"{planted(fault)} {layout}")
    assert finished.status != 0
    assert message in finished.output


def test_a_lost_overlap_shows_in_the_record(gpu):
    fault = "lr_schedule._target_=simulated_gpu.planted.collectives_are_awaited_at_once"
    timeline = Timeline(gpu.train(f"{fault} parallel.dp=2 parallel.zero=3 trainer.precision=bf16"))
    assert timeline.share_overlapped(reductions(timeline.events)) == 0
    assert timeline.share_overlapped(gathers(timeline.events)) == 0
