"""What a pipeline stage runs: some of a Plan's blocks in turn, or a part of the model's own forward pass."""

from collections.abc import Sequence
from copy import copy, deepcopy
from typing import Any

import torch
from torch import nn

from shardtrain.core.batches.batch import MODEL_INPUTS, Batch, as_tuple, call_block, call_model, hidden_input
from shardtrain.core.gradient import unchanged, with_backward
from shardtrain.core.plan import Plan


class Stage(nn.Module):
    """Some of a Plan's blocks, in order. Each is also given the batch's entries that its `forward` names."""

    def __init__(self, blocks: Sequence[nn.Module], first: int) -> None:
        super().__init__()
        self.blocks, self.first = nn.ModuleList(blocks), first

    def forward(self, args: tuple[Any, ...], named: Batch) -> Any:
        for block in self.blocks:
            output = call_block(block, args, named)
            args = as_tuple(output)
        return output


class StageBuilder:
    """Makes the stage for any run of a Plan's sections. Create it before the model is split by tensor."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._model, self._own, self._names = model, plan.own_forward, plan.sections(model)
        self._blocks = plan.block_names(model)
        self.sections = [nn.ModuleList(map(model.get_submodule, names)) for names in self._names]
        before = self._own.before if self._own else ()
        self._hollow = {name: _hollow_copy(model.get_submodule(name)) for name in before}

    def build(self, numbers: range) -> nn.Module:
        if self._own is None:
            return Stage([self.sections[number][0] for number in numbers], numbers.start)
        mine = {name for number in numbers for name in self._names[number]}
        handed_on, replaced = self._own.handed_on, dict[str, nn.Module]()
        for name in (*self._blocks, *self._own.after):
            if name not in mine:
                replaced[name] = _Skipped(self._model.get_submodule(name), handed_on.get(name))
        if numbers.stop < len(self.sections):
            last = self._blocks[numbers.stop - 1]
            replaced[last] = _Exit(self._model.get_submodule(last), handed_on.get(last))
        entry = replaced[self._blocks[numbers.start - 1]] if numbers.start else None
        if entry is not None:
            replaced |= {name: _Hollow(module) for name, module in self._hollow.items()}
        return PartOfForward(_with_replaced(self._model, replaced), entry)

    def blocks_called(self, root: nn.Module) -> tuple[int, list[nn.Module]]:
        """The number of blocks before those that a root calls, and those blocks or their stand-ins."""
        if isinstance(root, Stage):
            return root.first, list(root.blocks)
        model = root.model if isinstance(root, PartOfForward) else root
        return 0, list(map(model.get_submodule, self._blocks))


class PartOfForward(nn.Module):
    """Runs the model's own forward pass from its start, on a copy of it that has only this stage's weights.

    So every stage makes its own masks and rotary tables, and the last one scales or caps the logits. What
    the earlier stages compute is NaN here, until their real output takes its place. If a model reads any of
    it by another way, its loss is NaN and cannot pass for a true one.
    """

    def __init__(self, model: nn.Module, entry: nn.Module | None) -> None:
        super().__init__()
        self.model = model
        self._entry = [entry] if entry is not None else []
        self._hollow = [module for module in model.modules() if isinstance(module, _Hollow)]

    def forward(self, args: tuple[Any, ...], named: Batch) -> Any:
        for module in self._hollow:
            module.fill_with_nan(args[0])
        for entry in self._entry:
            vars(entry)["received"] = args
        try:
            return call_model(self.model, named[MODEL_INPUTS], named)
        except _StageEnded as ended:
            return ended.args
        finally:
            for entry in self._entry:
                vars(entry)["received"] = None


class _StageEnded(Exception):
    """Leaves the model's forward pass, with the stage's outputs as its arguments."""


class _StandIn(nn.Module):
    """Has the attributes of a module, such as a layer's kind of attention, but not its weights."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        vars(self)["original"] = original

    def __getattr__(self, name: str) -> Any:
        if name in self._modules:
            return self._modules[name]
        return getattr(vars(self)["original"], name)


class _Skipped(_StandIn):
    """A block of another stage. It hands on its input, or what this stage received in place of its output."""

    def __init__(self, original: nn.Module, handed_on: tuple[bool, ...] | None) -> None:
        super().__init__(original)
        self._handed_on = handed_on
        self.received: tuple[torch.Tensor, ...] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = iter(map(_editable, self.received) if self.received else [hidden_input(args, kwargs)])
        if self._handed_on is None:
            return next(tensors)
        return tuple(next(tensors, None) if needed else None for needed in self._handed_on)


class _Exit(_StandIn):
    """The last block of a stage that is not the last."""

    def __init__(self, original: nn.Module, handed_on: tuple[bool, ...] | None) -> None:
        super().__init__(original)
        self.block, self._handed_on = original, handed_on

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.block(*args, **kwargs)
        if self._handed_on is None:
            raise _StageEnded(output)
        raise _StageEnded(*(item for item, needed in zip(output, self._handed_on, strict=False) if needed))


class _Hollow(_StandIn):
    """A module before the blocks, on a later stage. It runs only to give results of the right shape."""

    def fill_with_nan(self, like: torch.Tensor) -> None:
        """Each weight is a single NaN, repeated."""
        if vars(self).get("filled_for") == (like.dtype, like.device):
            return
        vars(self)["filled_for"] = like.dtype, like.device
        nan = like.new_full((), torch.nan)
        for module in self.original.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(nan.expand(weight.shape), requires_grad=False))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(nan if buffer.is_floating_point() else like.device))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        return self.original[index]


def _editable(x: torch.Tensor) -> torch.Tensor:
    """A layer may edit its input in place, which autograd forbids for a leaf such as a stage's input."""
    return with_backward(x, unchanged, lambda grad: grad)


def _hollow_copy(module: nn.Module) -> nn.Module:
    empty = {id(p): nn.Parameter(torch.empty_like(p, device="meta"), False) for p in module.parameters()}
    return deepcopy(module, empty)


def _with_replaced(module: nn.Module, replaced: dict[str, nn.Module]) -> nn.Module:
    """A copy of the modules on the way to those that are replaced. It shares all else, hooks included."""
    if "" in replaced or not replaced:
        return replaced.get("", module)
    by_child: dict[str, dict[str, nn.Module]] = {}
    for name, stand_in in replaced.items():
        child, _, rest = name.partition(".")
        by_child.setdefault(child, {})[rest] = stand_in
    twin = copy(module)
    twin._modules = dict(module._modules)
    for child, inner in by_child.items():
        twin._modules[child] = _with_replaced(module.get_submodule(child), inner)
    return twin
