"""Whatever transformers renames, merges or splits on the way in is put back on the way out."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from models.families.tiny_models import CAUSAL_TYPES, save_tiny
from shardtrain.models.hf.model import build
from shardtrain.models.hf.weights.stored_names import origins


@pytest.mark.layouts
@pytest.mark.parametrize("kind", [kind for kind in CAUSAL_TYPES if get_checkpoint_conversion_mapping(kind)])
def test_every_stored_tensor_comes_back(tmp_path, kind):
    try:
        state = save_tiny(tmp_path, kind).state_dict()
    except Exception as error:
        pytest.skip(f"no tiny {kind} can be made: {error}")
    stored, model = (
        load_file(tmp_path / "model.safetensors"),
        build((tmp_path / "config.json").read_text(), 0.0),
    )
    found = origins(model, {}, stored)
    assert {name for origin in found.values() for name in origin.names} >= dict(
        model.named_parameters()
    ).keys()
    made = {}
    for origin in set(found.values()):
        made |= origin.convert({name: state[name] for name in origin.names})
    assert [key for key in found if key not in made or not torch.equal(made[key], stored[key])] == []


@pytest.mark.parametrize("kind", ["mixtral", "qwen2", "gpt_neox", "bert"])
def test_a_model_with_no_stored_names_gets_those_of_save_pretrained(tmp_path, kind):
    state = save_tiny(tmp_path, kind).state_dict()
    found, made = origins(build((tmp_path / "config.json").read_text(), 0.0), {}, ()), {}
    for origin in set(found.values()):
        made |= origin.convert({name: state[name] for name in origin.names})
    torch.testing.assert_close(made, load_file(tmp_path / "model.safetensors"), atol=0, rtol=0)
