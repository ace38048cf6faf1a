"""The Updater in one process: Lookahead, the order of batches, and optimizers that are not ours."""

import copy
import warnings
from functools import partial

import pytest
import torch

from shardtrain import ops
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.core.shard import Shard
from shardtrain.optim.adafactor import Adafactor
from shardtrain.optim.adamw import AdamW
from shardtrain.optim.sgd import SGD
from shardtrain.precision.updater import Updater

PATHS = [AdamW, torch.optim.AdamW, SGD, torch.optim.SGD]


def new_shard(name, rows=2):
    layout = Layout.whole(name, (2, 3)).rows(0, rows)
    master = layout.attach(torch.ones(rows, 3))
    return Shard(layout, master, torch.ones(rows, 3), master.half())


def setup(kind, k=0, rows=2, **options):
    shards = [new_shard(name, rows) for name in "ab"]
    updater = Updater(kind([shard.master for shard in shards], **{"lr": 0.1, **options}), k)
    updater.add(shards)
    return updater, shards


def step(updater, shards, times=1):
    for _ in range(times):
        for shard in shards:
            shard.grad.fill_(8)
        updater.step([shards], ops.GradScaling(1 / 8), lambda index: None)


def described(state):
    return {name: (Layout.of(tensor).shape, tensor.dtype) for name, tensor in state.items()}


def custom(rule):
    class Custom(torch.optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})

        def step(self):
            for group in self.param_groups:
                for param in group["params"]:
                    param.data = param.data - group["lr"] * rule(param.grad, self.state[param])

    return Custom


@pytest.mark.parametrize("kind", [SGD, torch.optim.SGD])
def test_lookahead_resumed_after_three_of_five_updates(kind):
    first, (old, _) = setup(kind, k=5)
    step(first, [old], 3)
    second, (new, _) = setup(kind, k=5)
    second.num_updates = first.num_updates
    new.master.copy_(old.master)
    for name, tensor in second.adopt(new, described(first.state(old))).items():
        tensor.copy_(first.state(old)[name])
    step(second, [new], 2)
    assert new.master.unique().item() == pytest.approx(0.75) and new.weights.unique().item() == 0.75


@pytest.mark.parametrize("kind", PATHS)
@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_loaded_weights_outlast_a_sync(kind, from_checkpoint):
    updater, shards = setup(kind, k=2, lr=0.0)
    for shard in shards:
        if from_checkpoint:  # One that was saved with Lookahead off.
            updater.adopt(shard, {k: v for k, v in described(updater.state(shard)).items() if k != "slow"})
        shard.master.fill_(5)
    if not from_checkpoint:
        updater.reset_slow(shards)
    step(updater, shards, 3)
    assert all((shard.master == 5).all() and (shard.weights == 5).all() for shard in shards)


@pytest.mark.parametrize("kind", PATHS)
def test_a_shard_with_no_gradient_only_syncs_and_does_so_before_any_gather(kind):
    updater, (busy, idle) = setup(kind, k=3, weight_decay=0.0)
    step(updater, [busy, idle])
    step(updater, [busy])
    assert idle.master.unique().item() == pytest.approx(0.9)
    seen = []

    def gather(index):
        seen.append((index, idle.weights[0, 0].item(), busy.weights[0, 0].item()))

    busy.grad.fill_(1)
    updater.step([[], [busy], []], ops.GradScaling(), gather)
    assert [index for index, _, _ in seen] == [0, 1, 2]
    assert (seen[0][1], seen[1][2]) == pytest.approx((0.95, 0.85), abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "fused"),
    [(AdamW, True), (torch.optim.AdamW, True), (partial(torch.optim.AdamW, maximize=True), False)],
)
def test_adamw_takes_one_pass_and_schedulers_are_content(kind, fused):
    updater, shards = setup(kind)
    twin = torch.nn.Parameter(torch.ones(2, 3))
    plain = torch.optim.AdamW([twin], **{k: updater.optimizer.defaults[k] for k in ("lr", "weight_decay")})
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (updater.optimizer, plain)]
    for _ in range(3):
        step(updater, shards)
        twin.grad = torch.full((2, 3), 1.0 if fused else -1.0)
        plain.step()
        with warnings.catch_warnings(action="error"):
            for scheduler in schedulers:
                scheduler.step()
    torch.testing.assert_close(shards[0].master, twin.data)
    assert shards[0].grad.unique().item() == (8 if fused else 1), "one pass never rewrites gradients"


@pytest.mark.parametrize("kind", PATHS)
def test_step_hooks_see_one_step_with_true_gradients(kind):
    updater, (a, b) = setup(kind, weight_decay=0.0)
    seen = []
    updater.optimizer.register_step_pre_hook(lambda *_: seen.append((a.master.grad.mean(), b.master.grad)))
    updater.optimizer.register_step_post_hook(lambda *_: seen.append(a.master.mean().item()))
    step(updater, [a])
    assert seen == [(1, None), pytest.approx(0.9)] and a.master.grad is None


def test_momentum_can_be_turned_on_after_state_was_allocated():
    updater, shards = setup(SGD)
    updater.optimizer.param_groups[0]["momentum"] = 0.5
    step(updater, shards, 2)
    assert shards[0].master.unique().item() == pytest.approx(0.75)


def test_a_subclass_keeps_its_own_step():
    class Twice(AdamW):
        def step(self):
            super().step()
            super().step()

    updater, shards = setup(Twice, weight_decay=0.0)
    step(updater, shards)
    assert shards[0].master.unique().item() == pytest.approx(0.8)


def test_state_is_allocated_by_add_and_follows_new_groups_and_load_state_dict():
    updater, shards = setup(Adafactor, k=2)
    assert len(updater.optimizer.state) == 2
    step(updater, shards)
    late = new_shard("late", rows=1)
    updater.optimizer.add_param_group({"params": [late.master], "lr": 0.0})
    updater.add([late])
    updater.optimizer.load_state_dict(copy.deepcopy(updater.optimizer.state_dict()))
    updater.optimizer.param_groups[1]["lr"] = 0.5
    step(updater, [late])
    shapes = {name: shape for name, (shape, _) in described(updater.state(late)).items()}
    assert shapes == {"step": (), "row_var": (2,), "col_var": (3,), "slow": (2, 3)}
    assert (late.master < 0.9).all()


@pytest.mark.parametrize(
    ("saved_by", "resumed_by"),
    [
        (AdamW, Adafactor),
        (torch.optim.SGD, AdamW),
        (AdamW, torch.optim.SGD),
        (Adafactor, torch.optim.RMSprop),
    ],
)
def test_state_of_another_optimizer_is_refused(saved_by, resumed_by):
    first, old = setup(saved_by)
    step(first, old)
    second, new = setup(resumed_by)
    with pytest.raises(Refusal, match=f"state of a is .* but {resumed_by.__name__} keeps"):
        second.adopt(new[0], described(first.state(old[0])))


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        (torch.optim.Adafactor, "optimizer=adafactor"),
        (torch.optim.Muon, "optimizer=muon"),
        (torch.optim.LBFGS, "optimizer=adamw"),
        (custom(lambda grad, state: grad / grad.norm()), "optimizer=lamb"),
        (custom(lambda grad, state: grad - grad.mean(0)), "Layout.sum"),
        (custom(lambda grad, state: grad / grad.norm(dim=-1, keepdim=True)), "Layout.sum"),
    ],
)
def test_an_optimizer_that_needs_whole_tensors_is_refused_only_on_shards(kind, advice):
    setup(kind)
    with pytest.raises(Refusal, match=f"not element-wise.*{advice}"):
        setup(kind, rows=1)


@pytest.mark.parametrize(
    "name", ["Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "RAdam", "RMSprop", "Rprop"]
)
def test_elementwise_torch_optimizers_are_accepted_on_shards(name):
    updater, shards = setup(getattr(torch.optim, name), rows=1)
    step(updater, shards, 2)
    twin = torch.nn.Parameter(torch.ones(1, 3))
    plain, twin.grad = getattr(torch.optim, name)([twin], lr=0.1), torch.ones(1, 3)
    plain.step()
    plain.step()
    assert torch.equal(shards[0].master, twin)
    assert {shape for shape, _ in described(updater.state(shards[0])).values()} == {(), (2, 3)}


def test_noise_is_not_mistaken_for_a_sum_and_the_trial_draws_none():
    before = torch.get_rng_state()
    setup(custom(lambda grad, state: grad + torch.randn_like(grad)), rows=1)
    assert torch.equal(torch.get_rng_state(), before)


def test_assigning_data_does_not_cut_a_master_from_its_bucket():
    updater, shards = setup(custom(lambda grad, state: grad.sign()), rows=1)
    bucket = shards[0].master.view(-1)
    step(updater, shards, 2)
    assert bucket.tolist() == pytest.approx([0.8] * 3)


@pytest.mark.parametrize("value", [[1.0], torch.ones(7)])
def test_state_that_cannot_be_sharded_is_refused(value):
    updater, shards = setup(custom(lambda grad, state: state.update(history=value) or grad), rows=1)
    step(updater, shards)
    with pytest.raises(Refusal, match="Custom keeps 'history' for a "):
        updater.state(shards[0])
