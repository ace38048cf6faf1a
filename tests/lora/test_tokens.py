"""Tokens that the base never learnt, and new ones, get rows that train."""

import pytest
import torch

from lora.adapters import IDS, Case, assert_exports_agree, check_layouts
from models.hf.tiny import run_in
from shardtrain.cli import resume
from shardtrain.core.layout import Layout
from shardtrain.lora.tokens import unlearnt
from shardtrain.training.main import build_trainer
from support.runs import request_for

# The text has the first two. The third is on the second of two tensor ranks.
TOKENS = [ord("o"), ord(" "), 200]
PP = "parallel.pp=2 trainer.micro_batch_size=1"


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Its embedding scales what it looks up, and its logits are capped."""
    return Case(tmp_path_factory.mktemp("tied"), "gemma2", trainable_token_indices=TOKENS)


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    rows = {"embed_tokens": TOKENS, "lm_head": TOKENS[1:]}
    return Case(tmp_path_factory.mktemp("untied"), "llama", trainable_token_indices=rows)


def test_rows_train_as_in_peft_on_each_kind_of_parallelism(tied, untied, tmp_path):
    layouts = [
        (tied, "parallel.tp=2 parallel.sequence=true"),
        (tied, f"{PP} parallel.schedule=zero_bubble"),
        (tied, "parallel.dp=2 parallel.zero=3"),
        (untied, "parallel.tp=2 parallel.sequence=true"),
        (untied, f"{PP} trainer.precision=bf16"),
        (untied, "parallel.cp=2"),
    ]
    check_layouts(layouts, tmp_path)


def test_the_head_stays_fused(tied):
    with build_trainer(request_for(tied.overrides), torch.device("cpu")) as trainer:
        trainer.attempt()
        assert trainer.model.scorer.head.transform is not None


def test_rows_resume_on_another_layout_and_are_in_both_exports(tied, tmp_path):
    run = run_in(tmp_path / "run", *tied.overrides, "parallel.tp=2", "trainer.steps=2")
    assert resume.main([str(run), "trainer.steps=3", "parallel.tp=1"]) == 0
    ids = torch.cat([IDS, torch.tensor([TOKENS])], dim=1)
    merged = assert_exports_agree(run, tied.base, ids=ids)
    torch.testing.assert_close(merged(ids).logits, tied.trained(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [300, 9000])
def test_a_token_is_unlearnt_if_its_row_is_nearly_anothers(size):
    """As in real models, all rows share a large mean, and the unused ones are close and not equal."""
    generator = torch.Generator().manual_seed(size)
    table = torch.randn(size, 32, generator=generator) + 5
    table[[2, size - 1]] = table[2] + 0.02 * torch.randn(2, 32, generator=generator)
    table[[4, 5]] = 1e-20
    table[7] = table[8] + 0.3 * torch.randn(32, generator=generator)
    assert unlearnt(Layout.whole("", table.shape), lambda part: part.take(table), [1, 2, 4, 7]) == [2, 4]
