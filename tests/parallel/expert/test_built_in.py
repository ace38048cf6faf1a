"""The built-in mixture: against transformers' Mixtral, under each optimizer, and on all five axes at once."""

import json
import random
from dataclasses import replace

import pytest
import torch

from models.hf.tiny import load, run_in
from shardtrain.cli import export, resume
from shardtrain.core.layout import Layout
from shardtrain.core.rank import Rank
from shardtrain.run import builders
from shardtrain.training.main import build_trainer
from shardtrain.verify.compare import verify_rank
from shardtrain.verify.findings import TOLERANCES
from support.corpora import datasets_of, padded
from support.ranks import on_ranks
from support.runs import SGD, plain_model, request_for, small_model, train_here, write_tokens

CPU = torch.device("cpu")
MIXTURE = ["model=llama", "model.num_experts=4", "model.mlp_width=10", "model.num_layers=2"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return [*small_model(write_tokens(tmp_path_factory.mktemp("data"))), *MIXTURE]


def curve(run, key):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def test_its_export_is_a_mixtral_with_the_same_loss_and_balance_loss(base, tmp_path):
    run = run_in(tmp_path / "run", *base, *SGD, "trainer.steps=2", "trainer.eval_samples=null")
    export.main([str(run), str(tmp_path / "out")])
    theirs, request = load(tmp_path / "out"), request_for(base)
    theirs.set_experts_implementation("eager")
    held_out = padded(datasets_of(request.corpus)[1])
    rows = torch.stack([held_out["input_ids"], held_out["targets"]], 1)
    outputs = [theirs(row[:1], output_router_logits=True) for row in rows]
    logits = torch.cat([output.logits[0] for output in outputs])
    loss = torch.nn.functional.cross_entropy(logits, rows[:, 1].flatten())
    assert type(theirs).__name__ == "MixtralForCausalLM"
    assert curve(run, "val_loss") == pytest.approx([loss.item()], rel=1e-5)
    assert curve(run, "val_aux_loss") == pytest.approx(
        [sum(o.aux_loss.item() for o in outputs) / len(rows)], rel=1e-5
    )


def test_five_axes_match_one_process_and_resume_on_one_rank(base, tmp_path):
    job = [
        *base,
        *SGD,
        "model.dropout=0.1",
        "model.router_loss=0.5",
        "trainer.batch_size=8",
        "trainer.eval_samples=1",
    ]
    axes = [f"parallel.{axis}=2" for axis in ("dp", "cp", "ep", "tp", "pp")]
    plain = run_in(tmp_path / "plain", *job, "trainer.steps=4")
    run = run_in(
        tmp_path / "run", *job, *axes, "parallel.zero=3", "parallel.sequence=true", "trainer.steps=2"
    )
    assert json.loads((run / "summary.json").read_text())["world_size"] == 16
    resume.main([str(run), *(axis[:-1] + "1" for axis in axes), "trainer.steps=4"])
    for key, tolerance in ("loss", 1e-5), ("aux_loss", 1e-5), ("grad_norm", 1e-4), ("expert_imbalance", 1e-5):
        assert curve(run, key) == pytest.approx(curve(plain, key), rel=tolerance), key
    assert curve(run, "grad_zeros") == pytest.approx(curve(plain, "grad_zeros"), abs=2)


def each_expert_alone(request, steps):
    """The weights after an optimizer that is given every expert as a parameter of its own."""
    model = plain_model(request)
    groups = builders.build_groups(request.config, model)
    stacks = {name: p for name, p in model.named_parameters() if p.ndim == 3}
    parts = {p: [torch.nn.Parameter(matrix) for matrix in p.data] for p in stacks.values()}
    for group in groups:
        group["params"] = [p for p in group["params"] if p.ndim < 3]
    extra = {"params": [part for some in parts.values() for part in some], "orthogonalize": True}
    optimizer = builders.build_optimizer(request.config, [*groups, extra])
    data = datasets_of(request.corpus)[0]
    for step in range(steps):
        batch = padded(data, range(12 * step, 12 * step + 12))
        model.zero_grad()
        torch.nn.functional.cross_entropy(
            model(batch["input_ids"]).flatten(0, 1), batch["targets"].flatten()
        ).backward()
        for stack, some in parts.items():
            for part, grad in zip(some, stack.grad, strict=True):
                part.grad = grad
        optimizer.step()
    return stacks


def test_matrix_optimizers_treat_each_expert_as_a_matrix_and_resume_on_another_layout(base, tmp_path):
    common = [
        *base,
        "model.num_layers=1",
        "model.router_loss=0",
        "clip.max_norm=null",
        "lr_schedule.warmup_steps=0",
    ]
    layouts = ["parallel.dp=6 parallel.ep=2", "parallel.dp=3 parallel.tp=2 parallel.zero=3"]
    for name in "muon", "lamb", "adafactor", "came":
        job = [*common, f"optimizer={name}", "optimizer.lr=0.01"]
        requests = [request_for([*job, *layout.split()]) for layout in layouts]

        def train_and_move(requests=requests):
            """Two steps on one layout, and a third on the other from the state that counts."""
            with build_trainer(requests[0], CPU) as first, build_trainer(requests[1], CPU) as second:
                first.attempt(), first.attempt()
                for key, target in second.optimizer.masters.tensors().items():
                    saved = first.optimizer.masters.tensors()[key]
                    if saved.ndim:
                        whole = Layout.of(saved).place(saved) * Layout.of(saved).counts
                        saved = Layout.of(target).take(first.mesh.world.all_reduce(whole))
                    target.copy_(saved)
                second.optimizer.store.publish_masters()
                second.step, second.position = first.step, first.position
                second.attempt()
                return second.optimizer.whole_weights()

        found = on_ranks(6, train_and_move)[0]
        for key, expected in each_expert_alone(requests[0], 3).items():
            torch.testing.assert_close(found[key], expected.data, atol=2e-5, rtol=0, msg=f"{name}, {key}")


def test_zero_shards_every_expert_however_few_a_rank_has(base):
    wide = ["model.num_experts=2", "model.mlp_width=96", "model.width=48", "parallel.bucket_size=auto"]
    request = request_for([*base, *wide, "parallel.dp=4", "parallel.ep=2"])

    def owned():
        with build_trainer(request, CPU) as trainer:
            return sum(
                s.master.numel() for s in trainer.optimizer.store.shards.values() if s.layout.by_expert
            )

    total = 2 * 2 * 3 * 48 * 96
    assert on_ranks(4, owned) == pytest.approx([total / 4] * 4, rel=0.05)


def test_verify_passes_and_notices_a_balance_loss_that_is_dropped(base):
    request = request_for(
        [*base, *SGD, "parallel.dp=2", "parallel.ep=2", "lora.rank=0", "model.router_loss=0.5"]
    )

    def mismatches():
        from shardtrain.parallel.expert.balance import BalanceLoss

        def verified():
            return [f.mismatches(TOLERANCES["fp32"]) for f in verify_rank((request, 1), Rank(CPU))]

        sound, summed = verified(), BalanceLoss.summed
        BalanceLoss.summed = lambda *args: summed(*args) * 0
        return sound, verified()

    sound, dropped = on_ranks(2, mismatches)[0]
    assert sound == [[]] and "gradient" in dropped[0][0]


def test_lora_leaves_the_experts_frozen_on_their_ranks(base):
    job = [*base, *SGD, "lora.rank=2"]
    request = request_for([*job, "parallel.dp=2", "parallel.ep=2", "parallel.zero=3"])
    found, expected = on_ranks(2, train_here, request, 3)[0][0], train_here(request_for(job), 3)[0]
    assert [r.grad_norm for r in found] == pytest.approx([r.grad_norm for r in expected], rel=1e-4)


def test_any_cuts_of_a_stack_make_it_up_once():
    rng = random.Random(0)
    for _ in range(50):
        experts, rows, columns = rng.randint(1, 4), rng.randint(2, 6), rng.randint(1, 3)
        whole = torch.randn(experts + 1, rows + 2, columns)
        spans = [range(1), range(2, rows + 1)]
        local = replace(Layout.whole("", whole.shape), by_expert=True).select(0, [range(1, experts + 1)])
        local = local.select(1, spans)
        cuts = [0, *sorted(rng.choices(range(experts * rows + 1), k=3)), experts * rows]
        parts = [local.in_rows().rows(*cuts[n : n + 2]) for n in range(4)]
        assert torch.equal(torch.cat([part.take(whole) for part in parts]), local.take(whole).flatten(0, 1))
        assert torch.equal(
            sum(part.place(part.take(whole)) for part in parts), local.place(local.take(whole))
        )
        assert sum(part.without(-2).counts for part in parts) == 1
