"""The head and the loss as one operation, against autograd on full logits in float64."""

import logging
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from models.hf import tiny
from shardtrain import Layout, Objective, ops
from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import MicroBatch
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.layout import even_split
from shardtrain.core.mesh import Mesh
from shardtrain.parallel import fused_head
from shardtrain.parallel.fused_head import FusedHead
from shardtrain.parallel.output import Scorer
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
WEIGHTS = torch.randn(3, 7, generator=torch.Generator().manual_seed(1))


def edited(output):
    output.log_probs().mul_(3)
    return output.cross_entropy().mul_(2)


LOSSES = {
    "plain": lambda output: output.cross_entropy(),
    "scaled": lambda output: 0.25 * output.cross_entropy(),
    "edited in place": edited,
    "a weight for each token": lambda output: (WEIGHTS * output.log_probs()).sum() + output.cross_entropy(),
    "pairs": lambda output: -F.logsigmoid(output.log_probs().sum(1).diff()).sum(),
    "unused": lambda output: torch.zeros(()),
}
# What follows the head, the share that counts, a frozen weight, the loss, and a dry run that saw another.
CASES = [
    *product(AFTER_THE_HEAD, [1, 0.6, 0], [False, True], ["plain", "pairs"], [False]),
    *product(["capped"], [1, 0.6], [False], LOSSES, [False, True]),
]


class Squared(Objective):
    def loss(self, output, batch):
        return output.log_probs().square().sum(), {}


class Exact:
    def __init__(self, logits, tokens):
        self.log_probs = lambda: -F.cross_entropy(logits.transpose(1, 2), tokens, reduction="none")
        self.cross_entropy = lambda: -self.log_probs().sum()


def scoring(layer, vocabulary, tokens, fused=True):
    """The head, and a function from a forward pass and a loss to the value of that loss."""
    head, batch = FusedHead(layer, vocabulary, "cpu") if fused else None, {"targets": tokens}
    if head:
        layer.forward = partial(head.forward, layer.forward)

    def score(forward, loss_of=LOSSES["plain"]):
        scorer, micro = Scorer(vocabulary, head, Axis()), MicroBatch(batch, 1, 0)
        return scorer.score(
            forward, lambda out, _: (loss_of(out), {}), micro, batch, lambda x: x, FACTOR
        ).loss

    return head, score


def use_small_chunks():
    fused_head._FEWEST_ROWS, fused_head._CHUNK_LOGITS = 5, {"cpu": 1}


def loss_and_gradients(axis, after, share_counted, frozen, loss_of, expected_loss_of):
    """Of this rank's tokens, and what autograd gives for them."""
    torch.manual_seed(0)
    whole, x = (
        nn.Linear(8, VOCAB_SIZE).double(),
        torch.randn(3, 7, 8, dtype=torch.float64, requires_grad=True),
    )
    tokens = torch.randint(VOCAB_SIZE, (3, 7)).masked_fill(torch.rand(3, 7) >= share_counted, -100)
    expected = loss_of(Exact(after(whole(x)), tokens)) + 0 * whole(x).sum()
    (FACTOR * expected).backward()

    mine = even_split(VOCAB_SIZE, axis.size, axis.rank)
    layer, inputs = nn.Linear(8, len(mine)), x.detach().float().requires_grad_()
    layer.load_state_dict({name: value[mine] for name, value in whole.state_dict().items()})
    Layout.whole("head", whole.weight.shape).select(0, [mine]).attach(layer.weight).requires_grad_(not frozen)
    vocabulary = Vocabulary(axis, mine.start, VOCAB_SIZE)
    (head, score), weight_grad = scoring(layer, vocabulary, tokens), torch.zeros_like(layer.weight)
    head.sink = lambda parameter, gradient: gradient.write(weight_grad, add=True)

    def forward():
        logits = after(layer(inputs))
        assert logits.shape == (3, 7, len(mine)) and logits.untyped_storage().nbytes() == 4 * 3 * 7
        return logits

    with torch.no_grad():
        head.dry_run(partial(score, forward, expected_loss_of))
    loss = score(forward, loss_of)
    assert head.expects_plain_loss == (loss_of is LOSSES["plain"])
    (FACTOR * loss).backward()
    found = loss, axis.all_reduce(inputs.grad), weight_grad, layer.bias.grad
    wanted = expected, x.grad, whole.weight.grad[mine] * (not frozen), whole.bias.grad[mine]
    return [tensor.detach().double() for tensor in found], [tensor.detach().double() for tensor in wanted]


@pytest.mark.parametrize("tp", [1, 2])
def test_the_loss_and_every_gradient_match_autograd(tp):
    def compare():
        use_small_chunks()
        axis = Mesh.build(tp=tp).tensor
        for case in CASES:
            after, share_counted, frozen, loss, surprises = case
            losses = LOSSES[loss], LOSSES["plain" if surprises else loss]
            found, wanted = loss_and_gradients(axis, AFTER_THE_HEAD[after], share_counted, frozen, *losses)
            assert_close(found, wanted, atol=2e-5, rtol=1e-5, msg=lambda text: f"{case}: {text}")  # noqa: B023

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
    head, score = scoring(layer, Vocabulary(), tokens)
    with caplog.at_level(logging.INFO):
        head.dry_run(lambda: score(lambda: after(layer, x)))
    assert "computed in full" in caplog.text
    assert_close(score(lambda: after(layer, x)), expected)


def test_a_loss_that_first_reads_the_logits_after_the_dry_run_is_told_so():
    layer, x = nn.Linear(4, 6).requires_grad_(False), torch.randn(1, 3, 4)
    head, score = scoring(layer, Vocabulary(), torch.tensor([[0, 4, 2]]))
    head.dry_run(lambda: score(lambda: layer(x)))
    with pytest.raises(ShardtrainError, match=r"read output\.logits in every call"):
        score(lambda: layer(x), lambda output: output.logits.sum())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8])
def test_targets_of_any_integer_type_give_the_same_loss(dtype):
    logits, targets = torch.randn(5, 9), torch.tensor([8, 0, 3, 3, 1])
    expected = F.cross_entropy(logits, targets, reduction="sum")
    assert_close(Vocabulary().summed_loss(logits, targets.to(dtype)), expected)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([[-100, -1]], r"A target is -1\. Mark those that do not count with -100"),
        ([[1.0, 2.0]], "whole number"),
        ([[1, 8]], "token 8, but the model gives only 8 logits"),
        ([1, 2], r"targets of shape \[2\] the model gave logits of shape \[1, 2, 8\]"),
    ],
)
def test_targets_that_name_no_token_are_refused(targets, message):
    _, score = scoring(None, Vocabulary(size=8), torch.tensor(targets), fused=False)
    with pytest.raises(ShardtrainError, match=message):
        score(lambda: torch.zeros(1, 2, 4))


def test_many_chunks_under_every_zero_stage(tmp_path):
    layout = ["model.num_layers=1", "parallel.dp=2", "trainer.micro_batch_size=3"]
    request = request_for([*small_model(write_tokens(tmp_path)), *SGD, *layout])

    def run_all():
        use_small_chunks()
        return [train_here(request, 2) for request.config.parallel.zero in range(4)]

    for results in zip(*on_ranks(2, run_all), strict=True):
        assert_matches_plain(request, results, 2)


@pytest.mark.parametrize("objective", ["objective=causal_lm", f"objective._target_={__name__}.Squared"])
def test_no_allocation_comes_near_the_size_of_the_logits(objective, tmp_path):
    sizes = ["model.num_layers=1", "model.vocab_size=20000", "trainer.micro_batch_size=12"]
    request = request_for([*small_model(write_tokens(tmp_path)), *SGD, *sizes, objective])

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
                yield trainer.model.scorer.head.transform

    assert on_ranks(1, lambda: list(learnt()))[0] == [pytest.approx(ops.LogitTransform(1, 3)), (0.25, 0)]
