"""Models that read their layers' weights, or hold their experts, in unusual ways."""

import pytest

from lora.qlora.plain import NF4
from models.families.tiny_models import save_tiny
from models.hf.tiny import fine_tuning, write_text
from shardtrain.data.text.vocabularies import bytes_tokenizer
from shardtrain.verify.reference import PlainProcess
from support.runs import request_for, train_here

KINDS = "mamba mamba2 jamba falcon bloom opt gpt_neox phi3 gemma3_text llama4_text granitemoe dbrx jetmoe"


@pytest.mark.families
@pytest.mark.parametrize("kind", KINDS.split())
def test_a_step_is_that_of_the_plain_model_with_dequantized_weights(kind, tmp_path):
    save_tiny(base := tmp_path / "base", kind)
    bytes_tokenizer().save(base)
    command = [*fine_tuning(base, write_text(tmp_path)), "lora.rank=2", "parallel.zero=3"]
    plain = PlainProcess(request_for([*command, NF4]))
    loss, gradients = plain.loss_and_gradients(plain.batch(0), 0)
    (record,), _, unpacked = train_here(request_for([*command, NF4]), 1)
    assert (record.loss, record.grad_norm) == pytest.approx((loss, plain.norm(gradients)), rel=1e-4)
    sizes = {name: parameter.numel() for name, parameter in plain.parameters.items() if "layers." in name}
    left = {name: size for name, size in sizes.items() if name in unpacked and "lora_" not in name}
    assert sum(left.values()) <= 0.2 * sum(sizes.values()), max(left, key=left.get)
