"""A frozen model scores as a trainer does, and holds nothing but its share of the weights."""

import pytest
import torch

from shardtrain.run import builders
from shardtrain.training.forward import Forward
from shardtrain.training.main import build_trainer
from shardtrain.training.sharding import freeze
from support.ranks import on_ranks
from support.runs import request_for, small_model, write_tokens

CPU = torch.device("cpu")
LAYOUTS = [
    "parallel.dp=2 parallel.zero=3",
    "parallel.dp=2 parallel.zero=3 trainer.offload=cpu trainer.offload_params=true trainer.precision=bf16",
    "parallel.cp=2 parallel.ep=2 parallel.zero=3 model=llama model.num_experts=2",
]


def beside_a_trainer(request):
    with build_trainer(request, CPU) as trainer:
        frozen = freeze(request, *builders.build_model(request), trainer.mesh, CPU)
        forward = Forward(frozen.model, trainer.passes.objective, frozen.store, 0, lambda: None)
        first = trainer.validate(17)["val_loss"]
        trainer.attempt()
        loss = forward.means(trainer.validation_data.evaluation(17))["loss"]
    held = [(kind, tensor.numel()) for b in frozen.store.buckets for _, kind, _, tensor in b.holdings()]
    return loss, first, {kind for kind, _ in held}, sum(n for _, n in held) / frozen.model.num_parameters


def test_it_keeps_the_first_weights_while_a_trainer_on_its_mesh_moves_on(tmp_path):
    common = [*small_model(write_tokens(tmp_path)), "model.num_layers=2"]
    requests = [request_for([*common, *layout.split()]) for layout in LAYOUTS]
    for results in on_ranks(2, lambda: list(map(beside_a_trainer, requests))):
        for loss, first, kinds, share in results:
            assert (loss, kinds, share) == (first, {"weights"}, pytest.approx(0.5, abs=0.05))
