import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from shardtrain import Plan
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import even_split
from shardtrain.core.mesh import Mesh
from shardtrain.core.parameters import name_parameters
from shardtrain.parallel.tensor.loss import Vocabulary
from shardtrain.parallel.tensor.split import split_tensors
from shardtrain.training.main import build_trainer
from support.ranks import on_ranks
from support.runs import SGD, request_for, small_model, train_here, write_tokens


def test_the_split_loss_matches_float64_and_has_no_padding():
    def losses():
        axis = Mesh.build(tp=2).tensor

        def split_loss(logits, targets):
            mine = even_split(logits.size(1), 2, axis.rank)
            return Vocabulary(axis, mine.start).summed_loss(logits[:, mine.start : mine.stop], targets)

        torch.manual_seed(0)
        logits = (torch.randn(12, 50257) * 8).requires_grad_()
        exact = logits.detach().double().requires_grad_()
        targets = torch.tensor([0, 25128, 25129, 50256, -100, *range(7)])
        loss, expected = split_loss(logits, targets), F.cross_entropy(exact, targets, reduction="sum")
        (loss + expected).backward()
        assert_close((loss, axis.all_reduce(logits.grad)), (expected.float(), exact.grad.float()))
        return split_loss(torch.zeros(1, 5), torch.tensor([4])).item()

    assert on_ranks(2, losses) == [pytest.approx(math.log(5))] * 2


@pytest.mark.parametrize("sequence", [False, True])
def test_dropout_agrees_only_where_activations_are_replicated(sequence, tmp_path):
    layout = ["parallel.dp=2", "parallel.tp=2", f"parallel.sequence={sequence}", "model.dropout=0.5"]
    request = request_for([*small_model(write_tokens(tmp_path)), *layout])

    def draws():
        found = {"inside": [], "outside": []}

        def draw(place):
            return lambda *_: found[place].append(torch.rand(1).item())

        with build_trainer(request, torch.device("cpu")) as trainer:
            for block in trainer.model.roots[0].blocks:
                block.attention.qkv.register_forward_hook(draw("inside"))
                block.attention.register_forward_hook(draw("outside"))
            trainer.attempt()
        return found

    ranks = on_ranks(4, draws)
    assert len({value for rank in ranks for value in rank["inside"]}) == 4 * 4
    assert len({value for rank in ranks for value in rank["outside"]}) == 4 * (4 if sequence else 2)
    assert (ranks[0]["outside"] == ranks[1]["outside"]) is not sequence


def test_recomputation_replays_dropout(tmp_path):
    layout = [
        "parallel.tp=2",
        "parallel.pp=2",
        "parallel.sequence=true",
        "model.dropout=0.3",
        "trainer.batch_size=3",
    ]
    request = request_for([*small_model(write_tokens(tmp_path)), *SGD, *layout])

    def norms():
        found = []
        for recompute in False, True:
            request.dims = replace(request.dims, recompute=recompute)
            found.append([record.grad_norm for record in train_here(request, 2)[0]])
        return found

    stored, recomputed = on_ranks(4, norms)[0]
    assert stored == recomputed


@pytest.mark.parametrize(
    ("styles", "message"),
    [
        ({"0": Plan.vocabulary()}, "tied between layers"),
        ({"1": Plan.column()}, "it is a LayerNorm"),
        ({"2": Plan.column(heads=3)}, "Try parallel.tp=1"),
        ({"7": Plan.row()}, "matches no module"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(styles, message):
    model = nn.Sequential(nn.Embedding(6, 4), nn.LayerNorm(4), nn.Linear(4, 6))
    model[2].weight = model[0].weight
    name_parameters(model.named_parameters())
    mesh = Mesh(*[Axis()] * 4, tensor=Axis(2, 0), pipeline=Axis())
    with pytest.raises(Refusal, match=message):
        split_tensors(model, Plan(["*"], styles), mesh, sequence=False)
