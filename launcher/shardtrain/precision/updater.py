"""Applies an optimizer to shards: unscale, clip, update, Lookahead and the 16-bit copy."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from shardtrain import ops
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.core.shard import Shard
from shardtrain.optim import probing
from shardtrain.optim.adamw import AdamW, adamw
from shardtrain.optim.base import Group, ShardOptimizer, Slot, State, moment_layouts

_SLOW = "slow"
_UNFUSED_OPTIONS = ("amsgrad", "maximize", "capturable", "differentiable")
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Updater:
    """Steps `optimizer`, whose parameters are the shards' masters."""

    def __init__(
        self,
        optimizer: Optimizer,
        lookahead_k: int = 0,
        lookahead_alpha: float = 0.5,
        as_on: torch.device | None = None,
    ) -> None:
        """`as_on` is a GPU whose bits the update must have, although the state is on the host."""
        if lookahead_k < 0:
            raise Refusal(f"lookahead.k must be 0 (off) or more, not {lookahead_k}.")
        if not 0 <= lookahead_alpha <= 1:
            raise Refusal(f"lookahead.alpha must be from 0 to 1, not {lookahead_alpha}.")
        self.optimizer, self._as_on = optimizer, as_on
        self._built_in = optimizer if isinstance(optimizer, ShardOptimizer) else None
        if as_on and self._needs_own_step():
            raise Refusal(
                f"Offload would run {type(optimizer).__name__} on the host, which rounds unlike the GPU. "
                "With trainer.bitwise=true, use a built-in optimizer or trainer.offload=none."
            )
        self.lookahead_k = lookahead_k
        self.lookahead_alpha = lookahead_alpha
        self.num_updates = 0
        self._groups: dict[torch.Tensor, int] = {}
        self._slow: dict[Shard, torch.Tensor] = {}
        self._after_load: list[Callable[[], object]] = []

    def add(self, shards: Sequence[Shard]) -> None:
        """Allocates the state of shards whose masters are filled and are in the optimizer's groups."""
        groups = self.optimizer.param_groups
        self._groups = {master: index for index, group in enumerate(groups) for master in group["params"]}
        if not self._built_in and any(_is_cut(shard.layout) for shard in shards):
            probing.refuse_unless_shardable(self.optimizer)
        for shard in shards:
            self._state(shard)
            if self.lookahead_k and shard not in self._slow:
                self._slow[shard] = shard.layout.attach(shard.master.detach().clone())

    @torch.no_grad()
    def step(
        self, batches: Sequence[Sequence[Shard]], scaling: ops.GradScaling, on_updated: Callable[[int], None]
    ) -> None:
        """Updates the shards in `batches`, and calls `on_updated(i)` as soon as batch i is done."""
        self._finish_load()
        syncs = self.lookahead_k > 0 and (self.num_updates + 1) % self.lookahead_k == 0
        updated = [shard for batch in batches for shard in batch]
        if self._needs_own_step():
            self._own_step(updated, scaling)
            finish = partial(self._publish, syncs=syncs)
        else:
            # LR schedulers warn if they are stepped before this flag is set. The optimizer's own `step` would
            # set it.
            self.optimizer._opt_called = True  # type: ignore[attr-defined]
            finish = partial(self._update, scaling=scaling, syncs=syncs)
        self.num_updates += 1
        if syncs:
            # Shards with no gradient are synced first, because any batch's gather may include them.
            self._publish(self._slow.keys() - set(updated), syncs=True)
        joined, first = list[Shard](), 0
        for stop, batch in enumerate(batches, 1):
            joined += batch
            if stop < len(batches) and self._built_in and self._built_in.wants_more(joined):
                continue
            if joined:
                finish(joined)
            for index in range(first, stop):
                on_updated(index)
            joined, first = [], stop

    def state(self, shard: Shard) -> State:
        """The live state. Each tensor is 0-dim and the same on all ranks, or has a Layout attached."""
        self._finish_load()
        slow = {_SLOW: self._slow[shard]} if self.lookahead_k else {}
        return self._as_tensors(shard, self._state(shard)) | slow

    def adopt(self, shard: Shard, saved: Mapping[str, tuple[Sequence[int], Any]]) -> State:
        """Live tensors for a checkpoint to fill, given the logical shape and dtype of each that it holds.

        Lookahead may be turned on or off at a resume. Slow weights that were not saved start at the masters.
        """
        shapes = {name: tuple(shape) for name, (shape, _) in saved.items() if name != _SLOW}
        state = self._state(shard)
        if not self._built_in:
            # A lazy optimizer has no state for a parameter until its first gradient.
            if not shapes:
                state.clear()
            elif not state:
                state.update(probing.fresh_state(self.optimizer, self._group(shard), shard.master))
        tensors = self._as_tensors(shard, state)
        kept = {name: Layout.of(tensor).shape for name, tensor in tensors.items()}
        if kept != shapes:
            raise Refusal(
                f"The saved optimizer state of {shard.layout.name} is {_listed(shapes)}, but "
                f"{type(self.optimizer).__name__} keeps {_listed(kept)}. "
                "Resume with the optimizer and the parameter groups that the run was saved with."
            )
        for name, tensor in tensors.items():
            if tensor is not state[name]:
                self._after_load.append(partial(_store_number, state, name, tensor))
        if self.lookahead_k and _SLOW in saved:
            tensors[_SLOW] = self._slow[shard]
        elif self.lookahead_k:
            self._after_load.append(partial(self.reset_slow, [shard]))
        return tensors

    def reset_slow(self, shards: Iterable[Shard]) -> None:
        """Restarts Lookahead from the masters, after they were overwritten."""
        for shard in self._slow.keys() & shards:
            self._slow[shard].copy_(shard.master.detach())

    def _group(self, shard: Shard) -> Group:
        # Groups are found by position, because `load_state_dict` replaces them.
        return self.optimizer.param_groups[self._groups[shard.master]]

    def _state(self, shard: Shard) -> dict[str, Any]:
        if self._built_in:
            return self._built_in.state_of(shard.master, self._group(shard))
        state: dict[str, Any] = self.optimizer.state[shard.master]
        if not state and self._is_adamw():
            # The step counter goes on the device where torch's own AdamW would look for it.
            on_device = self._group(shard).get("fused")
            state["step"] = torch.zeros((), device=shard.master.device if on_device else "cpu")
            state.update({name: torch.zeros_like(shard.master) for name in moment_layouts(shard.layout)})
        return state

    def _as_tensors(self, shard: Shard, state: Mapping[str, Any]) -> State:
        """Layouts are attached anew, because `load_state_dict` drops them."""
        declared = self._built_in.state_layouts(shard.layout, self._group(shard)) if self._built_in else {}
        tensors = {}
        for name, value in state.items():
            if value is None:
                continue
            if type(value) in _NUMBER_DTYPES:
                value = torch.tensor(value, dtype=_NUMBER_DTYPES[type(value)], device="cpu")
            layout = declared.get(name) or _layout_for(value, shard)
            if layout is None or name == _SLOW:
                raise Refusal(
                    f"{type(self.optimizer).__name__} keeps {name!r} for {shard.layout.name} in a form that "
                    "cannot be saved. State must be a number, a tensor shaped like its parameter, or one "
                    f"with a Layout attached, under any name but {_SLOW!r}."
                )
            tensors[name] = layout.attach(value) if value.dim() else value
        return tensors

    def _finish_load(self) -> None:
        while self._after_load:
            self._after_load.pop()()

    def _is_adamw(self) -> bool:
        return type(self.optimizer) in (AdamW, torch.optim.AdamW) and not any(
            group.get(option) for group in self.optimizer.param_groups for option in _UNFUSED_OPTIONS
        )

    def _needs_own_step(self) -> bool:
        """Whether `step` has hooks or an override. Those expect one call, with unscaled `.grad`s."""
        optimizer = self.optimizer
        hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
        if any(hooks) or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
            return True
        return not self._is_adamw() and inspect.unwrap(type(optimizer).step) is not ShardOptimizer.step

    def _update(self, batch: Sequence[Shard], scaling: ops.GradScaling, syncs: bool) -> None:
        slots = [Slot.advance(s.master, s.grad, self._state(s), self._group(s)) for s in batch]
        if self._is_adamw():
            slows = [self._slow[shard] for shard in batch] if syncs else None
            adamw(slots, scaling, [shard.weights for shard in batch], slows, self.lookahead_alpha)
            return
        assert self._built_in
        ops.scale_([shard.grad for shard in batch], scaling)
        if self._as_on:
            _update_on(self._as_on, self._built_in, slots)
        else:
            self._built_in.update(slots)
        self._publish(batch, syncs)

    def _own_step(self, shards: Sequence[Shard], scaling: ops.GradScaling) -> None:
        ops.scale_([shard.grad for shard in shards], scaling)
        grads = {shard.master: shard.grad for shard in shards}
        homes = {master: master.data for master in grads}
        before = {master: master.grad for master in self._groups}
        for master in before:
            master.grad = grads.get(master)
        try:
            self.optimizer.step()
        finally:
            for master, home in homes.items():
                # `param.data = ...` would leave a master pointing outside its bucket.
                if master.data_ptr() != home.data_ptr():
                    master.data = home.copy_(master)
            for master, grad in before.items():
                master.grad = grad

    def _publish(self, shards: Iterable[Shard], syncs: bool) -> None:
        for shard in shards:
            if syncs:
                # Not `lerp`, which a GPU may round in another way than the host.
                slow = self._slow[shard]
                shard.master.copy_(slow.add_(shard.master.sub_(slow).mul_(self.lookahead_alpha)))
            if shard.weights is not None:
                shard.weights.copy_(shard.master)


def _update_on(device: torch.device, optimizer: ShardOptimizer, slots: Sequence[Slot]) -> None:
    """Only the AdamW kernels round alike on the host and on a GPU, so other optimizers borrow the GPU."""
    copies = []
    for slot in slots:
        state = {name: tensor.to(device) if tensor.ndim else tensor for name, tensor in slot.state.items()}
        copies.append(slot._replace(param=slot.param.to(device), grad=slot.grad.to(device), state=state))
    optimizer.update(copies)
    for slot, copy in zip(slots, copies, strict=True):
        slot.param.copy_(copy.param)
        for name, tensor in slot.state.items():
            tensor.copy_(copy.state[name])


def _is_cut(layout: Layout) -> bool:
    """Whether the tensor is sharded. All ranks of a stage agree, even one that holds all of it."""
    return any(axis.size > 1 for axis in layout.axes) or layout.local_numel != layout.numel


def _layout_for(value: object, shard: Shard) -> Layout | None:
    if not isinstance(value, torch.Tensor):
        return None
    own = Layout.of(value)
    if own.name or value.dim() == 0:
        return own
    if value.shape == shard.master.shape:
        return shard.layout
    return None if _is_cut(shard.layout) else replace(own, counts=shard.layout.counts)


def _store_number(state: dict[str, Any], name: str, tensor: torch.Tensor) -> None:
    state[name] = tensor.item()


def _listed(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in sorted(shapes.items())) or "nothing"
