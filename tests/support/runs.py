"""Small runs through the real config and engine, and the plain PyTorch loop that they must match."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from shardtrain.config.compose import composing
from shardtrain.config.parallel_dims import arrange
from shardtrain.core.layout import Layout
from shardtrain.run import builders
from shardtrain.run.request import Request, prepare_corpus
from shardtrain.training.main import build_trainer

TOLERANCES = {"fp32": (1e-5, 1e-4), "fp16": (1e-2, 1e-2), "bf16": (5e-2, 5e-2)}
VOCAB_SIZE, SEQ_LEN = 53, 12


def write_tokens(folder):
    """Each token mostly follows from the last, so that there is something to learn."""
    rng, tokens = np.random.default_rng(0), [0]
    for _ in range(6000):
        tokens.append((tokens[-1] * 7 + rng.integers(1, 4)) % VOCAB_SIZE)
    path = Path(folder) / "tokens.npy"
    np.save(path, np.array(tokens, np.uint16))
    return path


def small_model(tokens):
    return [
        f"data.path={tokens}",
        f"data.seq_len={SEQ_LEN}",
        "data.shuffle=false",
        "data.val_split=tail",
        f"model.vocab_size={VOCAB_SIZE}",
        "model.context_length=16",
        "model.num_layers=4",
        "model.num_heads=6",
        "model.width=24",
        "trainer.batch_size=12",
        "trainer.device=cpu",
        "trainer.eval_samples=17",
        "parallel.bucket_size=3000",
        "lr_schedule=constant",
        "lr_schedule.warmup_steps=2",
    ]


# SGD, because Adam would hide a wrong gradient scale. The norm starts above 0.8, so clipping acts.
SGD = [
    "optimizer=sgd",
    "optimizer.lr=0.1",
    "optimizer.momentum=0.5",
    "optimizer.weight_decay=0.01",
    "clip.max_norm=0.8",
]


def request_for(overrides, folder="."):
    with composing() as composer:
        config = composer.load(overrides)
    return Request(config, arrange(config, 0), prepare_corpus(config), Path(folder), os.getcwd())


def train_here(request, steps, device="cpu"):
    """On each rank: the records of the real updates, the validation loss, and the final masters."""
    with build_trainer(request, torch.empty(0, device=device).device) as trainer:
        records = []
        for _ in range(steps + 20):
            if trainer.step < steps:
                records.append(trainer.attempt()[0])
        weights = {name: weight.numpy() for name, weight in trainer.optimizer.whole_weights().items()}
        return (
            [record for record in records if not record.skipped],
            trainer.validate(request.config.trainer.eval_samples)["val_loss"],
            weights,
        )


def plain_model(request):
    model, source = builders.build_model(request)
    for name, parameter in model.named_parameters():
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(source(Layout.whole(name, parameter.shape))))
    return model


def train_plainly(request, steps):
    """With the settings of `small_model` and `SGD`. It shares only the model and its first weights."""
    model, tokens = plain_model(request), torch.from_numpy(np.load(request.config.data.path).astype(np.int64))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim < 2]},
    ]
    optimizer, size, curve = torch.optim.SGD(groups, momentum=0.5), request.config.trainer.batch_size, []

    def loss_of(samples):
        return F.cross_entropy(model(samples[:, :-1]).flatten(0, 1), samples[:, 1:].flatten())

    boundary = int(len(tokens) * 0.9)
    samples, held_out = (part.unfold(0, SEQ_LEN + 1, SEQ_LEN) for part in tokens.tensor_split([boundary]))
    for step in range(steps):
        for group in groups:
            group["lr"] = 0.1 * min((step + 1) / 2, 1)
        optimizer.zero_grad()
        loss = loss_of(samples[step * size : (step + 1) * size])
        loss.backward()
        curve.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.8).item()))
        optimizer.step()
    with torch.no_grad():
        val_loss = loss_of(held_out[torch.arange(17) * len(held_out) // 17]).item()
    return curve, val_loss, dict(model.named_parameters())


def assert_matches_plain(request, results, steps):
    curve, val_loss, weights = train_plainly(request, steps)
    loss_tolerance, norm_tolerance = TOLERANCES[request.config.trainer.precision]
    seen = {}
    for records, found_val_loss, found_weights in results:
        assert [record.loss for record in records] == pytest.approx([c[0] for c in curve], rel=loss_tolerance)
        assert [r.grad_norm for r in records] == pytest.approx([c[1] for c in curve], rel=norm_tolerance)
        assert found_val_loss == pytest.approx(val_loss, rel=loss_tolerance)
        for name, weight in found_weights.items():
            assert np.array_equal(seen.setdefault(name, weight), weight), f"copies of {name} differ"
    assert seen.keys() == weights.keys()
    for name, weight in weights.items():
        np.testing.assert_allclose(
            seen[name], weight.detach(), atol=norm_tolerance * 0.05, rtol=0, err_msg=name
        )
