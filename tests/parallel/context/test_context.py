"""Context parallelism gives what each record gives alone, and keeps only its own part of the activations."""

import random

import pytest
import torch

from models.hf.tiny import fine_tuning, plain_sgd, save_tiny, write_text
from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import MicroBatch
from shardtrain.core.batches.documents import Documents
from shardtrain.core.errors import Refusal
from shardtrain.models.document_attention import attend_within
from shardtrain.parallel.context.positions import own_part
from support.ranks import on_ranks
from support.runs import request_for, train_here
from training.test_records import BUILT_IN, LLAMA, OWN, ask, check_layouts  # noqa: F401 (a fixture)


def row_of(lengths):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    entries = {"token_positions": positions, "targets": torch.arange(positions.numel())[None]}
    return MicroBatch(entries, positions.numel(), 0)


def test_attention_against_a_plain_mask_in_float64():
    def check_all():
        axis, rng = Axis.of(torch.distributed.group.WORLD), random.Random(0)
        for _ in range(25):
            torch.manual_seed(0)
            lengths = [rng.randint(1, 14) for _ in range(rng.randint(1, 3))]
            window, total = rng.choice([None, 1, 4]), sum(lengths)
            q, k, v, grad = (torch.randn(1, heads, total, 4, dtype=torch.float64) for heads in (4, 2, 2, 4))
            ids, ages = (
                torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)),
                torch.arange(total),
            )
            ages = ages[:, None] - ages
            seen = (ids[:, None] == ids) & (ages >= 0) & (ages < (window or total))
            keys, values = (x.requires_grad_().repeat_interleave(2, 1) for x in (k, v))
            expected = (q.requires_grad_() @ keys.mT / 2).masked_fill(~seen, -torch.inf).softmax(-1) @ values
            expected.backward(grad)

            entries = own_part(row_of(lengths), axis).entries
            places, is_real = entries["targets"][0].clamp(min=0), entries["targets"][0] >= 0
            own = [x.detach()[:, :, places].requires_grad_() for x in (q, k, v)]
            found = attend_within(entries["documents"], *own, window=window).transpose(1, 2)
            found.backward(grad[:, :, places] * is_real[:, None])
            pairs = [
                (found, expected),
                *((mine.grad, x.grad) for mine, x in zip(own, (q, k, v), strict=True)),
            ]
            for ours, theirs in pairs:
                torch.testing.assert_close(ours[:, :, is_real], theirs[:, :, places[is_real]])

    on_ranks(3, check_all)


@pytest.mark.parametrize("cp", [2, 3, 4])
def test_ranks_get_equal_causal_work_and_every_position_once(cp):
    parts = [own_part(row_of([24 * cp]), Axis(cp, rank)).entries["token_positions"] for rank in range(cp)]
    assert len({int(part.sum()) for part in parts}) == 1
    assert torch.cat(parts, 1).sort().values[0].tolist() == list(range(24 * cp))


def test_only_a_ranks_own_keys_are_kept_for_the_backward_pass():
    def kept_bytes(axis):
        documents, saved = own_part(row_of([512]), axis).entries.get("documents"), []
        q, k, v = (torch.randn(1, 2, 512 // axis.size, 16, requires_grad=True) for _ in range(3))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            attend_within(documents or Documents.of(torch.arange(512)), q, k, v)
        return sum(storage.nbytes() for storage in {x.untyped_storage() for x in saved})

    split = on_ranks(4, lambda: kept_bytes(Axis.of(torch.distributed.group.WORLD)))
    assert max(split) < 0.3 * kept_bytes(Axis())


@pytest.mark.parametrize(("model", "pack"), [(BUILT_IN, True), (LLAMA, False)], ids=["gpt2", "llama"])
def test_records_with_masked_prompts_and_more_ranks_than_key_value_heads(ask, model, pack):  # noqa: F811
    """With one padded record a pass, a rank often has no counted token."""
    layouts = [
        "parallel.cp=4 parallel.zero=3 trainer.recompute=true",
        "parallel.cp=4 data.pad=true trainer.micro_batch_size=1",
        "parallel.cp=2 parallel.pp=2 parallel.schedule=zero_bubble",
        "parallel.cp=2 parallel.tp=2 parallel.sequence=true",
    ]
    check_layouts(ask, f"{model} data.pack={pack}", layouts[1::2] if pack else layouts[::2], pack, ranks=4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (
            "qwen2",
            {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1, "attention_dropout": 0},
        ),
        ("gemma2", {}),
    ],
)
def test_transformers_models_with_windows_and_soft_caps(tmp_path, kind, options):
    plain, text = save_tiny(tmp_path, kind, **options), write_text(tmp_path)
    plain.set_attn_implementation("eager")
    request = request_for([*fine_tuning(tmp_path, text), "parallel.cp=4"])
    records = on_ranks(4, train_here, request, 3)[0][0]
    assert [record.loss for record in records] == pytest.approx(plain_sgd(plain, text, 3), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("mamba", {}, "do not meet in causal attention alone"),
        ("bloom", {}, "do not meet in causal attention alone"),
        ("opt", {"layerdrop": 0.1}, "skips layers at random"),
    ],
)
def test_models_that_cannot_be_split_are_refused(tmp_path, kind, options, message):
    save_tiny(tmp_path, kind, **options)
    request = request_for([*fine_tuning(tmp_path, write_text(tmp_path)), "parallel.cp=2"])
    with pytest.raises(Refusal, match=message):
        request.model.check_context(12)


def test_the_users_own_model_and_an_objective_that_needs_rows_are_refused(ask):  # noqa: F811
    with pytest.raises(Refusal, match="another kind of model or data"):
        ask(f"{OWN} parallel.cp=2")
    request = ask(f"{LLAMA} parallel.cp=2 objective._target_=training.test_records.ByRows")
    with pytest.raises(AssertionError, match="ByRows may need whole rows"):
        on_ranks(2, train_here, request, 1)
