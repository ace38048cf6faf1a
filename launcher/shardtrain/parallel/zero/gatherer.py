"""ZeRO-3: gathers each block's weights just before use, and frees them after."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from shardtrain.core.compiling import uncompiled
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.gradient import unchanged, with_backward
from shardtrain.parallel.zero.bucket import Bucket
from shardtrain.parallel.zero.lockstep import Lockstep
from shardtrain.parallel.zero.residency import Residency


@dataclass(eq=False)
class _Call:
    """One forward call of a block, which backward retraces."""

    buckets: list[Bucket]
    first_uses: list[Bucket] = field(default_factory=list)
    """The buckets that this call used first in the pass. Their gradients are complete after its backward."""
    previous: "_Call | None" = None


@dataclass
class _Tape:
    """One forward pass through a root."""

    expected: Sequence[nn.Module]
    blocks: list[nn.Module] = field(default_factory=list)
    seen: set[Bucket] = field(default_factory=set)
    last: _Call | None = None


class Gatherer:
    """Hooks the blocks and roots of a model, and gathers their buckets as they are called.

    A root is what one forward pass calls: the model, or a pipeline stage. Its parameters that lie in no block
    stay gathered until backward ends. A parameter used outside its block is gathered when it is read.
    """

    def __init__(
        self,
        residency: Residency,
        roots: Mapping[nn.Module, list[Bucket]],
        blocks: Mapping[nn.Module, list[Bucket]],
        lockstep: Lockstep,
        on_backward: Callable[[], None],
        on_gradients_whole: Callable[[Bucket], None],
    ) -> None:
        self._roots, self._blocks, self._lockstep = roots, blocks, lockstep
        self._on_backward, self._on_gradients_whole = on_backward, on_gradients_whole
        self._residency, residency.on_use = residency, self._touch
        self._last_order: dict[nn.Module, Sequence[nn.Module]] = {}
        self._tape = _Tape(())
        self._root_call = _Call([])
        self._stack: list[_Call] = []
        self._in_backward: _Call | None = None
        self._prefetched: list[Bucket] = []
        for root in roots:
            root.register_forward_pre_hook(self._enter_root, prepend=True)
            root.register_forward_hook(self._leave_root)
        for block in blocks:
            block.register_forward_pre_hook(self._enter_block, prepend=True)
            # Recomputation leaves a block by an exception, once it has what it needs.
            block.register_forward_hook(self._leave_block, always_call=True)

    def begin_backward(self) -> None:
        """Gathers the root's weights again, if an earlier backward pass through this graph freed them."""
        self._residency.acquire(self._root_call.buckets)

    @contextmanager
    def holding(self, buckets: list[Bucket]) -> Iterator[None]:
        """Gathers them outside a forward pass. Every rank must ask for the same ones."""
        self._residency.acquire(buckets)
        try:
            yield
        finally:
            self._residency.release(buckets)

    def reset(self, *, keep_first: bool = False) -> None:
        """Frees all gathered weights. It is called after a backward pass, and before the weights change.

        `keep_first` keeps the root's and the first block's, which the next forward pass needs at once.
        """
        first = self._in_backward
        kept = [*self._root_call.buckets, *first.buckets] if keep_first and first else []
        self._residency.hold(kept)
        self._residency.release_all(but=kept)
        self._stack, self._in_backward, self._prefetched = [], None, kept

    @uncompiled
    def _enter_root(self, root: nn.Module, args: Any) -> None:
        self._tape = _Tape(self._last_order.get(root, ()))
        self._push(self._roots[root])
        self._residency.wait(self._roots[root])

    @uncompiled
    def _leave_root(self, root: nn.Module, args: Any, output: Any) -> None:
        self._root_call = call = self._stack.pop()
        self._last_order[root] = tuple(self._tape.blocks)
        self._lockstep.drain()
        if not torch.is_grad_enabled():
            self._prefetch([])
            self._residency.release(call.buckets)

    @uncompiled
    def _enter_block(self, block: nn.Module, args: Any) -> None:
        self._push(self._blocks[block])
        self._tape.blocks.append(block)
        following = self._tape.expected[len(self._tape.blocks) :]
        # The last block is the first that backward needs.
        after_last = self._blocks[block] if self._tape.expected and torch.is_grad_enabled() else []
        if len(self._stack) > 1:  # Otherwise backward is recomputing it, and has its own prefetch.
            self._prefetch(self._blocks[following[0]] if following else after_last)
        self._residency.wait(self._blocks[block])

    @uncompiled
    def _leave_block(self, block: nn.Module, args: Any, output: Any) -> Any:
        call = self._stack.pop()
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
        if not tensors and self._stack:
            # The output hides its tensors, so we cannot hook its backward. The enclosing call keeps the
            # weights gathered instead.
            self._stack[-1].buckets += call.buckets
            return output
        if any(tensor.requires_grad for tensor in tensors):
            call.previous, self._tape.last = self._tape.last, call
        storages = {bucket.weights.full.untyped_storage().data_ptr() for bucket in call.buckets}

        def before_backward(grad: torch.Tensor) -> torch.Tensor:
            self._retrace(call)
            return grad

        def mark(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.untyped_storage().data_ptr() in storages:
                tensor = tensor.clone()
            # This is the block's newest node, which autograd runs first.
            return with_backward(tensor, unchanged, before_backward) if tensor.requires_grad else tensor

        output = tree_map_only(torch.Tensor, mark, output)
        self._residency.release(call.buckets)
        return output

    def _retrace(self, call: _Call) -> None:
        if self._stack or torch.is_grad_enabled():
            # This is `autograd.grad` inside the forward pass, or with `create_graph`. The graph that it
            # builds uses the weights at moments that we cannot see, so they stay until the next reset.
            self._residency.acquire([*call.buckets, *self._root_call.buckets])
            return
        left = self._in_backward
        if call is left:
            return
        self._on_backward()
        self._in_backward = call
        self._residency.hold(call.buckets)
        if left is not None:
            self._residency.release(left.buckets)
        self._prefetch(call.previous.buckets if call.previous else [])
        for bucket in left.first_uses if left else ():
            self._on_gradients_whole(bucket)
        self._residency.wait(call.buckets)

    def _touch(self, bucket: Bucket) -> None:
        if not self._stack:
            raise ShardtrainError(
                f"{bucket.partition.layouts[0].name} was used outside the model's forward pass, where ZeRO-3 "
                "keeps only a shard of it. Use it inside forward(), or choose ZeRO stage 2."
            )
        self._use(self._stack[-1], [bucket])
        self._residency.wait([bucket])

    def _push(self, buckets: list[Bucket]) -> None:
        self._stack.append(_Call([]))
        self._use(self._stack[-1], buckets)

    def _use(self, call: _Call, buckets: list[Bucket]) -> None:
        call.buckets += buckets
        call.first_uses += [bucket for bucket in buckets if bucket not in self._tape.seen]
        self._tape.seen.update(buckets)
        self._residency.editable.update(buckets)
        self._residency.hold(buckets)

    def _prefetch(self, buckets: list[Bucket]) -> None:
        self._residency.hold(buckets)
        self._residency.release(self._prefetched)
        self._prefetched = list(buckets)
