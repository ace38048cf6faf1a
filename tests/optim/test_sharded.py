"""On real ranks, every cut of the parameters gives what the optimizer gives alone on whole ones."""

from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from pathlib import Path

import pytest
import torch

from shardtrain.checkpoint.loading import load
from shardtrain.checkpoint.saver import Saver
from shardtrain.checkpoint.stored import newest_sound
from shardtrain.core.axis import Axis
from shardtrain.core.layout import Layout
from shardtrain.core.mesh import Mesh
from shardtrain.core.shard import Shard
from shardtrain.ops import GradScaling
from shardtrain.optim import muon
from shardtrain.optim.adafactor import Adafactor
from shardtrain.optim.adamw import AdamW
from shardtrain.optim.came import CAME
from shardtrain.optim.lamb import LAMB
from shardtrain.optim.muon import Muon
from shardtrain.optim.radam import RAdam
from shardtrain.optim.sgd import SGD
from shardtrain.precision.updater import Updater
from support.ranks import on_ranks


class RowNormalized(torch.optim.Optimizer):
    """A user's shard-aware optimizer, with lazy factored state and a count held as a Python number."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        held = [(Layout.of(param), param) for param in group["params"] if param.grad is not None]
        sums = Layout.sum([(each, each.without(-1).place(p.grad.square().sum(-1))) for each, p in held])
        for (layout, param), whole in zip(held, sums, strict=True):
            rows, state = layout.without(-1), self.state[param]
            state.setdefault("rows", rows.attach(torch.zeros(rows.local_shape))).add_(rows.take(whole))
            state["count"] = state.get("count", 0) + 1
            if param.numel():
                scale = (state["rows"] / state["count"]).sqrt().unsqueeze(-1)
                param.sub_((param.grad / scale).view_as(param), alpha=group["lr"])


def documented(params, lr):
    page, names = (Path(__file__).parents[2] / "docs/guides/optimizers.md").read_text(), {}
    exec(page.split("```python")[1].split("```")[0], names)
    return names["NormalizedSGD"](params, lr)


OPTIMIZERS = {
    "adamw": AdamW,
    "sgd": partial(SGD, momentum=0.9, weight_decay=0.1),
    "radam": RAdam,
    "lamb": LAMB,
    "adafactor": Adafactor,
    "came": partial(CAME, betas=(0.9, 0.9, 0.9)),
    "muon": Muon,
    "torch-adamw": torch.optim.AdamW,
    "torch-nadam": torch.optim.NAdam,
    "user": RowNormalized,
    "documented": documented,
}
# Logical shape, the dim that tensor ranks split (None: each holds it all), and the matrices fused in it.
PARAMETERS = {
    "embedding": ((5, 4), 0, 1),
    "qkv": ((12, 4), 0, 3),
    "qkv_bias": ((12,), 0, 3),
    "projection": ((6, 6), 1, 1),
    "norm": ((7,), None, 1),
    "positions": ((3, 8), None, 1),
    "one_row": ((1, 5), 0, 1),
    "one_column": ((5, 1), 1, 1),
    "scalar": ((), None, 1),
    "experts": ((3, 4, 6), 1, 2),
}
MESHES = [(2, 2, 1), (4, 1, 1), (1, 4, 1), (4, 1, 2)]  # dp, tp, replicas
NUM_STEPS, SAVED_AT, K, ALPHA, LR = 7, 4, 3, 0.4, 0.02


def drawn(name, step):
    generator = torch.Generator().manual_seed(100 * list(PARAMETERS).index(name) + step)
    shape = PARAMETERS[name][0]
    # Rows and columns of unlike sizes make a shard's own statistics differ from the whole's.
    return torch.randn(shape, generator=generator) * torch.rand(shape, generator=generator) * 1.3**step


def has_grad(name, step):
    return name != "positions" or step not in (1, 3)


def plain_loop(build):
    params = {name: torch.nn.Parameter(drawn(name, 0)) for name in PARAMETERS}
    slow = {name: drawn(name, 0) for name in PARAMETERS}
    optimizer = build(params.values(), lr=LR)
    for step in range(1, NUM_STEPS + 1):
        for name, param in params.items():
            param.grad = drawn(name, step).clamp(-2, 2) / 2 if has_grad(name, step) else None
        optimizer.step()
        for name, param in params.items() if step % K == 0 else ():
            slow[name] += ALPHA * (param.data - slow[name])
            param.data.copy_(slow[name])
    return {name: param.data for name, param in params.items()}


def layout_on(mesh, name):
    shape, dim, fused = PARAMETERS[name]
    layout, tensor, shard = Layout.whole(name, shape), mesh.tensor, mesh.shard
    if dim is not None:
        size = shape[dim] // fused
        first, last = (size * rank // tensor.size for rank in (tensor.rank, tensor.rank + 1))
        layout = layout.select(dim, [range(part * size + first, part * size + last) for part in range(fused)])
    # ZeRO's cuts fall anywhere: uneven, and often leaving a rank nothing.
    shares = [(len(name) + rank * rank) % 3 for rank in range(shard.size)]
    shares[-1] += not any(shares)
    cuts = [layout.local_shape[0] * share // sum(shares) for share in accumulate(shares, initial=0)]
    repeats = dim is None and tensor.rank > 0
    layout = layout.rows(cuts[shard.rank], cuts[shard.rank + 1])
    return replace(
        layout, repeats=repeats, counts=not repeats and not mesh.replica.rank, axes=(shard, tensor)
    )


def sharded(build, mesh):
    shards = []
    for name in PARAMETERS:
        layout = layout_on(mesh, name)
        master = layout.attach(layout.take(drawn(name, 0)))
        shards.append(Shard(layout, master, torch.zeros_like(master), master.bfloat16()))
    updater = Updater(build([shard.master for shard in shards], lr=LR), K, ALPHA)
    updater.add(shards)
    return updater, shards


def advance(updater, shards, steps):
    for step in steps:
        for shard in shards:
            shard.grad.copy_(shard.layout.take(drawn(shard.layout.name, step)) * 64)
        buckets = [[s for s in part if has_grad(s.layout.name, step)] for part in (shards[:4], shards[4:])]
        updater.step(buckets, GradScaling(1 / 64, 2.0, 0.5), lambda index: None)


def save(saver, updater, shards):
    tensors = {
        f"{shard.layout.name}/{key}": tensor
        for shard in shards
        for key, tensor in {"master": shard.master, **updater.state(shard)}.items()
    }
    saver.save(SAVED_AT, tensors, {"num_updates": updater.num_updates})
    saver.close()


def resume(checkpoint, updater, shards):
    updater.num_updates = checkpoint.values["num_updates"]
    for shard in shards:
        prefix = f"{shard.layout.name}/"
        saved = {k.removeprefix(prefix): e for k, e in checkpoint.entries.items() if k.startswith(prefix)}
        del saved["master"]
        tensors = {"master": shard.master, **updater.adopt(shard, saved)}
        load(checkpoint, {prefix + key: tensor for key, tensor in tensors.items()})


def all_cases(folder):
    meshes = [Mesh.build(dp, tp, zero=1, replicas=replicas) for dp, tp, replicas in MESHES]
    saver, results = Saver(folder, meshes[0].world, None), {}
    for name, build in OPTIMIZERS.items():
        runs = {"unbroken": sharded(build, meshes[0])}
        advance(*runs["unbroken"], range(1, SAVED_AT + 1))
        save(saver, *runs["unbroken"])
        checkpoint = newest_sound(folder)
        for sizes, mesh in zip(MESHES, meshes, strict=True):
            runs[sizes] = sharded(build, mesh)
            resume(checkpoint, *runs[sizes])
        for kind, (updater, shards) in runs.items():
            advance(updater, shards, range(SAVED_AT + 1, NUM_STEPS + 1))
            results[name, kind] = [(replace(s.layout, axes=()), s.master.clone(), s.weights) for s in shards]
    return results


def collectives_in_a_step():
    mesh, counts, start = Mesh.build(2, 2, zero=1), {}, Axis.start_all_reduce
    for name in ("adamw", "lamb", "adafactor", "came"):
        calls = counts[name] = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                Axis, "start_all_reduce", lambda *args, calls=calls: calls.append(1) or start(*args)
            )
            advance(*sharded(OPTIMIZERS[name], mesh), [2])
    return {name: len(calls) for name, calls in counts.items()}


def shapes_orthogonalized():
    """By this rank, in one step on dp 2 × tp 2."""
    shapes, every = [], muon._orthogonalize_all
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            muon, "_orthogonalize_all", lambda n, xs: shapes.extend(x.shape for x in xs) or every(n, xs)
        )
        advance(*sharded(Muon, Mesh.build(2, 2, zero=1)), [2])
    return shapes


def test_every_optimizer_on_every_cut_and_across_a_resume(tmp_path):
    ranks = on_ranks(4, lambda: (all_cases(tmp_path), collectives_in_a_step(), shapes_orthogonalized()))
    # Muon iterates on each matrix once, and joins the two buckets so that every rank has some.
    iterated = [shapes for *_, shapes in ranks]
    assert all(iterated)
    assert sorted(chain(*iterated)) == sorted(shape for shape, *_ in PARAMETERS.values() if len(shape) == 2)
    expected = {name: plain_loop(build) for name, build in OPTIMIZERS.items()}
    for results, collectives, _ in ranks:
        for case, shards in results.items():
            name, kind = case
            for (layout, master, weights), unbroken in zip(shards, results[name, "unbroken"], strict=True):
                error = master - layout.take(expected[name][layout.name])
                assert (error.abs() < 2e-6).all(), (case, layout)
                assert torch.equal(weights, master.bfloat16()), (case, layout)
                assert kind != MESHES[0] or torch.equal(master, unbroken[1]), (case, layout)
        # The rounds × 2 buckets × 2 axes, however many parameters there are.
        assert collectives == {"adamw": 0, "lamb": 4, "adafactor": 8, "came": 12}
    layouts = [shard[0] for results, *_ in ranks for shards in results.values() for shard in shards]
    assert any(not layout.local_numel for layout in layouts) and any(layout.repeats for layout in layouts)


def test_in_float64_came_on_shards_stays_with_came_on_whole_tensors_for_30_steps():
    """In fp32 the two drift apart. Here the same feedback has only float64's rounding to amplify."""

    def descend(layout):
        weight = layout.attach(torch.nn.Parameter(layout.take(drawn("qkv", 0).double())))
        optimizer, target = CAME([weight], lr=1e-3), layout.take(drawn("qkv", 1).double())
        for _ in range(30):
            weight.grad = (50 * weight.data - target).sin()
            optimizer.step()
        return layout.place(weight.data)

    def on_rows():
        axis = Mesh.build(dp=2, zero=1).shard
        whole = Layout.whole("qkv", (12, 4))
        mine = replace(whole.rows(*[(0, 5), (5, 12)][axis.rank]), axes=(axis,))
        return (axis.all_reduce(descend(mine)) - descend(whole)).abs().max().item()

    assert max(on_ranks(2, on_rows)) < 1e-10
