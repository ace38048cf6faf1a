"""The families that people train most, on real ranks, against transformers' own loss and gradients."""

import pytest

from models.families.trial import try_family, write_tokens
from support.ranks import on_ranks

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 8,
}
_ONE_SHARED_HEAD = {"num_key_value_heads": 1, "tie_word_embeddings": True}
NAMED = {
    "llama": {"rope_parameters": _LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    **{kind: {} for kind in ("qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3", "olmo2")},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5},
}
WIDE_LAYOUTS = [
    "parallel.tp=4 parallel.sequence=true",
    "parallel.tp=2 parallel.pp=2 parallel.sequence=true trainer.recompute=true",
    "parallel.dp=2 parallel.tp=2 parallel.zero=3 trainer.offload=cpu trainer.offload_params=true",
    "parallel.dp=2 parallel.pp=2 parallel.zero=3 parallel.schedule=interleaved trainer.micro_batch_size=1",
    "parallel.dp=2 parallel.pp=2 parallel.zero=2 parallel.schedule=zero_bubble trainer.micro_batch_size=1",
    "parallel.dp=2 parallel.pp=2 parallel.zero=1 trainer.offload=disk trainer.micro_batch_size=1",
    "parallel.pp=4 trainer.micro_batch_size=1",
]


def all_results(root, cases):
    return {kind: try_family(root, kind, layouts, **options) for kind, layouts, options in cases}


def assert_exact(root, world_size, cases):
    write_tokens(root)
    found = on_ranks(world_size, all_results, root, cases)[0]
    for kind, layouts, _ in cases:
        assert not isinstance(found[kind], str), found[kind]
        for layout, result in zip(layouts, found[kind], strict=True):
            assert result.verdict == "exact", f"{kind}, {layout}: {result.detail}"
            # Phi-3 has one matrix for queries and keys, so ranks cannot share just its keys.
            if "tp" in layout and kind != "phi3":
                assert "heads" in result.split and "gathered" not in result.split, f"{kind}: {result.split}"


def test_tied_heads_and_fewer_key_value_heads_than_ranks(tmp_path):
    layouts = ["parallel.tp=2 parallel.sequence=true", "parallel.pp=2"]
    kinds = "gemma3_text", "phi3", "olmo2", "granite"
    cases = [(kind, layouts, NAMED[kind] | _ONE_SHARED_HEAD) for kind in kinds]
    cases += [("gpt2", layouts, {"tie_word_embeddings": False}), ("mixtral", layouts[:1], {})]
    assert_exact(tmp_path, 2, cases)


@pytest.mark.families
@pytest.mark.parametrize("kind", NAMED)
def test_every_schedule_and_stage(tmp_path, kind):
    assert_exact(tmp_path, 4, [(kind, WIDE_LAYOUTS, NAMED[kind] | _ONE_SHARED_HEAD)])


@pytest.mark.families
def test_compiled(tmp_path):
    layouts = [f"parallel.{axis} trainer.compile=true" for axis in ("tp=2 parallel.sequence=true", "pp=2")]
    assert_exact(tmp_path, 2, [("qwen3", layouts, _ONE_SHARED_HEAD)])
