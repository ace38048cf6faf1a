"""The moments of a step at which a rank's memory may peak, and what is alive at each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from shardtrain.checkpoint.snapshot import COPY_BYTES
from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema import Config
from shardtrain.core.sizes import LARGE_BYTES
from shardtrain.parallel.zero.gradients import PassingBytes
from shardtrain.planner.buckets import BucketSize, Usage
from shardtrain.planner.meta_model import Footprint, MetaModel
from shardtrain.planner.stages import Packing, Share, backlogs

# With disk offload: the bucket being updated, the last one on its way out, and those read ahead.
_BUCKETS_OFF_THE_DISK = 4
_BUFFERS_IN_THE_HEAP = 6


@dataclass(frozen=True)
class Step:
    """One step of one pipeline rank."""

    config: Config
    sizes: ParallelDims
    model: MetaModel
    rank: int
    share: Share
    packing: Packing
    buckets: Sequence[BucketSize]
    footprints: Sequence[Footprint]
    num_micro_batches: int
    pooled: int = 0
    """The head's logits on a CPU. Their memory stays in the scratch pool, which buckets also draw on."""

    def lasting(self) -> Usage:
        usage = Usage({("device", "weights"): self.model.buffer_bytes})
        for bucket in self.buckets:
            usage.update(bucket.lasting)
            usage["host", "buffers"] += bucket.gradients.host_staging * (self.num_micro_batches > 1)
        return usage

    def moments(self) -> Iterator[tuple[str, Usage]]:
        """Each moment at which memory may peak, with what is held then besides the persistent state."""
        links = self._pipeline_buffers()
        activations, buffers = self._backward
        buffers += sum(bucket.gradients.running for bucket in self.buckets) * (self.num_micro_batches > 1)
        yield (
            "the backward pass",
            Usage({("device", "activations"): activations, ("device", "buffers"): buffers + links}),
        )
        reduction = max(bucket.gradients.sending for bucket in self.buckets)
        yield "the gradients' reduction", Usage({("device", "buffers"): reduction + links})

        update = Usage({("device", "buffers"): links + self.pooled})
        place = "device" if self.config.trainer.offload == "none" else "host"
        update[place, "buffers"] += max(bucket.scratch for bucket in self.buckets)
        on_disk = [sum(n for (where, _), n in b.lasting.items() if where == "disk") for b in self.buckets]
        update["host", "buffers"] += max(
            sum(on_disk[i : i + _BUCKETS_OFF_THE_DISK]) for i in range(len(on_disk))
        )
        # The copy lives until the disk has caught up, which may take the whole of the next step.
        saving, steps = self.config.checkpoint, self.config.trainer.steps
        first_save = min(saving.every, self.config.trainer.eval_every or saving.every)
        if saving.keep_best or (first_save and (steps is None or first_save < steps)):
            update["host", "buffers"] += min(COPY_BYTES, sum(bucket.saved for bucket in self.buckets))
        yield "the update", update

    def loading(self) -> Usage:
        """The peak while the buckets are filled, one after another and before the optimizer has any state."""
        # A rank reads its part of each weight in fp32, beside the pages of the file that it comes from.
        width, filled, peaks = 6 if self.config.model.pretrained else 4, Usage(), []
        for bucket in self.buckets:
            filled.update(
                {k: size for k, size in bucket.lasting.items() if {"disk", "optimizer"}.isdisjoint(k)}
            )
            peaks.append(filled + Usage({("host", "buffers"): width * bucket.read}))
        return max(peaks, key=lambda usage: usage.total())

    def holes(self) -> int:
        """Those that ZeRO's passing buffers leave in a CPU rank's heap, if the pool does not lend them."""
        sizes = (size for bucket in self.buckets for size in (bucket.gathered, bucket.gradients.filling))
        return _BUFFERS_IN_THE_HEAP * max((size for size in sizes if size < LARGE_BYTES), default=0)

    def heap_bytes(self) -> tuple[int, int]:
        """The activations in a CPU rank's heap: the most there ever are, and those at the rank's peak."""
        small, large = (
            replace(
                self, footprints=[f.by_size.get(size, Footprint()) for f in self.footprints], pooled=pooled
            )._backward
            for size, pooled in (("small", 0), ("large", self.pooled))
        )
        return small[0], sum(self._backward) - sum(large)

    @property
    def _defers(self) -> bool:
        return self.sizes.pp > 1 and self.config.parallel.schedule == "zero_bubble"

    def _pipeline_buffers(self) -> int:
        """torch buffers all that a step receives. With several stages a rank, it also keeps what it sent."""
        copies = 1 if self.config.parallel.schedule == "1f1b" else 2
        return copies * self.num_micro_batches * sum(boundaries(self.share, self.footprints))

    @cached_property
    def _backward(self) -> tuple[int, int]:
        """(activations, buffers) where their sum is greatest."""
        stages = self.share.stages
        own = [max(self._walk(stage), key=sum) for stage in stages]
        kept = [sum(self.footprints[number].kept for number in stage) for stage in stages]
        owed = [sum(self.footprints[number].owed for number in stage) for stage in stages]
        sizes, peaks = self.sizes, []
        for stage, forwarded, deferred in backlogs(
            self.config.parallel.schedule, sizes.pp, self.rank, sizes.virtual_stages, self.num_micro_batches
        ):
            others = sum(map(int.__mul__, [*forwarded, *deferred], [*kept, *owed]))
            peaks.append((own[stage][0] + others, own[stage][1]))
        return max(peaks, key=sum)

    def _walk(self, stage: range) -> Iterator[tuple[int, int]]:
        """(activations, buffers) all along one micro-batch's backward pass through a stage."""
        buckets, used = self.buckets, self.packing.of_block
        footprints = [self.footprints[number] for number in stage]
        kept = [0, *accumulate(footprint.kept for footprint in footprints)]
        owed = [0, *accumulate(footprint.owed for footprint in footprints)]
        first_use = {index: number for number in reversed(stage) for index in used[number]}
        by_arrival = self.config.parallel.zero < 3 or self._defers
        # In a pipeline, persistent gradient buffers are reduced only after the last backward pass.
        reduces = self.sizes.pp == 1 or any(bucket.gradients.filling for bucket in buckets)
        # The last reductions of one pass go on until the next backward pass begins.
        carries = self.num_micro_batches > 1 and any(bucket.gradients.filling for bucket in buckets)
        batches = [packed.batch for packed in self.packing.buckets]

        def gathered(number: int) -> int:
            """The bytes of this block's weights and the next one's. Those in no block stay gathered."""
            blocks = {number, number - 1, 0 if self.share.first_stays else number}
            return sum(buckets[i].gathered for i in {i for n in blocks if n in stage for i in used[n]})

        filling: dict[int, int] = {}
        under_way = 0
        sending: list[PassingBytes] = []
        latest_batch = None
        for place, number in reversed(list(enumerate(stage))):
            during = kept[place] + footprints[place].peak + owed[-1] - owed[place + 1]
            after, weights, next_weights = kept[place], gathered(number), gathered(number - 1)
            idle_logits = self.pooled if number + 1 < stage.stop == len(self.footprints) else 0
            if self.model.runs_whole:
                during = after = footprints[-1].peak * (place + 1) // len(stage)
            if self._defers:
                yield during, weights
                during, weights = owed[place + 1], 0
            # ZeRO-3 reduces a block's buckets as backward leaves it, and the others as each batch fills.
            for batch in dict.fromkeys(batches[index] for index in reversed(used[number])):
                members = [index for index in used[number] if batches[index] == batch]
                filling |= {index: buckets[index].gradients.filling for index in members}
                yield during, max(weights + sum(filling.values()) + under_way, idle_logits)
                activations, held = (during, weights) if by_arrival else (after, next_weights)
                for index in (index for index in members if reduces and first_use[index] == number):
                    if batch != latest_batch and not (carries and batch == batches[0]):
                        summing = max((older.summing for older in sending), default=0)
                        yield activations, held + sum(filling.values()) + under_way + summing
                        under_way, sending = sum(older.downloading for older in sending), []
                    latest_batch = batch
                    sending.append(buckets[index].gradients)
                    under_way += sending[-1].sending
                    del filling[index]
                if used[number][0] in members:
                    activations = after
                yield activations, held + sum(filling.values()) + under_way
        summing = max((last.summing for last in sending), default=0)
        yield kept[-1] * carries, sum(filling.values()) + under_way + summing


def boundaries(share: Share, footprints: Sequence[Footprint]) -> Iterator[int]:
    """The bytes of each tensor that a micro-batch brings to a rank. It sends one of the same size back."""
    for stage in share.stages:
        if stage.start:
            yield footprints[stage.start - 1].output
        if stage.stop < len(footprints):
            yield footprints[stage.stop - 1].output
