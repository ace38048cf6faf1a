"""On another layout, a run goes on with the same samples and the same state."""

import shutil

import numpy as np
import pytest

from run.runs import GPT, metrics, state, step_folder, summary, updates

LAYOUTS = {
    "plain": "",
    "zero 3": "parallel.dp=2 parallel.zero=3",
    "tensor": "parallel.tp=2 parallel.sequence=true",
    "pipeline": "parallel.pp=2 trainer.micro_batch_size=1",
    "disk": "parallel.dp=2 parallel.zero=2 trainer.offload=disk",
    "replicas": "parallel.dp=4 parallel.replicas=2 trainer.offload=cpu",
    "tensor and data": "parallel.tp=2 parallel.dp=2 parallel.zero=3",
    "zero bubble": "parallel.pp=2 parallel.schedule=zero_bubble parallel.zero=0",
}
RESET = (
    "parallel.dp=1 parallel.tp=1 parallel.pp=1 parallel.zero=1 parallel.replicas=1 parallel.sequence=false "
    "parallel.schedule=1f1b trainer.offload=none trainer.micro_batch_size=auto"
)


def assert_close(run, unbroken, tolerance=1e-5):
    assert [line["step"] for line in metrics(run)] == [line["step"] for line in metrics(unbroken)]
    for found, expected in zip(metrics(run), metrics(unbroken), strict=True):
        for key, times in {"loss": 1, "val_loss": 1, "grad_norm": 10, "lr": 0}.items():
            assert found.get(key, 0) == pytest.approx(expected.get(key, 0), rel=tolerance * times), key
    assert state(run)[1] == state(unbroken)[1]
    assert state(run)[0].keys() == state(unbroken)[0].keys()


def test_a_run_passes_through_every_layout_and_back(command, finished):
    """Fourteen changes of layout. SGD, because Adam would hide a wrong gradient scale."""
    names = [*LAYOUTS, *list(LAYOUTS)[-2::-1]]
    settings = (
        f"{GPT} optimizer=sgd optimizer.momentum=0.9 optimizer.lr=0.05 lookahead.k=4 lr_schedule=constant"
    )
    settings += " trainer.eval_every=1"
    command(f"{settings} trainer.steps=1 hydra.run.dir=run")
    layouts = []
    for step, name in enumerate(names[1:], 2):
        command(f"resume run trainer.steps={step} {RESET} {LAYOUTS[name]}")
        layouts.append(summary("run")["layout"])
    assert len(set(layouts)) == len(LAYOUTS)
    unbroken = finished(f"{settings} trainer.steps={len(names)}")
    assert_close("run", unbroken)
    for key, expected in state(unbroken)[0].items():
        np.testing.assert_allclose(state("run")[0][key], expected, rtol=1e-4, atol=1e-5, err_msg=key)


@pytest.mark.parametrize(
    ("optimizer", "first", "second"),
    [
        ("adamw", "zero 3", "tensor"),
        ("radam", "pipeline", "zero 3"),
        ("lamb", "tensor", "disk"),
        ("adafactor", "tensor", "zero 3"),
        ("came", "zero 3", "tensor"),
        ("muon", "zero 3", "pipeline"),
    ],
)
def test_every_optimizer_keeps_its_state(command, died, finished, optimizer, first, second):
    # Llama has no key bias, whose gradient is rounding noise that these optimizers would blow up.
    overrides = f"{GPT} model=llama optimizer={optimizer} {LAYOUTS[first]}"
    run = died(overrides, step=2)
    command(f"resume run {RESET} {LAYOUTS[second]}")
    assert_close(run, finished(overrides), 1e-4 if optimizer == "muon" else 1e-5)
    tensors = state(run)[0]
    for key, expected in state(finished(overrides))[0].items():
        error = np.linalg.norm(tensors[key] - expected)
        assert error <= (3e-2 if optimizer == "muon" else 1e-3) * np.linalg.norm(expected), key


def test_precision_and_batch_size_may_change(command, died, finished):
    run = died()
    command("resume run trainer.precision=bf16")
    assert_close(run, finished(GPT), 5e-2)
    shutil.rmtree(step_folder(run, 6))
    command("resume run trainer.precision=fp16 trainer.batch_size=2 lookahead.k=2 lr_schedule=constant")
    assert [line["tokens"] for line in updates(run)] == [32] * 4 + [16] * 2
    assert state(run)[1]["position"] == 4 * 4 + 2 * 2


def test_a_saved_size_that_no_longer_fits_is_named_with_the_fix(command, died, finished):
    run = died(f"{GPT} trainer.micro_batch_size=4")
    message = command.refused("resume run parallel.dp=2", run)
    assert "saved with trainer.micro_batch_size=4" in message
    command.last_line_of(message)
    assert_close(run, finished(f"{GPT} trainer.micro_batch_size=4"))
