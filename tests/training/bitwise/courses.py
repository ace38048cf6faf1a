"""Runs a job on a layout, and gives all that `trainer.bitwise` promises to keep."""

import hashlib
import os
import tempfile
from dataclasses import replace

import torch

from shardtrain.training.checkpointing import present_hash
from shardtrain.training.main import build_trainer
from support.ranks import on_ranks
from support.runs import request_for


def gpt(tokens):
    """Seven pieces. No size is a multiple of a vector's length."""
    return (
        f"data.path={tokens} data.seq_len=11 model.vocab_size=53 model.context_length=13 model.num_layers=2 "
        "model.num_heads=3 model.width=18 trainer.batch_size=14 trainer.micro_batch_size=2 "
        "optimizer.lr=0.01 lr_schedule.warmup_steps=2 clip.max_norm=0.7"
    )


def _course(request, steps, threads):
    torch.set_num_threads(threads)
    with build_trainer(request, torch.device("cpu")) as trainer:
        trainer.models.reference.course = trainer.course
        records = []
        while trainer.step < steps and len(records) < steps + 20:
            metrics = replace(trainer.attempt()[0], step_seconds=0).metrics()
            # As text, in which a NaN equals itself.
            records.append(repr(sorted(metrics.items())))
        assert trainer.step == steps
        weights = {
            n: hashlib.sha256(w.numpy()).digest() for n, w in trainer.optimizer.whole_weights().items()
        }
        validation = trainer.validate(9) if trainer.validation_data else None
        return records, validation, present_hash(trainer), weights


def course(job, layout="", steps=100, threads=1):
    """Each attempt, the validation, the state's hash and the weights, on all of which the ranks agree.

    BITWISE_STEPS shortens the sweep.
    """
    with tempfile.TemporaryDirectory() as folder:
        steps = min(steps, int(os.environ.get("BITWISE_STEPS", steps)))
        common = f"trainer.bitwise=true trainer.device=cpu trainer.steps={steps} trainer.eval_samples=9"
        words = f"{common} {job} {layout}".split()
        request = request_for(words, folder)
        results = on_ranks(request.dims.world_size, _course, request, steps, threads)
    weights = {}
    for *shared, own in results:
        assert shared == list(results[0][:3])
        assert all(weights.setdefault(name, digest) == digest for name, digest in own.items())
    return *results[0][:3], weights


def assert_same(found, expected, layout=""):
    for ours, theirs in zip(found[0], expected[0], strict=True):
        assert ours == theirs, layout
    assert found[1:] == expected[1:], layout
