"""A Llama that transformers runs is forecast as the built-in one of the same shape is."""

import json

import pytest

SIZES = {
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 16384,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 1024,
}
# With no weights to read, any other range sends a Llama through transformers.
RANGES = 0.02, 0.03
JOB = "data.tokenizer=bytes data.seq_len=1024 trainer.batch_size=8 trainer.precision=bf16"


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("llama") for _ in RANGES]
    for folder, deviation in zip(folders, RANGES, strict=True):
        config = SIZES | {"model_type": "llama", "initializer_range": deviation}
        (folder / "config.json").write_text(json.dumps(config))
    return folders


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.dp=2 parallel.zero=3",
        "parallel.tp=2",
        "parallel.tp=2 parallel.sequence=true",
        "parallel.tp=2 parallel.sequence=true parallel.pp=2 trainer.recompute=true",
        "parallel.pp=2",
        "parallel.cp=2",
    ],
)
def test_both_llamas_get_nearly_the_same_forecast(forecast_of, llamas, layout):
    job = f"{JOB} trainer.device=cuda trainer.micro_batch_size=2 {layout}".split()
    ours, theirs = (forecast_of([f"model.pretrained={folder}", *job]) for folder in llamas)
    assert ours.config.model._target_ != theirs.config.model._target_
    activations = [[rank.usage["device", "activations"] for rank in one.memory] for one in (ours, theirs)]
    assert (ours.model.unknown, theirs.model.unknown) == (None, None)
    assert all(own * 0.95 < other < 1.05 * own for own, other in zip(*activations, strict=True))
    assert [m.reported for m in theirs.memory] == pytest.approx([m.reported for m in ours.memory], rel=0.2)
    for own, other in zip(ours.sent, theirs.sent, strict=True):
        assert other == pytest.approx(own, rel=0.05)
