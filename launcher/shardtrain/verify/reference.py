"""The whole batch through the whole model in fp32, with no mesh, store or fused kernel in its passes."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain import lora
from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import (
    Batch,
    GlobalBatch,
    MicroBatch,
    TokenCoordinates,
    as_tuple,
    call_model,
    to_device,
)
from shardtrain.core.batches.output import Output
from shardtrain.core.errors import Refusal
from shardtrain.core.experts import Balance, plain_balance_loss
from shardtrain.core.layout import Layout
from shardtrain.core.parameters import rebind
from shardtrain.data.examples import Example
from shardtrain.data.sample.loader import Loader
from shardtrain.run import builders
from shardtrain.run.adapters import quantized_weights
from shardtrain.run.loaders import datasets_for
from shardtrain.run.other_models import request_for
from shardtrain.run.request import Request
from shardtrain.tasks.models import Model, Models, Rollout
from shardtrain.verify.router_biases import PlainBiases

_HOST = torch.device("cpu")
T = TypeVar("T")


class PlainProcess(Model):
    def __init__(self, request: Request) -> None:
        self.models = _PlainModels(request, self)
        self._config = config = request.config
        model, source = builders.build_model(request)
        if source is not None:
            quantized = quantized_weights(request.model, model, request.model.quantize)
            for name, parameter in model.named_parameters():
                values = source(Layout.whole(name, parameter.shape)).view(parameter.shape)
                if name in quantized:
                    values = lora.as_quantized(model, name, values)
                rebind(parameter, values.float())
        self.model = model.float()
        self._masks = builders.build_masks(config)
        if self._masks:
            self._masks.name_blocks(model, request.model.plan(model))
        self._balance, self._router_logits = request.model.balance(model) or Balance(), list[torch.Tensor]()
        self.biases = PlainBiases(model, self._balance)
        for name, place in self._balance.routers.items():
            model.get_submodule(name).register_forward_hook(partial(self._keep_router_logits, place))
        self.parameters = dict(self.model.named_parameters())
        self._optimizer = builders.build_optimizer(config, builders.build_groups(config, self.model))
        self._slow = {name: p.detach().clone() for name, p in self.parameters.items() if config.lookahead.k}
        self._objective = builders.build_objective(config, request.working_folder, request.corpus)
        self.loss_unit = self._objective.loss_unit
        self.loader = Loader(
            datasets_for(request, self.model, self._objective)[0],
            self._objective,
            seed=config.seed,
            shuffle=config.data.shuffle,
            batch_size=config.trainer.batch_size,
            micro_batch_size=config.trainer.batch_size,
            data=Axis(),
        )

    def batch(self, position: int) -> MicroBatch:
        (whole,) = self.loader.batch(position)
        step = GlobalBatch([whole], whole.num_targets, whole.num_records, position)
        return self._objective.before_step(step, self.models)[0]

    @torch.no_grad()
    def read(self, micro: MicroBatch, reader: Callable[[Output, Batch], T]) -> T:
        self.model.eval()
        output, batch, _ = self._output(micro, None)
        self.model.train()
        return reader(output, batch)

    def log_probs(self, micro: MicroBatch) -> torch.Tensor:
        return self.read(micro, lambda output, _: output.log_probs())

    def loss_and_gradients(self, whole: MicroBatch, position: int) -> tuple[float, dict[str, torch.Tensor]]:
        random_state = torch.get_rng_state()
        self.biases.loads.clear()
        output, batch, routed = self._output(whole, position)
        loss = self._objective.summed_loss(output, batch)[0] / whole.num_targets
        if not torch.equal(random_state, torch.get_rng_state()):
            raise Refusal(
                f"{type(self.model).__name__} draws random numbers in its forward pass, and no two layouts "
                "draw the same. Turn its noise off to verify it, and any dropout that is not keyed by sample."
            )
        self.model.zero_grad()
        (loss + self._balance_loss(routed, whole)).backward()
        return loss.item(), {name: p.grad for name, p in self.parameters.items() if p.grad is not None}

    def _output(self, whole: MicroBatch, position: int | None) -> tuple[Output, Batch, list[torch.Tensor]]:
        """With no position it draws no dropout."""
        batch = to_device(whole.entries, _HOST, torch.float32)
        # An objective of the user's own may need whole rows, and then gets them from the layout too.
        is_trimmed = self._objective.scores_each_token and not self._config.pads_records
        if self.loader.isolated or (is_trimmed and (batch["document_ids"] < 0).any()):
            assert whole.places is not None
            output, routed = self._each_alone(batch, whole.places, position)
        else:
            output, routed = self._run(batch, whole.places, position)
        return Output(output, batch, whole.num_targets), batch, routed

    def _run(
        self, batch: Batch, places: TokenCoordinates | None, position: int | None
    ) -> tuple[Any, list[torch.Tensor]]:
        """The model's output, and each router's logits for the tokens that are not padding."""
        self._router_logits.clear()
        if places is None:
            return call_model(self.model, *self._objective.inputs(batch)), []
        self.biases.is_real = is_real = places.records.flatten() >= 0
        with ExitStack() as stack:
            if self._masks and position is not None:
                stack.enter_context(self._masks.drawing(places, position, _HOST))
            output = call_model(self.model, *self._objective.inputs(batch))
        return output, [logits[is_real] for logits in self._router_logits]

    def _each_alone(
        self, batch: Batch, places: TokenCoordinates, position: int | None
    ) -> tuple[Any, list[torch.Tensor]]:
        """As `_run`, from a pass of its own for each document. Padding gets logits of zero."""
        rows, routed = [], []
        for row, ids in enumerate(batch["document_ids"]):
            parts = []
            ids = ids if self.loader.isolated else ids.clamp(max=0)
            for document in ids[ids >= 0].unique():
                own = ids == document
                alone = {
                    name: value[row, own][None] if torch.is_tensor(value) else value
                    for name, value in batch.items()
                    if not torch.is_tensor(value) or value.shape[:2] == batch["document_ids"].shape
                }
                alone["token_positions"] = torch.arange(int(own.sum()))[None]
                own_places = TokenCoordinates(*(each[row, own][None] for each in places))
                output, by_layer = self._run(alone, own_places, position)
                parts.append(getattr(output, "logits", output)[0])
                routed.append(by_layer)
            rows.append(F.pad(torch.cat(parts), (0, 0, 0, int((ids < 0).sum()))))
        return torch.stack(rows), [torch.cat(layer) for layer in zip(*routed, strict=True)]

    def _keep_router_logits(self, place: int, router: nn.Module, args: Any, output: Any) -> None:
        self._router_logits.append(as_tuple(output)[place].flatten(0, -2))

    def _balance_loss(self, routed: list[torch.Tensor], whole: MicroBatch) -> torch.Tensor | float:
        if not self._balance.weight or not whole.places:
            return 0.0
        logits, records = torch.stack(routed), whole.places.records[whole.places.records >= 0]
        chosen = self._balance.experts_per_token
        losses = [plain_balance_loss(logits[:, records == record], chosen) for record in records.unique()]
        return self._balance.weight * torch.stack(losses).mean()

    def norm(self, gradients: Mapping[str, torch.Tensor]) -> float:
        order, clamped = self._config.clip.norm_type, map(self._clamped, gradients.values())
        norms = [torch.linalg.vector_norm(g, order, dtype=torch.float64) for g in clamped if g.numel()]
        return float(torch.linalg.vector_norm(torch.stack(norms), order))

    def _clamped(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.clamp(-limit, limit) if (limit := self._config.clip.value) else gradient

    @torch.no_grad()
    def update(self, gradients: Mapping[str, torch.Tensor], step: int, lr: float) -> None:
        """Takes the layout's gradients: on its own, Adam would grow rounding noise into a false alarm."""
        clip, lookahead = self._config.clip, self._config.lookahead
        factor = min(1.0, clip.max_norm / (self.norm(gradients) + 1e-6)) if clip.max_norm else 1.0
        for name, parameter in self.parameters.items():
            parameter.grad = self._clamped(gradients[name]) * factor if name in gradients else None
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        self._optimizer.step()
        if lookahead.k and step % lookahead.k == 0:
            for name, slow in self._slow.items():
                self.parameters[name].copy_(slow.lerp_(self.parameters[name], lookahead.alpha))


class _PlainModels(Models):
    policy: PlainProcess

    def __init__(self, request: Request, policy: PlainProcess) -> None:
        self._request, self.policy, self._frozen = request, policy, dict[str | None, Model]()
        self.generation = request.config.generation
        self.given: list[Rollout] = []
        """The layout's samples. Rounding may tip a draw, so this process makes none of its own."""

    def frozen(self, name: str | None = None) -> Model:
        if name not in self._frozen:
            self._frozen[name] = PlainProcess(request_for(self._request, name))
        return self._frozen[name]

    def gathered(self, items: list[T]) -> list[T]:
        return items

    def micro_batch(self, examples: list[Example]) -> MicroBatch:
        return self.policy.loader.micro_batch_of(examples)

    def rollouts(self, step: GlobalBatch, group_size: int) -> list[Rollout]:
        return self.given

    def dealt(self, examples: list[Example], first: int) -> list[MicroBatch]:
        return [self.policy.loader.micro_batch_of(examples, range(first, first + len(examples)))]

    def total(self, values: torch.Tensor) -> torch.Tensor:
        return values.double()
