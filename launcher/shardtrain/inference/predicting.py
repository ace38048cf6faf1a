"""What each rank of `shardtrain predict` does."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np
import torch

from shardtrain.core.batches.batch import MicroBatch
from shardtrain.core.io.progress import activity
from shardtrain.core.mesh import Mesh
from shardtrain.core.rank import Rank
from shardtrain.data.examples import Example, ExampleBuilder
from shardtrain.data.sample.rows import Shape, collated, rows_of
from shardtrain.inference.loading import load, load_generator
from shardtrain.inference.prediction_file import PredictionFile
from shardtrain.inference.questionnaire import Questionnaire
from shardtrain.ops.overrides import faster_cpu_kernels
from shardtrain.precision.options import PRECISIONS
from shardtrain.run import builders
from shardtrain.run.request import Request
from shardtrain.training.forward import Forward
from shardtrain.training.generator import in_passes
from shardtrain.training.sharding import build_mesh, select_kernels

log = logging.getLogger(__name__)

Place = tuple[int, int]
"""A record's number in the file, and a sequence's within the record."""
Runner = Callable[[dict[Place, Example]], dict[Place, Any]]
"""Every rank gives it the same sequences, and gets the model's outputs for its own share of them."""


def predict_rank(payload: tuple[Request, tuple[Questionnaire, PredictionFile, int]], rank: Rank) -> float:
    """Returns the seconds that it took once the model was loaded."""
    request, (asked, out, total) = payload
    config, mesh, task = request.config, build_mesh(request), asked.task
    select_kernels(request, rank.device)
    with ExitStack() as stack:
        done, append = stack.enter_context(out.appending()) if mesh.world.rank == 0 else (0, None)
        if done := mesh.world.all_gather_objects(done)[0]:
            log.info(f"Going on after the {done:,} lines that {out.path} has.")
        run = (_writer if task.head == "causal_lm" else _reader)(request, asked, mesh, rank)
        dtype = getattr(torch, PRECISIONS[config.trainer.precision])
        stack.enter_context(faster_cpu_kernels(dtype, rank.device))
        advance, started = stack.enter_context(activity("Predicting", total - done)), time.perf_counter()
        records = islice(enumerate(asked.records()), done, None)
        while chunk := dict(islice(records, config.generation.batch_size * mesh.samples.size)):
            by_record = {number: asked.sequences(record) for number, record in chunk.items()}
            own = run(
                {(n, i): each for n, sequences in by_record.items() for i, each in enumerate(sequences)}
            )
            outputs = {
                place: value for part in mesh.world.all_gather_objects(own) for place, value in part.items()
            }
            if append:
                lines = []
                for number, record in chunk.items():
                    found = [outputs[number, index] for index in range(len(by_record[number]))]
                    made = task.prediction(record, asked.tokenizer, found) if found else {"prediction": None}
                    lines.append({**record, **made})
                append(lines)
            advance(len(chunk))
        asked.source.content.check_unchanged()
        return time.perf_counter() - started


def _writer(request: Request, asked: Questionnaire, mesh: Mesh, rank: Rank) -> Runner:
    generator = load_generator(request, asked.tokenizer, mesh, rank.device, rank.heartbeat)

    def run(sequences: dict[Place, Example]) -> dict[Place, Any]:
        own = list(sequences)[mesh.samples.rank :: mesh.samples.size]
        prompts = [sequences[place]["input_ids"].tolist() for place in own]
        completions = generator.complete(prompts, [number for number, _ in own], request.config.generation)
        return dict(zip(own, map(np.array, completions), strict=True))

    return run


def _reader(request: Request, asked: Questionnaire, mesh: Mesh, rank: Rank) -> Runner:
    with activity("Building the model"):
        frozen = load(request, *builders.build_model(request), mesh, rank.device)
    forward = Forward(frozen.model, asked.task, frozen.store, request.config.seed, rank.heartbeat)
    ranks, multiple = mesh.samples, mesh.tensor.size if frozen.model.splits_sequence else 1
    # The task's own `collate` would look for its labels.
    padder = ExampleBuilder()
    padder.model = asked.task.model

    def run(sequences: dict[Place, Example]) -> dict[Place, Any]:
        lengths, outputs = {place: len(each["input_ids"]) for place, each in sequences.items()}, {}
        passes = list(in_passes(sorted(lengths, key=lengths.__getitem__), lengths.__getitem__))
        # A rank with nothing left repeats the last pass, because the others may need its shards.
        for at in range(0, len(passes), ranks.size):
            places = passes[min(at + ranks.rank, len(passes) - 1)]
            examples = [sequences[place] for place in places]
            shape = Shape(False, len(places), None, multiple)
            batch = collated(padder, examples, rows_of(padder, examples), shape, lengths[places[-1]])
            logits = forward.read(MicroBatch(batch, 0, 0), lambda output, _: output.logits.float().cpu())
            for place, row in zip(places, logits.numpy(), strict=True) if logits is not None else ():
                outputs[place] = row[: lengths[place]] if row.ndim > 1 else row
        return outputs

    return run
