"""Our GPT-2 and Llama compute what transformers' do, with a cache and without."""

from itertools import islice

import pytest
import torch

from models.hf.tiny import CONTEXT, fine_tuning, save_tiny, write_text
from shardtrain.inference.generation import Sampling, generate
from shardtrain.models.attention import KeyValues
from shardtrain.models.specs import BuiltInSpec, ModelSpec
from support.runs import plain_model, request_for

CASES = {
    "gpt2": ("gpt2", {}),
    "llama": ("llama", {}),
    "llama, tied, in bf16 shards": (
        "llama",
        {"tie_word_embeddings": True, "num_key_value_heads": 4, "dtype": torch.bfloat16, "shard_size": "9KB"},
    ),
}
GREEDY = Sampling(0, None, 0, 256)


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


def test_a_cache_takes_pieces_of_any_length(pair):
    (ours, theirs), ids, caches = pair, random_ids(20), [KeyValues(), KeyValues()]
    logits = torch.cat([ours(piece, caches) for piece in ids.split([7, 1, 1, 5, 6], dim=1)], dim=1)
    torch.testing.assert_close(logits, theirs(ids).logits, atol=1e-5, rtol=0)


def test_generation_reads_each_token_once_and_then_slides(pair):
    expected = random_ids(CONTEXT - 6)[0].tolist()
    prompt = list(expected)
    for _ in range(10):
        expected.append(int(pair[1](torch.tensor([expected[-CONTEXT:]])).logits[0, -1].argmax()))
    for spec, model in zip((BuiltInSpec("", 2, 4, 24, CONTEXT), ModelSpec()), pair, strict=True):
        lengths = []
        with model.register_forward_pre_hook(lambda _, args, seen=lengths: seen.append(args[0].size(1))):
            assert prompt + list(islice(generate(spec, model, prompt, CONTEXT, GREEDY), 10)) == expected
        assert lengths == [CONTEXT - 6, *[1] * 6, *[CONTEXT] * 3]


class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.tensor([1.0, 2, 4, 8, 99]).log())

    def forward(self, input_ids):
        return self.logits.expand(1, input_ids.size(1), -1)


@pytest.mark.parametrize(
    ("temperature", "top_k", "odds"),
    [(1, None, [1, 2, 4, 8]), (0.5, 2, [0, 0, 16, 64]), (1e-320, 50, [0, 0, 0, 1])],
)
def test_draws_follow_the_logits_of_real_tokens(temperature, top_k, odds):
    drawn = list(islice(generate(ModelSpec(), Constant(), [0], 4, Sampling(temperature, top_k, 1, 4)), 1500))
    shares = [drawn.count(token) / len(drawn) for token in range(5)]
    assert shares == pytest.approx([*(odd / sum(odds) for odd in odds), 0], abs=0.04)
