"""The head and the loss as one operation, against autograd on full logits in float64."""

import logging
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from models.hf import tiny
from shardtrain import Layout, ops
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.layout import even_split
from shardtrain.core.mesh import Mesh
from shardtrain.objectives.built_in import CausalLM
from shardtrain.parallel import fused_head
from shardtrain.parallel.fused_head import FusedHead, Targets
from shardtrain.parallel.tensor.loss import Vocabulary
from shardtrain.training.main import build_trainer
from support.ranks import on_ranks
from support.runs import SGD, assert_matches_plain, request_for, small_model, train_here, write_tokens

VOCAB_SIZE, FACTOR = 71, 0.3
AFTER_THE_HEAD = {
    "nothing": lambda logits: logits.float().contiguous(),
    "scaled": lambda logits: 3 * logits / 2,
    "capped": lambda logits: torch.tanh(logits / 1.5) * 1.5,
    "in place": lambda logits: logits.mul_(0.5).div_(0.1).tanh().mul(2),
}


def use_small_chunks():
    fused_head._FEWEST_ROWS, fused_head._CHUNK_LOGITS = 5, {"cpu": 1}


def loss_and_gradients(axis, after, share_counted, frozen):
    """Of this rank's tokens, and what autograd gives for them."""
    torch.manual_seed(0)
    whole, x = (
        nn.Linear(8, VOCAB_SIZE).double(),
        torch.randn(3, 7, 8, dtype=torch.float64, requires_grad=True),
    )
    tokens = torch.randint(VOCAB_SIZE, (3, 7)).masked_fill(torch.rand(3, 7) >= share_counted, -100)
    expected = F.cross_entropy(after(whole(x)).flatten(0, 1), tokens.flatten(), reduction="sum")
    (FACTOR * expected).backward()

    mine = even_split(VOCAB_SIZE, axis.size, axis.rank)
    layer, inputs = nn.Linear(8, len(mine)), x.detach().float().requires_grad_()
    layer.load_state_dict({name: value[mine] for name, value in whole.state_dict().items()})
    Layout.whole("head", whole.weight.shape).select(0, [mine]).attach(layer.weight).requires_grad_(not frozen)
    head, weight_grad = FusedHead(layer, Vocabulary(axis, mine.start), "cpu"), torch.zeros_like(layer.weight)
    head.sink = lambda parameter, gradient: gradient.write(weight_grad, add=True)
    head.rehearse(lambda: head.summed_loss(after(layer(inputs)), tokens))
    counted = None if share_counted == 1 else (tokens.flatten() >= 0).nonzero().flatten()
    with head.predicting(Targets(tokens, counted, FACTOR)):
        logits = after(layer(inputs))
    assert logits.shape == (3, 7, len(mine)) and logits.untyped_storage().nbytes() == 4
    loss = head.summed_loss(logits, tokens)
    (FACTOR * loss).backward()
    found = loss, axis.all_reduce(inputs.grad), weight_grad, layer.bias.grad
    wanted = expected, x.grad, whole.weight.grad[mine] * (not frozen), whole.bias.grad[mine]
    return [tensor.detach().double() for tensor in found], [tensor.detach().double() for tensor in wanted]


@pytest.mark.parametrize("tp", [1, 2])
def test_the_loss_and_every_gradient_match_autograd(tp):
    def compare():
        use_small_chunks()
        axis = Mesh.build(tp=tp).tensor
        for name, share_counted, frozen in product(AFTER_THE_HEAD, [1, 0.6, 0], [False, True]):
            found, wanted = loss_and_gradients(axis, AFTER_THE_HEAD[name], share_counted, frozen)
            assert_close(found, wanted, atol=1e-5, rtol=1e-5, msg=lambda text: f"{name}: {text}")  # noqa: B023

    on_ranks(tp, compare)


@pytest.mark.parametrize(
    "after",
    [
        lambda layer, x: layer(x) + 1,
        lambda layer, x: layer(x)[..., :5],
        lambda layer, x: layer(x) * torch.arange(6),
        lambda layer, x: 1 / layer(x),
        lambda layer, x: layer(x).tanh().tanh(),
        lambda layer, x: torch.cat([layer(x)]),
        lambda layer, x: [layer(2 * x), layer(x)][1],
    ],
)
def test_any_other_use_of_the_logits_gets_real_ones_and_says_so(after, caplog):
    layer, x, tokens = nn.Linear(4, 6), torch.randn(1, 3, 4), torch.tensor([[0, 4, 2]])
    expected = F.cross_entropy(after(layer, x)[0], tokens[0], reduction="sum")
    head = FusedHead(layer, Vocabulary(), "cpu")
    with caplog.at_level(logging.INFO):
        head.rehearse(lambda: head.summed_loss(after(layer, x), tokens))
    assert "computed in full" in caplog.text
    with head.predicting(Targets(tokens, None, 1.0)):
        assert_close(head.summed_loss(after(layer, x), tokens), expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8])
def test_targets_of_any_integer_type_give_the_same_loss(dtype):
    logits, targets = torch.randn(5, 9), torch.tensor([8, 0, 3, 3, 1])
    expected = F.cross_entropy(logits, targets, reduction="sum")
    assert_close(Vocabulary().summed_loss(logits, targets.to(dtype)), expected)


def test_targets_that_name_no_token_are_refused():
    objective, ids = CausalLM(), torch.zeros(1, 2, dtype=torch.int64)
    with pytest.raises(ShardtrainError, match=r"A target is -1\. Mark those that do not count with -100"):
        objective.prepare({"input_ids": ids, "targets": torch.tensor([[-100, -1]])}, [0])
    with pytest.raises(ShardtrainError, match="whole number"):
        Vocabulary().summed_loss(torch.zeros(2, 3), torch.ones(2))
    objective.split_vocabulary_size = 8
    batch = objective.prepare({"input_ids": ids, "targets": torch.tensor([[1, 8]])}, [0])
    with pytest.raises(ShardtrainError, match="token 8, but the model gives only 8 logits"):
        objective.score(torch.zeros(1, 2, 4), batch, 2)


def test_many_chunks_under_every_zero_stage(tmp_path):
    layout = ["model.num_layers=1", "parallel.dp=2", "trainer.micro_batch_size=3"]
    request = request_for([*small_model(write_tokens(tmp_path)), *SGD, *layout])

    def run_all():
        use_small_chunks()
        return [train_here(request, 2) for request.config.parallel.zero in range(4)]

    for results in zip(*on_ranks(2, run_all), strict=True):
        assert_matches_plain(request, results, 2)


def test_no_allocation_comes_near_the_size_of_the_logits(tmp_path):
    sizes = ["model.num_layers=1", "model.vocab_size=20000", "trainer.micro_batch_size=12"]
    request = request_for([*small_model(write_tokens(tmp_path)), *SGD, *sizes])

    def largest():
        use_small_chunks()
        with build_trainer(request, torch.device("cpu")) as trainer:
            with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
                trainer.attempt()
                trainer.validate(12)
            return max(event.self_cpu_memory_usage for event in profiler.events())

    assert on_ranks(1, largest)[0] < 0.2 * (12 * 12 * 20000 * 4)


def test_transformers_scaling_and_capping_are_learnt(tmp_path, monkeypatch):
    options = {"gemma2": {"final_logit_softcapping": 3.0, "head_dim": 6}, "granite": {"logits_scaling": 4.0}}
    requests, text = [], tiny.write_text(tmp_path)
    for kind, more in options.items():
        monkeypatch.setitem(tiny._SIZES, kind, tiny._LLAMA)
        tiny.save_tiny(tmp_path / kind, kind, **more)
        requests.append(
            request_for([f"model.pretrained={tmp_path / kind}", f"data.path={text}", "data.seq_len=12"])
        )

    def learnt():
        for request in requests:
            with build_trainer(request, torch.device("cpu")) as trainer:
                trainer.attempt()
                yield trainer.model.head._transform

    assert on_ranks(1, lambda: list(learnt()))[0] == [pytest.approx(ops.LogitTransform(1, 3)), (0.25, 0)]
