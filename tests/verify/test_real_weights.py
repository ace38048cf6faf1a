"""`verify` on trained weights, which magnify rounding as no random ones do. It downloads two models."""

import os
import subprocess
import sys

import pytest

from shardtrain.core.errors import ShardtrainError
from verify import planted

pytestmark = pytest.mark.real_weights

GPT2, PYTHIA = "distilbert/distilgpt2", "EleutherAI/pythia-70m"


@pytest.fixture(scope="module", autouse=True)
def downloaded():
    """In a process of its own, since the tests' processes are offline."""
    script = (
        "import sys, huggingface_hub\n"
        "for name in sys.argv[1:]:\n"
        "    huggingface_hub.snapshot_download(name, allow_patterns=['*.json', '*.txt', 'model.safetensors'])"
    )
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    subprocess.run([sys.executable, "-c", script, GPT2, PYTHIA], env=online, check=True)


@pytest.fixture
def job(tmp_path):
    text = tmp_path / "sums.txt"
    text.write_text("".join(f"Question: what is {n} plus 7?\nAnswer: It is {n + 7}.\n\n" for n in range(200)))
    sizes = "data.seq_len=32", "trainer.batch_size=2", "trainer.micro_batch_size=1", "trainer.device=cpu"
    return [f"data.path={text}", "optimizer=sgd", *sizes]


@pytest.mark.parametrize("layout", ["parallel.tp=1", "parallel.tp=2"])
@pytest.mark.parametrize("model", [GPT2, PYTHIA])
def test_a_sound_layout_passes_although_rounding_breaks_the_fixed_limits(model, layout, job, caplog):
    with caplog.at_level("INFO", "shardtrain"):
        assert planted.verify_with(planted.no_fault, [*job, f"model.pretrained={model}", layout]) == 0
    assert "The limits allow for rounding" in caplog.text


@pytest.mark.parametrize(
    ("model", "layout", "plant"),
    [
        (GPT2, "", planted.count_one_target_too_many),
        (GPT2, "parallel.pp=2", planted.count_the_tied_weight_twice),
        (PYTHIA, "", planted.count_one_target_too_many),
        (PYTHIA, "parallel.dp=2 parallel.zero=0", planted.skip_the_sum_over_replicas),
    ],
)
def test_a_planted_fault_is_caught(model, layout, plant, job):
    with pytest.raises(ShardtrainError, match="Mismatch at step 1: the gradient of"):
        planted.verify_with(plant, [*job, f"model.pretrained={model}", *layout.split()])
