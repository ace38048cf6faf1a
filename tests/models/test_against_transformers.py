"""Our GPT-2 and Llama compute what transformers' do."""

import pytest
import torch

from models.hf.tiny import CONTEXT, fine_tuning, save_tiny, write_text
from support.runs import plain_model, request_for

CASES = {
    "gpt2": ("gpt2", {}),
    "llama": ("llama", {}),
    "llama, tied, in bf16 shards": (
        "llama",
        {"tie_word_embeddings": True, "num_key_value_heads": 4, "dtype": torch.bfloat16, "shard_size": "9KB"},
    ),
}


@pytest.fixture(scope="module", params=CASES)
def pair(request, tmp_path_factory):
    folder, (kind, options) = tmp_path_factory.mktemp("model"), CASES[request.param]
    theirs = save_tiny(folder, kind, **options)
    ours = plain_model(request_for(fine_tuning(folder, write_text(folder)))).eval()
    assert type(ours).__module__ == f"shardtrain.models.{kind}"
    return ours, theirs


def random_ids(length):
    return torch.randint(256, (3, length), generator=torch.Generator().manual_seed(length))


def test_logits(pair):
    ours, theirs = pair
    ids = random_ids(CONTEXT)
    torch.testing.assert_close(ours(ids), theirs(ids).logits, atol=1e-5, rtol=0)
