"""What people do in a loop of their own that the optimizer was not told of: it is right, or it is loud."""

from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shardtrain
from shardtrain import LossScaler, MixedPrecisionOptimizer
from shardtrain.core.errors import Refusal
from support.ranks import on_ranks


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


def batch(seed):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(seed))


def wrap(model, lr=0.1, **options):
    group = dist.group.WORLD if dist.is_initialized() else None
    sgd = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr)
    return MixedPrecisionOptimizer(model, sgd, process_group=group, **options)


def plainly(build, loss_of, world_size=1, steps=1, before_step=lambda model: None):
    model = build()
    sgd = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    for step in range(steps):
        loss_of(model, torch.cat([batch(10 * step + rank) for rank in range(world_size)])).backward()
        before_step(model)
        sgd.step()
        sgd.zero_grad()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def wrapped(build, loss_of, steps=1, before_step=lambda model: None, **options):
    model, rank = build(), dist.get_rank() if dist.is_initialized() else 0
    optimizer = wrap(model, **options)
    for step in range(steps):
        optimizer.backward(loss_of(model, batch(10 * step + rank)))
        before_step(model)
        assert optimizer.step()
    return optimizer.whole_weights()


def square(model, x):
    return model(x.to(next(model.parameters()).dtype)).float().square().mean()


@pytest.mark.parametrize("zero", [0, 3])
@pytest.mark.parametrize("passes", [["plain"], ["plain", "scaled"], ["marked", "plain"], ["by hand"]])
def test_an_unscaled_backward_counts_in_full_and_warns(passes, zero):
    model = network()
    optimizer = wrap(
        model, precision="fp16", scaler=LossScaler(1024), zero=0 if "by hand" in passes else zero
    )
    with pytest.warns(UserWarning, match=r"optimizer\.backward\(loss\)"):
        for kind in passes:
            loss = square(model, batch(0)) / len(passes)
            if kind == "by hand":
                for p, grad in zip(
                    model.parameters(), torch.autograd.grad(loss, optimizer.parameters), strict=True
                ):
                    p.grad = grad
            elif kind == "scaled":
                optimizer.backward(loss)
            else:
                (optimizer.scale_loss(loss) if kind == "marked" else loss).backward()
        assert optimizer.step()
    assert_close(optimizer.whole_weights(), plainly(network, square), atol=4e-4, rtol=0)


def test_a_loss_that_the_user_scaled_is_not_scaled_again():
    model = network()
    optimizer = wrap(model, precision="fp16", scaler=LossScaler(1024))
    with pytest.warns(UserWarning, match="loss_scale was read"):
        (square(model, batch(0)) * optimizer.loss_scale).backward()
    assert optimizer.step()
    assert_close(optimizer.whole_weights(), plainly(network, square), atol=4e-4, rtol=0)


@pytest.mark.filterwarnings("error")
def test_one_backward_serves_two_optimizers_with_different_scales():
    model = network()
    parts = [wrap(part, scaler=LossScaler(scale)) for part, scale in ((model[:2], 8), (model[2:], 512))]
    parts[0].backward(square(model, batch(0)))
    assert all(part.step() for part in parts)
    assert_close(dict(model.state_dict()), plainly(network, square))


def test_clipping_functions_reach_sharded_gradients():
    def clips(by_norm, by_value, norms):
        def before_step(model):
            norms.append(float(by_norm(model.parameters(), 0.3)))
            by_value(model[2].parameters(), 0.01)
            norms.append(float(by_norm([model[0].weight, model[4].bias], 0.05, norm_type=1)))

        return before_step

    def compare():
        expected_norms = []
        expected = plainly(
            network, square, 2, 2, clips(nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_, expected_norms)
        )
        for zero, offload, home in product(range(4), ["none", "cpu"], [shardtrain, nn.utils]):
            options, norms = {"zero": zero, "offload": offload, "scaler": LossScaler(64)}, []
            before_step = clips(home.clip_grad_norm_, home.clip_grad_value_, norms)
            assert_close(wrapped(network, square, 2, before_step, **options), expected)
            assert norms == pytest.approx(expected_norms, rel=1e-5)

    on_ranks(2, compare)


def test_more_gradients_may_follow_a_clip():
    def accumulate(model, backward, batches):
        for x in batches:
            backward(square(model, x))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            nn.utils.clip_grad_value_(model.parameters(), 0.02)

    def compare():
        plain = network()
        accumulate(plain, torch.Tensor.backward, [torch.cat([batch(n), batch(n + 1)]) for n in (0, 10)])
        torch.optim.SGD(plain.parameters(), 0.1).step()
        for zero, offload in product(range(4), ["none", "cpu"]):
            optimizer = wrap(model := network(), zero=zero, offload=offload, scaler=LossScaler(64))
            accumulate(model, optimizer.backward, [batch(n + dist.get_rank()) for n in (0, 10)])
            assert optimizer.step()
            assert_close(optimizer.whole_weights(), dict(plain.state_dict()), msg=f"{zero=} {offload=}")

    on_ranks(2, compare)


@pytest.mark.parametrize("zero", [2, 3])
def test_training_goes_on_after_a_backward_pass_that_raised(zero):
    model, x = network(), batch(1).requires_grad_()
    optimizer = wrap(model, zero=zero, offload="cpu", scaler=LossScaler(64))
    x.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.scale_loss(square(model, x)).backward()
    optimizer.zero_grad()
    optimizer.scale_loss(square(model, batch(0))).backward()
    assert optimizer.step()
    assert_close(optimizer.whole_weights(), plainly(network, square))


@pytest.mark.parametrize("clip", [shardtrain.clip_grad_norm_, shardtrain.clip_grad_value_])
def test_clipping_does_not_hide_an_overflow(clip):
    model = network()
    optimizer = wrap(model, precision="fp16", scaler=LossScaler(2**24), clip_value=1.0)
    optimizer.backward(square(model, batch(0)))
    clip(model.parameters(), 0.1)
    assert not optimizer.step()


@pytest.mark.parametrize("max_norm", [-1.0, float("nan")])
def test_a_bound_that_would_reverse_or_ruin_the_gradients_is_refused(max_norm):
    model = network()
    optimizer = wrap(model)
    optimizer.backward(square(model, batch(0)))
    with pytest.raises(Refusal, match="no bound on a norm"):
        optimizer.clip_grad_by_norm(max_norm)


def test_torchs_clip_that_was_imported_by_name_is_loud():
    def clip():
        imported_before_any_optimizer, model, plain = nn.utils.clip_grad_norm_, network(), network()
        optimizer = wrap(model)
        optimizer.backward(square(model, batch(0)))
        square(plain, batch(0)).backward()
        assert imported_before_any_optimizer(plain.parameters(), 0.1) > 0.1
        with pytest.raises(Refusal, match=r"shardtrain\.clip_grad_norm_"):
            imported_before_any_optimizer(model.parameters(), 0.1)

    on_ranks(1, clip)


class Editing(nn.Module):
    """Clamps its weights in forward, and keeps an average of them in a frozen teacher."""

    def __init__(self, how):
        super().__init__()
        self.student, self.teacher, self.how = network(), network().requires_grad_(False), how
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        with torch.no_grad():
            for mine, theirs in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                (mine.data if self.how == "data" else mine).lerp_(theirs, 0.5)
            for parameter, limit in (self.gain, 1), (self.student[2].weight, 0.1):
                if self.how == "rebound":
                    parameter.data = parameter.clamp(-limit, limit)
                else:
                    (parameter.data if self.how == "data" else parameter).clamp_(-limit, limit)
        return self.gain * self.student(x) - self.teacher(x) / 2


@pytest.mark.parametrize("world_size", [1, 2])
def test_edits_inside_forward_are_kept(world_size):
    def compare():
        policies = [{"zero": 1}, {"zero": 3}, {"zero": 3, "offload": "cpu", "offload_params": True}]
        for how, options in product(
            ["in place", "rebound", "data"], [*policies, {"zero": 3, "offload": "cpu"}]
        ):
            # Through `.data`, an edit reaches the masters only where they are the working weights.
            if how != "data" or options in policies:
                expected = plainly(lambda: Editing(how), square, world_size, steps=3)  # noqa: B023
                found = wrapped(lambda: Editing(how), square, steps=3, **options)  # noqa: B023
                assert_close(found, expected, msg=f"{how} {options}")

    on_ranks(world_size, compare)


def test_a_clamped_parameter_steps_from_its_clamped_value_in_16_bits():
    class Clamped(nn.Linear):
        def forward(self):
            with torch.no_grad():
                self.weight.clamp_(max=1)
            return self.weight.sum()

    nn.init.constant_((model := Clamped(1, 1, bias=False)).weight, 1.5)
    optimizer = wrap(model, zero=3, precision="bf16")
    optimizer.backward(model())
    optimizer.step()
    assert optimizer.whole_weights()["weight"].item() == pytest.approx(0.9)


def test_edits_that_differ_between_ranks_are_refused_by_name():
    def train():
        for zero in 1, 3:
            torch.manual_seed(0)
            model = nn.Sequential(nn.Embedding(6, 4, max_norm=0.5), nn.Linear(4, 1))
            optimizer = wrap(model, zero=zero)
            optimizer.backward(model(torch.tensor([1, 4])).sum())
            assert optimizer.step()
            optimizer.backward(model(torch.tensor([5 * (1 - dist.get_rank())])).sum())
            with pytest.raises(Refusal, match=r"0\.weight in place in different ways"):
                optimizer.step()

    on_ranks(2, train)


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = network()

    def forward(self, x):
        return gradient_of(self.energy, x)


def gradient_of(model, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]


def penalty(model, x):
    return gradient_of(model, x).square().mean() + square(model, x)


def test_zero3_takes_gradients_of_gradients_inside_and_outside_forward():
    def compare():
        for build, loss_of in (Forces, square), (network, penalty):
            assert_close(wrapped(build, loss_of, steps=2, zero=3), plainly(build, loss_of, 2, steps=2))

    on_ranks(2, compare)


def test_zero3_trains_a_model_that_is_compiled_whole():
    def compare():
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers, self.gain = nn.ModuleList(network()), nn.Parameter(torch.tensor(1.5))

            def forward(self, x):
                for layer in self.layers:
                    x = layer(x)
                return self.gain * x

        def compiled(model, x):
            return torch.compile(model, backend="aot_eager")(x).square().mean()

        assert_close(wrapped(Net, compiled, steps=2, zero=3), plainly(Net, square, 2, steps=2))

    on_ranks(2, compare)


def test_a_lazy_module_is_refused_with_the_fix():
    with pytest.raises(Refusal, match="weight belongs to a lazy module"):
        wrap(nn.LazyLinear(3))
