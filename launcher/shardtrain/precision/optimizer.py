"""The optimizer that the built-in loop and a user's own loop both use."""

import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardtrain import ops
from shardtrain.core.config.settings import checked
from shardtrain.core.errors import Refusal
from shardtrain.core.exact_sums import NUM_DIGITS, to_digits
from shardtrain.core.shard import Shard
from shardtrain.parallel.local_parameters import LocalParameters
from shardtrain.parallel.zero.gradients import Measure
from shardtrain.parallel.zero.memory import MemoryUsage
from shardtrain.parallel.zero.packing import DEFAULT_BUCKET_SIZE
from shardtrain.parallel.zero.policy import Policy
from shardtrain.precision import backward_scale, clipping, saved_state
from shardtrain.precision.master_state import MasterState
from shardtrain.precision.options import PRECISIONS, ClipLimit, NormType, Offload, Precision
from shardtrain.precision.outcome import Outcome, Totals, Verdict, first_nonfinite
from shardtrain.precision.scaler import LossScaler
from shardtrain.precision.updater import Updater

Inputs = torch.Tensor | Sequence[torch.Tensor] | None
_UNSCALED = "Gradients came from a loss that this MixedPrecisionOptimizer did not scale."


class MixedPrecisionOptimizer(torch.optim.Optimizer):
    """Gives `optimizer` fp32 masters of a model's parameters, sharded over `process_group` by `zero`.

    The model is cast to `precision` in place; by default it keeps its own. fp16 gets a LossScaler unless
    one is given. On a process group, gradients are averaged and every method must be called by all ranks.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Parameter] | LocalParameters,
        optimizer: torch.optim.Optimizer,
        *,
        precision: str | None = None,
        scaler: LossScaler | None = None,
        process_group: dist.ProcessGroup | None = None,
        zero: int = 0,
        offload: str = "none",
        offload_params: bool = False,
        offload_dir: str | Path | None = None,
        bucket_size: int | None = DEFAULT_BUCKET_SIZE,
        max_norm: float | None = None,
        norm_type: float | str = 2.0,
        clip_value: float | None = None,
        lookahead_k: int = 0,
        lookahead_alpha: float = 0.5,
    ) -> None:
        # No super().__init__(): groups, defaults and state are the inner optimizer's.
        checked(Offload, offload, "offload")
        checked(ClipLimit, max_norm, "max_norm")
        checked(ClipLimit, clip_value, "clip_value")
        if zero not in range(4) or (offload_params and (zero < 3 or offload == "none")):
            raise Refusal(
                f"zero must be from 0 to 3, and offload_params needs zero=3 and offload. It is {zero}."
            )
        if (offload == "disk") != (offload_dir is not None):
            raise Refusal('offload="disk" and offload_dir go together. Give both or neither.')
        local_parameters = (
            model
            if isinstance(model, LocalParameters)
            else LocalParameters.of_own_loop(model, process_group, zero)
        )
        dtype = _working_dtype(precision, local_parameters.parameters)
        folder = None if offload_dir is None else Path(offload_dir)
        placement = local_parameters.device, offload != "none", offload_params, folder
        policy = Policy(zero, dtype, *placement, bucket_size, bitwise=local_parameters.bitwise)

        self.scaler = scaler or (LossScaler() if dtype == torch.float16 else None)
        self.last_step: Outcome | None = None
        self._max_norm, self._clip_value = max_norm, clip_value
        self._norm_type = checked(NormType, norm_type, "norm_type")
        as_on = policy.device if policy.bitwise and policy.offload and policy.on_gpu else None
        self._updater = Updater(optimizer, lookahead_k, lookahead_alpha, as_on)
        self._divisor = local_parameters.mesh.data.size if local_parameters.losses_are_means else 1
        self.masters = MasterState(local_parameters, policy, self._updater, self.scaler)
        self.store = self.masters.store
        self._scaling, self._scale, self._begun = ops.GradScaling(), 1.0, False
        if local_parameters.structure.in_own_loop:
            # The reference is weak, because torch's hooks keep the store alive for as long as the model.
            method = weakref.WeakMethod(self._missing_scale)
            self.store.gradient_factor = lambda by_hand: factor(by_hand) if (factor := method()) else 1.0
            clipping.register(self)
        self.zero_grad()

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.unwrap().param_groups

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.unwrap().defaults

    @property
    def state(self) -> Mapping[torch.Tensor, Any]:  # type: ignore[override]
        return self.unwrap().state

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The model's own parameters that are being trained. `param_groups` holds their masters."""
        return list(self.store.shards)

    @property
    def loss_scale(self) -> float:
        self._scale_was_read = True
        return self._current_scale()

    def unwrap(self) -> torch.optim.Optimizer:
        return self._updater.optimizer

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.masters.add_group(param_group)

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns the loss to call `.backward()` on, and records whether it is finite for the next step."""
        self._prepare_backward()
        self._loss += to_digits(loss.detach().sum().to(self._loss.device))
        self._has_scaled_loss = True
        return backward_scale.mark(loss.float() * self._scale, self._scale)

    def backward(self, loss: torch.Tensor, inputs: Inputs = None, retain_graph: bool | None = None) -> None:
        self.backward_by_grad(self.scale_loss(loss), None, inputs, retain_graph)

    def backward_by_grad(
        self,
        tensor: torch.Tensor,
        grad: torch.Tensor | None,
        inputs: Inputs = None,
        retain_graph: bool | None = None,
    ) -> None:
        """For a pipeline stage: `grad` comes from the next stage and is already scaled."""
        self._prepare_backward()
        wanted = inputs if inputs is None else [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
        activations_only = wanted is not None and self.store.shards.keys().isdisjoint(wanted)
        collecting = self.store.diverted(lambda *_: None) if activations_only else self.store.backward()
        with collecting, backward_scale.carrying(self._scale):
            torch.autograd.backward(tensor, grad, retain_graph=retain_graph, inputs=wanted)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Wraps backward passes that are not the step's last. Below ZeRO-2 they then send nothing."""
        before, self.store.sync = self.store.sync, False
        try:
            yield
        finally:
            self.store.sync = before

    def get_grad_norm(self, norm_type: float | str = 2.0) -> float | None:
        """The norm of the unscaled gradients of all ranks, as clipped so far. None if there are none."""
        totals = self._totals(checked(NormType, norm_type, "norm_type"))
        return totals.norm * float(self._scaling.clip) if totals.any_gradients else None

    def clip_grad_by_norm(
        self, max_norm: float, norm_type: float | str = 2.0, error_if_nonfinite: bool = False
    ) -> float:
        """Returns the norm before clipping. The factor is applied within the update."""
        totals = self._totals(checked(NormType, norm_type, "norm_type"))
        if error_if_nonfinite and totals.nonfinite:
            raise RuntimeError(
                f"The total norm of order {norm_type} is non-finite, so the gradients cannot be clipped. "
                "With error_if_nonfinite=False, step() skips such an update."
            )
        norm = totals.norm * float(self._scaling.clip)
        self._clip_by_norm(totals, max_norm)
        return norm

    def clip_grad_by_value(self, clip_value: float) -> None:
        """Clamps the unscaled gradients, within the update. An overflow is still noticed."""
        checked(ClipLimit, clip_value, "clip_value")
        if factor := float(self._scaling.clip):
            limit = clip_value / factor
            self._scaling = replace(self._scaling, clamp=min(limit, self._scaling.clamp or limit))
        self._sealed = True

    def unscale_grad(self) -> None:
        """Puts the unscaled gradients in `.grad` of the masters in `param_groups`, to be read or changed."""
        self._apply(ops.GradScaling(self._scaling.unscale), self._totals(self._norm_type).used)
        self._scaling = replace(self._scaling, unscale=1.0)

    def gradients_to_clip(self) -> tuple[Collection[Shard], float]:
        """The shards that have gradients, which may be changed in place, and the factor to unscale them."""
        totals = self._totals(self._norm_type)
        self.store.note_edited_gradients()
        if self._sealed:
            # Clips that were left for the update come first. Clamping an infinity would hide an overflow.
            self._apply(
                replace(self._scaling, clamp=None) if totals.nonfinite else self._scaling, totals.used
            )
            self._scaling = ops.GradScaling()
        return totals.used, self._scaling.unscale

    def step(self, closure: None = None, *, also_summed: torch.Tensor | None = None) -> bool:  # type: ignore[override]
        """Updates the weights unless a gradient or the loss is not finite, and says whether it did.

        Either way the gradients are used up. `last_step` has the details. `also_summed` is a float64 vector
        on the device, which is summed over all ranks in the step's own all-gather and read.
        """
        if closure is not None:
            raise Refusal("step() takes no closure. Call backward(loss), then step().")
        self.masters.follow_edited_weights()
        totals = self._totals(self._norm_type, also_summed)
        if totals.edits_may_differ:
            self.store.edits.refuse_if_unequal()
        self.store.edits.forget()
        verdict = totals.judge(self.scaler)
        culprit = first_nonfinite(self.store, self.masters.order) if verdict is Verdict.BAD_BATCH else None
        if verdict is Verdict.UPDATED:
            if self._max_norm is not None:
                self._clip_by_norm(totals, self._max_norm)
            self.masters.update(totals.used, self._scaling)
        self.last_step = Outcome(
            verdict,
            totals.loss / self._divisor,
            totals.norm,
            totals.zeros,
            self._scale,
            culprit,
            totals.also_summed,
            totals.checksum,
        )
        self.zero_grad()
        return verdict is Verdict.UPDATED

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.store.clear_gradients()
        backward_scale.forget()
        for parameter, shard in self.store.shards.items():
            parameter.grad = shard.master.grad = None
        self._loss = torch.zeros(NUM_DIGITS, dtype=torch.float64, device=self.store.policy.device)
        self._sealed = self._begun = self._has_scaled_loss = self._scale_was_read = False
        self._read_scale()

    def memory_usage(self) -> MemoryUsage:
        """The bytes that this rank holds between steps, on the device and on the host."""
        return self.masters.memory_usage()

    def whole_weights(self) -> dict[str, torch.Tensor]:
        """The masters of all ranks, joined on the host, by parameter name."""
        return self.masters.whole_weights()

    def state_dict(self) -> dict[str, Any]:
        """This rank's masters, optimizer state and scaler. It refers to live tensors, as torch's does."""
        return saved_state.save(self.masters, self.param_groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores what `state_dict` gave on the same rank of the same layout, the model's weights too."""
        saved_state.load(self.masters, self.param_groups, state_dict)
        self.zero_grad()

    def register_step_pre_hook(self, hook: Any) -> RemovableHandle:
        return self.unwrap().register_step_pre_hook(hook)

    def register_step_post_hook(self, hook: Any) -> RemovableHandle:
        return self.unwrap().register_step_post_hook(hook)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.unwrap()!r})"

    def _apply(self, scaling: ops.GradScaling, shards: Collection[Shard]) -> None:
        ops.scale_([shard.grad for shard in shards], scaling)
        self._sealed = True
        self.store.note_edited_gradients()
        for shard in shards:
            shard.master.grad = shard.grad

    def _prepare_backward(self) -> None:
        if self._sealed:
            raise RuntimeError(
                "These gradients are already unscaled or clipped. Call step() or zero_grad() first."
            )
        self.masters.adopt_new_parameters()
        self._begin()

    def _begin(self) -> None:
        if not self._begun:
            # The scaler may have been loaded, or moved by another optimizer, since the last step.
            self._read_scale()
            self._begun = True

    def _missing_scale(self, by_hand: bool) -> float:
        """What to multiply an arriving gradient by, so that it carries this step's loss scale."""
        self._begin()
        if (carried := backward_scale.current()) is not None:
            return self._scale / carried
        if self._scale == 1 or (by_hand and self._has_scaled_loss):
            return 1.0
        fix = "Call optimizer.backward(loss), or optimizer.scale_loss(loss).backward()."
        if self._scale_was_read:
            warnings.warn(
                f"{_UNSCALED} As loss_scale was read, they are taken to carry it. {fix}", stacklevel=2
            )
            return 1.0
        warnings.warn(
            f"{_UNSCALED} They count in full, but small ones may have rounded to 0. {fix}", stacklevel=2
        )
        return self._scale

    def _current_scale(self) -> float:
        return self.scaler.scale if self.scaler else 1.0

    def _read_scale(self) -> None:
        self._scale = self._current_scale()
        self._scaling = ops.GradScaling(1 / (self._scale * self._divisor), self._clip_value)
        self.store.reducer.measure = Measure(self._norm_type, self._scaling)

    def _totals(self, norm_type: float, also_summed: torch.Tensor | None = None) -> Totals:
        self.masters.adopt_new_parameters()
        self.store.complete_gradients()
        measure = Measure(norm_type, replace(self._scaling, clip=1.0))
        return Totals(self.store, self.masters.order, measure, self._loss, also_summed)

    def _clip_by_norm(self, totals: Totals, max_norm: float) -> None:
        # The factor is computed on the device that runs the update, so that it is never read back.
        on_host = self.store.policy.offload
        norm = torch.tensor(totals.norm, dtype=torch.float64) if on_host else totals.norm_on_device
        earlier = self._scaling.clip
        clip = earlier * ops.clip_factor(norm * earlier, max_norm)
        self._scaling, self._sealed = replace(self._scaling, clip=clip), True


def _working_dtype(precision: str | None, parameters: Sequence[nn.Parameter]) -> torch.dtype:
    dtypes = {name: getattr(torch, dtype) for name, dtype in PRECISIONS.items()}
    found = {parameter.dtype for parameter in parameters}
    if precision is not None:
        checked(Precision, precision, "precision")
        found = {dtypes[precision]}
    if len(found) > 1 or not found <= set(dtypes.values()):
        raise Refusal(
            f"The parameters are {' and '.join(sorted(map(str, found)))}. "
            'Choose one type for all with precision="fp16", "bf16" or "fp32".'
        )
    return found.pop()
