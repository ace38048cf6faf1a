"""With dropout on, the layout still changes nothing."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from models.hf.tiny import fine_tuning, save_tiny, write_text
from shardtrain.core.errors import Refusal
from shardtrain.core.rank import Rank
from shardtrain.data.sample.places import token_places
from shardtrain.dropout import Masks, guessing
from shardtrain.parallel import split_check
from shardtrain.verify.compare import verify_rank
from shardtrain.verify.findings import TOLERANCES
from support.ranks import on_ranks
from support.runs import SGD, request_for, small_model, train_here, write_tokens
from tasks import tiny as encoders
from training.test_records import BUILT_IN, LLAMA, ask  # noqa: F401 (a fixture)

CPU = torch.device("cpu")
LAYOUTS = [
    "parallel.dp=2 parallel.zero=3 trainer.micro_batch_size=1 trainer.recompute=true",
    "parallel.tp=2 parallel.sequence=true",
    "parallel.pp=2 parallel.schedule=zero_bubble trainer.recompute=true",
    "parallel.cp=2",
]


def assert_same_on_layouts(request_with, layouts):
    requests = list(map(request_with, layouts))
    expected, without = (
        train_here(request_with(one), 2)[0] for one in ("", "model.dropout=0 lora.dropout=0")
    )
    assert expected[1].grad_norm != pytest.approx(without[1].grad_norm, rel=1e-3)
    results = on_ranks(2, lambda: [train_here(request, 2)[0] for request in requests])[0]
    for layout, found in zip(layouts, results, strict=True):
        assert [r.loss for r in found] == pytest.approx([r.loss for r in expected], rel=1e-5), layout
        assert [r.grad_norm for r in found] == pytest.approx([r.grad_norm for r in expected], rel=1e-4), (
            layout
        )


@pytest.mark.parametrize(
    "job",
    [
        f"{BUILT_IN} data.pack=true",
        f"{LLAMA} model.num_kv_heads=1 model.mlp_width=17 lora.rank=2 lora.dropout=0.3",
    ],
    ids=["packed_gpt2", "llama_with_lora"],
)
def test_built_in_models(ask, job):  # noqa: F811
    layouts = [*LAYOUTS, "parallel.tp=2 data.pad=true"]
    assert_same_on_layouts(lambda layout: ask(f"{job} model.dropout=0.2 {layout}"), layouts)


@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        ("opt", [LAYOUTS[0], "parallel.tp=2", *LAYOUTS[2:]]),
        pytest.param("gemma2", LAYOUTS, marks=pytest.mark.families),
        pytest.param("qwen2", LAYOUTS, marks=pytest.mark.families),
        pytest.param("bloom", [LAYOUTS[0], "parallel.tp=2", LAYOUTS[2]], marks=pytest.mark.families),
    ],
)
def test_transformers_models(tmp_path, kind, layouts):
    """OPT drops flattened tensors, Gemma 2 has its own attention, and BLOOM merges samples with heads."""
    save_tiny(tmp_path, kind)
    job = [*fine_tuning(tmp_path, write_text(tmp_path)), "model.dropout=0.2"]
    assert_same_on_layouts(lambda layout: request_for([*job, *layout.split()]), layouts)


@pytest.mark.parametrize(
    ("kind", "lora", "layouts"),
    [
        ("deepseek_v3", "lora.rank=2 lora.dropout=0.2", ["parallel.tp=2", "parallel.cp=2"]),
        ("xglm", "", ["parallel.tp=2"]),
    ],
)
def test_tensors_whose_shapes_mislead(tmp_path, kind, lora, layouts):
    """An input in DeepSeek looks like attention weights, and a lone head in XGLM like features."""
    save_tiny(tmp_path, kind)
    job = [*fine_tuning(tmp_path, write_text(tmp_path)), "model.dropout=0.2", *lora.split()]
    assert_same_on_layouts(lambda layout: request_for([*job, *layout.split()]), layouts)


@pytest.mark.parametrize(
    "kind",
    ["deberta3", *(pytest.param(k, marks=pytest.mark.families) for k in encoders.KINDS if k != "deberta3")],
)
def test_classifiers_whose_rows_are_padded_to_the_longest_of_a_micro_batch(tmp_path, kind):
    """DeBERTa and its adapters also drop from a table of relative positions, which belongs to no sample."""
    auto = "AutoModelForCausalLM" if kind in ("gpt2", "llama") else "AutoModelForMaskedLM"
    data = encoders.write_csv(tmp_path / "data.csv", encoders.records(40))
    job = [*encoders.plain_sgd(encoders.save_tiny(tmp_path / "model", kind, auto), data), "model.dropout=0.2"]
    job += "objective=classification", "data.text_field=text", "data.label_field=label"
    job += "lora.rank=2", "lora.dropout=0.3"
    assert_same_on_layouts(lambda layout: request_for([*job, *layout.split()]), [LAYOUTS[0], "parallel.tp=2"])


class Sites(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x):
        return [mask for block in (*self.blocks, self.blocks[0]) for mask in block(x)]


class Block(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        return F.dropout(x, 0.25), nn.Dropout(0.25)(x)


def masks_of(numbers, seed=0):
    model, masks = Sites(), Masks(seed)
    masks.name_blocks(model, None)
    with masks.drawing(token_places((len(numbers), 64), numbers), 0, CPU):
        return torch.stack(model(torch.ones(len(numbers), 64, 96)))


def test_masks_have_the_rate_and_are_independent_along_every_axis():
    masks = masks_of([0, 1, 2**32, 2**32 + 1])  # [site, sample, position, feature]
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert masks.mean().item() == pytest.approx(1, abs=0.006)
    noise = (masks - 1) * 3**0.5
    others = [noise.roll(shift, dim) for dim in range(4) for shift in (1, 2)]
    for other in (
        *others,
        noise.roll((1, 1), (2, 3)),
        (masks_of([0, 1, 2**32, 2**32 + 1], seed=1) - 1) * 3**0.5,
    ):
        assert abs((noise * other).mean()) < 4 * noise.numel() ** -0.5
    assert torch.equal(masks[:, 1], masks_of([7, 1])[:, 1])


def test_attention_is_the_formula_with_some_weights_dropped():
    """With the identity as values, the output is the dropped weights themselves."""
    q, k = torch.randn(2, 4, 32, 32, dtype=torch.float64), torch.randn(2, 2, 32, 32, dtype=torch.float64)
    v = torch.eye(32, dtype=torch.float64).expand(2, 2, -1, -1)
    weights = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.1, enable_gqa=True)
    with Masks(0).drawing(token_places((2, 32), [0, 1]), 0, CPU):
        dropped = F.scaled_dot_product_attention(q, k, v, None, 0.25, True, scale=0.1, enable_gqa=True)
    kept = dropped != 0
    torch.testing.assert_close(dropped, weights * kept / 0.75)
    assert kept.sum() / (weights != 0).sum() == pytest.approx(0.75, abs=0.03)
    assert len({tuple(head.flatten().tolist()) for head in kept.flatten(0, 1)}) == 8
    assert F.dropout is torch.nn.functional.dropout and F.dropout.__module__ == "torch.nn.functional"


def test_verify_keeps_dropout_on_and_notices_masks_that_follow_the_layout(tmp_path):
    job = [*small_model(write_tokens(tmp_path)), *SGD, "model.dropout=0.1", "trainer.micro_batch_size=3"]

    def mismatches():
        def verified(*overrides):
            (findings,) = verify_rank((request_for([*job, *overrides]), 1), Rank(CPU))
            return findings.mismatches(TOLERANCES["fp32"])

        sound, drawing = verified(), Masks.drawing
        Masks.drawing = lambda self, places, *rest: drawing(
            self, places._replace(samples=places.records), *rest
        )
        return sound, verified()

    ((sound, by_row),) = on_ranks(1, mismatches)
    assert not sound and by_row


def test_torchs_generators_draw_where_that_is_asked_for(tmp_path):
    job = [*small_model(write_tokens(tmp_path)), *SGD, "model.dropout=0.3", "trainer.attention_dropout=fused"]
    one, again, other = (
        train_here(request_for([*job, f"trainer.micro_batch_size={n}"]), 1)[0][0] for n in (3, 3, 6)
    )
    assert one.grad_norm == again.grad_norm != pytest.approx(other.grad_norm, rel=1e-4)


def test_start_up_notices_masks_that_follow_the_layout(tmp_path):
    """The guesses are made to go wrong: by rank, and then by the number of rows."""
    save_tiny(tmp_path, "opt")
    job = [*fine_tuning(tmp_path, write_text(tmp_path)), "lora.rank=2", "lora.dropout=0.2"]
    by_tensor, by_data = (request_for([*job, f"parallel.{axis}=2"]) for axis in ("tp", "dp"))

    def messages():
        site = guessing.at_next_site
        guessing.at_next_site = lambda scope, x, keys, first, rate: site(scope, x, keys, 0, rate)
        with pytest.raises(Refusal) as refusal:
            train_here(by_tensor, 0)
        guessing.at_next_site = lambda scope, x, keys, *rest: site(scope, x, keys + len(keys), *rest)
        with patch.object(split_check.log, "warning") as warning:
            train_here(by_data, 0)
        return str(refusal.value), warning.call_args.args[0]

    refusal, warning = on_ranks(2, messages)[0]
    assert "parallel.tp=2 would not train OPT" in refusal and "no dropout" in refusal
    assert "depends on the samples beside it" in warning
