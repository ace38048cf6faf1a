"""MixedPrecisionOptimizer in a user's own loop, against plain PyTorch."""

import copy
import io
import math
import random
import re
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardtrain import LossScaler, MixedPrecisionOptimizer
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.optim.adafactor import Adafactor
from shardtrain.optim.adamw import AdamW
from support.ranks import on_ranks
from support.user_models import Irregular, Vectors


def wrap(model, lr=1.0, kind=torch.optim.SGD, **options):
    return MixedPrecisionOptimizer(model, kind(model.parameters(), lr=lr), **options)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def batch(seed, width=5):
    return torch.randn(4, width, generator=torch.Generator().manual_seed(seed))


def take_step(optimizer, loss):
    optimizer.backward(loss)
    return optimizer.step()


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_an_irregular_model_matches_plain_pytorch_under_every_policy(world_size):
    def loss_of(model, step, micro, rank):
        return model(batch(step * 100 + micro * 10 + rank, 6), detour=(step + micro + rank) % 3 == 1) / 2

    def train_all():
        results, rank = [], dist.get_rank()
        for zero, offload, bucket_size, style in product(range(4), ["none", "cpu"], [1, 50], range(3)):
            torch.manual_seed(rank)  # Replicas must start from rank 0's weights.
            model = Irregular()
            options = {"zero": zero, "offload": offload, "bucket_size": bucket_size, "max_norm": 0.3}
            inner = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9, weight_decay=0.1)
            optimizer = MixedPrecisionOptimizer(model, inner, process_group=dist.group.WORLD, **options)
            for step in range(3):
                for micro in range(2):
                    with optimizer.no_sync() if style == 0 and micro == 0 else nullcontext():
                        loss = loss_of(model, step, micro, rank)
                        optimizer.scale_loss(loss).backward() if style == 2 else optimizer.backward(loss)
                assert optimizer.step()
            results.append((options, style, {k: v.tolist() for k, v in optimizer.whole_weights().items()}))
        return results

    torch.manual_seed(0)
    plain = Irregular()
    optimizer = torch.optim.SGD(plain.parameters(), 0.3, momentum=0.9, weight_decay=0.1)
    for step in range(3):
        optimizer.zero_grad()
        for micro, rank in product(range(2), range(world_size)):
            (loss_of(plain, step, micro, rank) / world_size).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        optimizer.step()
    for results in on_ranks(world_size, train_all):
        for *case, weights in results:
            for name, expected in plain.state_dict().items():
                assert_close(torch.tensor(weights[name]), expected, msg=f"{name} under {case}")


def test_known_answers_on_three_ranks():
    def answers():
        found, group = {}, {"process_group": dist.group.WORLD}
        for zero in range(4):
            model = Vectors([1, 0, 2, 3, 0, 4, 5])
            optimizer = wrap(model, zero=zero, **group)
            take_step(optimizer, model())
            found["zeros", zero] = optimizer.last_step.grad_zeros

            model = Vectors([1.0, math.nan if dist.get_rank() == 2 else 1.0])
            optimizer = wrap(model, zero=zero, norm_type="inf", **group)
            optimizer.backward_by_grad(model(), torch.tensor(1.0))
            found["updated", zero] = optimizer.step()

            model = Vectors([1.0])
            optimizer = wrap(model, zero=zero, offload="cpu", **group)
            for step in range(2):
                for factor in 1, 2, 3, 4:
                    with optimizer.no_sync():
                        optimizer.backward(model(factor))
                found["sum", zero, step] = optimizer.get_grad_norm()
                optimizer.step()
        return found

    for found in on_ranks(3, answers):
        assert all(
            value == pytest.approx({"zeros": 2, "updated": False, "sum": 10}[key[0]])
            for key, value in found.items()
        )


def test_large_fp16_gradients_do_not_overflow_the_norm():
    model = Vectors([3000, 4000])
    optimizer = wrap(model, precision="fp16", scaler=LossScaler(init_scale=1))
    assert take_step(optimizer, model())
    assert optimizer.last_step.grad_norm == 5000


@pytest.mark.parametrize("zero", [0, 2])
def test_fp16_gradients_accumulate_in_fp32(zero):
    model = Vectors([1.0])
    optimizer = wrap(model, precision="fp16", scaler=LossScaler(init_scale=1), zero=zero, offload="cpu")
    for factor in 2048, 1, 1, 1:
        optimizer.backward(model(factor))
    assert optimizer.get_grad_norm() == 2051


def test_only_real_updates_count():
    model = Vectors([1.0])
    optimizer = wrap(model, 0.1, AdamW, precision="fp16", scaler=LossScaler(init_scale=1024), lookahead_k=4)
    assert [take_step(optimizer, model(f)) for f in (1, 1e3, 1, 1e3, 1)] == [True, False, True, False, True]
    assert [int(state["step"]) for state in optimizer.state.values()] == [3]
    assert (optimizer.state_dict()["counters"]["updates"], optimizer.loss_scale) == (3, 256)


@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "offload": "cpu", "scaler": LossScaler(1)}])
def test_weights_loaded_after_wrapping_survive_a_lookahead_sync(options):
    model = Vectors([1.0])
    optimizer = wrap(model, 0.0, lookahead_k=2, **options)
    model.load_state_dict({"weights.0": torch.tensor([5.0])})
    for _ in range(3):
        assert take_step(optimizer, model())
    assert model.weights[0].item() == 5


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("also_load_model", [False, True])
def test_lookahead_and_the_scaler_resume_in_mid_count(precision, also_load_model):
    def start():
        model, scaler = Vectors([1.0]), LossScaler(init_scale=4, growth_interval=4)
        return model, wrap(model, 0.1, precision=precision, scaler=scaler, lookahead_k=5)

    model, optimizer = start()
    for _ in range(3):
        take_step(optimizer, model())
    torch.save([optimizer.state_dict(), model.state_dict()], file := io.BytesIO())
    saved, weights = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    model, optimizer = start()
    optimizer.load_state_dict(saved)
    if also_load_model:
        model.load_state_dict(weights)
    assert optimizer.loss_scale == 4
    take_step(optimizer, model())
    assert optimizer.loss_scale == 8
    take_step(optimizer, model())
    assert optimizer.whole_weights()["weights.0"].item() == pytest.approx(0.75, abs=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_any_order_of_clips_matches_torch(seed):
    rng, model, plain = random.Random(seed), network(), network()
    optimizer = wrap(model, scaler=LossScaler(init_scale=64), offload=rng.choice(["none", "cpu"]))
    assert optimizer.get_grad_norm() is None
    optimizer.backward(model(batch(seed)).square().sum())
    plain(batch(seed)).square().sum().backward()
    for _ in range(4):
        action, limit, p = rng.randrange(3), rng.uniform(0.1, 2), rng.choice([1, 2, 3.5, math.inf])
        if action == 0:
            expected = nn.utils.clip_grad_norm_(plain.parameters(), limit, p)
            assert optimizer.clip_grad_by_norm(limit, p) == pytest.approx(expected.item(), rel=1e-5)
        elif action == 1:
            nn.utils.clip_grad_value_(plain.parameters(), limit / 4)
            optimizer.clip_grad_by_value(limit / 4)
        else:
            optimizer.unscale_grad()
        expected = nn.utils.get_total_norm([parameter.grad for parameter in plain.parameters()], p)
        assert optimizer.get_grad_norm(p) == pytest.approx(expected.item(), rel=1e-5)
    optimizer.step()
    torch.optim.SGD(plain.parameters(), 1.0).step()
    assert_close(model.state_dict(), plain.state_dict())


def test_a_clamp_does_not_hide_an_overflow():
    model = Vectors([1e3])
    optimizer = wrap(model, precision="fp16")
    optimizer.backward(model())
    optimizer.clip_grad_by_value(1.0)
    with pytest.raises(RuntimeError, match="non-finite"):
        optimizer.clip_grad_by_norm(1.0, error_if_nonfinite=True)
    assert not optimizer.step()
    assert (model.weights[0].item(), optimizer.loss_scale) == (1, 2**15)


def test_unscaled_gradients_can_be_read_and_changed():
    model = Vectors([3.0, 4.0])
    optimizer = wrap(model, precision="fp16", scaler=LossScaler(init_scale=8), offload="cpu")
    optimizer.backward(model())
    optimizer.unscale_grad()
    (master,) = optimizer.param_groups[0]["params"]
    assert master.grad.tolist() == [3, 4]
    master.grad.mul_(2)
    with pytest.raises(RuntimeError, match="already unscaled"):
        optimizer.backward(model())
    optimizer.step()
    assert (model.weights[0].tolist(), optimizer.last_step.grad_norm) == ([-5, -7], 10)


@pytest.mark.parametrize("zero", range(4))
def test_input_and_weight_gradients_in_separate_calls(zero):
    model, plain = network(), network()
    optimizer = wrap(model, zero=zero)
    x, plain_x, grad = batch(0).requires_grad_(), batch(0).requires_grad_(), batch(1, 3)
    output = model(x)
    optimizer.backward_by_grad(output, grad, inputs=x, retain_graph=True)
    assert optimizer.get_grad_norm() is None
    optimizer.backward_by_grad(output, grad, inputs=optimizer.parameters)
    optimizer.step()
    plain(plain_x).backward(grad)
    torch.optim.SGD(plain.parameters(), 1.0).step()
    assert_close((x.grad, optimizer.whole_weights()), (plain_x.grad, dict(plain.state_dict())))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
def test_schedulers_new_groups_and_unfreezing(kind):
    def train(wrapped):
        model = network()
        model[0].bias.requires_grad_(False)
        optimizer = kind(model[0].parameters(), lr=0.1)
        optimizer = MixedPrecisionOptimizer(model, optimizer) if wrapped else optimizer
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            if step == 2:
                model[0].bias.requires_grad_(True)
                optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.01})
            model.zero_grad()
            model(batch(step)).square().sum().backward()
            optimizer.step()
            scheduler.step()
        return model.state_dict(), [group["lr"] for group in optimizer.param_groups], optimizer.defaults

    wrapped, plain = train(True), train(False)
    assert_close(wrapped[0], plain[0])
    assert wrapped[1:] == plain[1:]


@pytest.mark.parametrize("use", ["two forward passes", "reentrant", "non-reentrant"])
def test_gradients_that_come_after_their_bucket_was_reduced(use):
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))

        def forward(self, x):
            for index in 0, 1, 2, 1, 0:
                layer, x = self.layers[index], x.tanh()
                x = layer(x) if "two" in use else checkpoint(layer, x, use_reentrant=use == "reentrant")
            return x

    def loss_of(model, rank):
        output = model(batch(rank).requires_grad_())
        return (output * (model(batch(rank + 2)) if "two" in use else output)).mean()

    def train_all():
        for zero, offload in product(range(4), ["none", "cpu"]):
            model = Shared()
            optimizer = wrap(
                model, zero=zero, offload=offload, bucket_size=30, process_group=dist.group.WORLD
            )
            take_step(optimizer, loss_of(model, dist.get_rank()))
            assert_close(optimizer.whole_weights(), dict(plain.state_dict()), msg=f"{zero=} {offload=}")

    plain = Shared()
    (loss_of(plain, 0) / 2 + loss_of(plain, 1) / 2).backward()
    torch.optim.SGD(plain.parameters(), 1.0).step()
    on_ranks(2, train_all)


def test_zero3_frees_blocks_that_the_model_recomputes_itself():
    class Recomputing(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    model, x, resident = Recomputing(*(nn.Linear(5, 5) for _ in range(6))), batch(0).requires_grad_(), []
    optimizer = wrap(model, zero=3)
    buckets = optimizer.store.buckets
    x.register_hook(
        lambda _: resident.extend(b for b in buckets if b.weights.full.untyped_storage().nbytes())
    )
    optimizer.backward(model(x).sum())
    assert len(resident) == 1


def test_two_optimizers_share_a_model_and_a_scaler_and_a_third_takes_over():
    model, scaler = Vectors([1.0], [2.0]), LossScaler(init_scale=4, growth_interval=1)
    first, second = (
        MixedPrecisionOptimizer(model, torch.optim.SGD([weight], 1.0), scaler=scaler)
        for weight in model.weights
    )
    for optimizer, weight in zip((first, second), model.weights, strict=True):
        optimizer.backward(model(), inputs=weight)
        assert optimizer.step()
    assert [weight.item() for weight in model.weights] == [0, -1]
    assert take_step(wrap(model), model())
    assert [weight.item() for weight in model.weights] == [-1, -3]
    with pytest.raises(Refusal, match="newer"):
        first.step()


def test_a_parameter_that_is_given_new_memory_goes_on_training():
    model = Vectors([1.0], value=9.0)
    optimizer = wrap(model)
    model.weights[0].data = model.weights[0].data.clamp(max=5)
    for _ in range(2):
        take_step(optimizer, model())
    assert model.weights[0].item() == 3


def test_misuse_is_refused_with_the_cause():
    model = network()
    with pytest.raises(Refusal, match="this model's parameters"):
        MixedPrecisionOptimizer(model, torch.optim.SGD(network().parameters()))
    with pytest.raises(Refusal, match="Did you mean fp16"):
        wrap(model, precision="fp61")
    with pytest.raises(Refusal, match="other parameters"):
        wrap(network()).load_state_dict(copy.deepcopy(wrap(Vectors([1.0])).state_dict()))
    with pytest.raises(Refusal, match="is complex"):
        wrap(nn.Linear(2, 2, dtype=torch.complex64))
    wrap(model, zero=3)
    with pytest.raises(ShardtrainError, match=r"0\.weight was used outside"):
        model.state_dict()


def test_the_own_loop_example_in_the_docs_learns():
    page = (Path(__file__).parents[2] / "docs/guides/library.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["loss"].item() < 0.05
    assert isinstance(names["optimizer"].unwrap(), torch.optim.AdamW)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, Adafactor])
def test_a_state_that_was_cut_in_other_places_loads_and_goes_on(kind):
    def build(zero, bucket_size):
        model = network()
        options = {"zero": zero, "bucket_size": bucket_size, "process_group": dist.group.WORLD}
        return model, MixedPrecisionOptimizer(
            model, kind(model.parameters(), lr=0.1), lookahead_k=3, **options
        )

    def train(model, optimizer):
        for _ in range(2):
            take_step(optimizer, model(batch(dist.get_rank())).square().mean())
        return optimizer.whole_weights()

    def compare():
        for zero in 1, 3:
            first, second = build(zero, 1), build(zero, 1000)
            train(*first)
            state = copy.deepcopy(first[1].state_dict())
            assert state["spans"] != second[1].state_dict()["spans"]
            second[1].load_state_dict(state)
            assert_close(train(*second), train(*first))
            with pytest.raises(Refusal, match="on the rank that saved it"):
                second[1].load_state_dict(second[1].store.mesh.shard.all_gather_objects(state)[0])

    on_ranks(3, compare)
