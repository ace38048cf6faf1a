import pytest

from config.test_config import load  # noqa: F401 (a fixture)


@pytest.mark.parametrize(
    ("overrides", "chosen"),
    [
        ("trainer.device=cuda trainer.precision=auto", "fused"),
        ("trainer.device=cuda trainer.precision=fp32", "exact"),
        ("trainer.device=cuda trainer.precision=bf16 trainer.bitwise=true", "exact"),
        ("trainer.device=cpu trainer.precision=bf16", "exact"),
    ],
)
def test_auto_is_fused_only_on_a_gpu_in_16_bits(overrides, chosen, load):  # noqa: F811
    assert load(f"trainer.attention_dropout=auto {overrides}").trainer.attention_dropout == chosen
