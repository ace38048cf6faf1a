"""Models that read their layers' weights, or hold their experts, in unusual ways."""

import pytest
import transformers

from lora.qlora.plain import NF4
from lora.test_families import VISION
from models.families.tiny_models import save_tiny
from models.hf.tiny import fine_tuning, run_in, write_text
from shardtrain.cli import export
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


@pytest.mark.families
def test_a_vision_tower_is_exported_exact(tmp_path):
    auto, base = transformers.AutoModelForImageTextToText, tmp_path / "base"
    auto.from_config(transformers.AutoConfig.for_model("gemma3", **VISION["gemma3"])).save_pretrained(base)
    bytes_tokenizer().save(base)
    command = *fine_tuning(base, write_text(tmp_path)), "lora.rank=2", "lora.targets=q_proj", NF4
    assert export.main([str(run_in(tmp_path / "run", *command)), str(tmp_path / "merged")]) == 0
    before, after = (auto.from_pretrained(folder).state_dict() for folder in (base, tmp_path / "merged"))
    changed = [name for name in before if not before[name].equal(after[name])]
    assert changed == [name for name in before if "language_model" in name and name.endswith("proj.weight")]
