"""Keeps what a model or its user writes into the working weights, such as a clamp or an EMA's update."""

import torch
from torch import nn

from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.parallel.zero.bucket import Bucket

# Checksums travel as float64, which holds whole numbers below this exactly.
_MODULUS = 2**52


class Edits:
    """Detects edits by a parameter's version counter or address. In-place edits of `.data` change neither."""

    def __init__(self, shard_axis: Axis) -> None:
        self._axis = shard_axis
        self._watched: dict[nn.Parameter, tuple[Bucket, int]] = {}
        self._versions: dict[nn.Parameter, int] = {}
        self._edited: list[nn.Parameter] = []
        self._checksums: dict[nn.Parameter, torch.Tensor] = {}
        self.were_seen = False
        """Whether weights have been edited in the course of any step."""

    def watch(self, bucket: Bucket) -> None:
        for index, parameter in enumerate(bucket.parameters):
            self._watched[parameter], self._versions[parameter] = (bucket, index), parameter._version

    def unwatch(self, parameter: nn.Parameter) -> None:
        del self._watched[parameter]

    def keep(self, parameters: list[nn.Parameter]) -> None:
        """Copies the parameters' edits to this rank's masters. The parameters must be gathered."""
        for parameter in parameters:
            bucket, index = self._watched[parameter]
            is_home = parameter.untyped_storage() is bucket.weights.full.untyped_storage()
            if is_home and parameter._version == self._versions[parameter]:
                continue
            bucket.keep_edit(index)
            self._versions[parameter], self.were_seen = parameter._version, True
            self._edited.append(parameter)
            if self._axis.size > 1:
                self._checksums[parameter] = _checksum(parameter)

    def take(self) -> list[nn.Parameter]:
        """Returns the parameters that were edited since the last call."""
        self.keep([p for p, (bucket, _) in self._watched.items() if not bucket.is_guarded])
        edited, self._edited = self._edited, []
        return edited

    @property
    def checksum(self) -> int:
        """A checksum of this step's edits. Each rank keeps only its own rows, so all must edit alike."""
        return int(sum(self._checksums.values())) % _MODULUS

    def refuse_if_unequal(self) -> None:
        """Compares the ranks' weights one by one, since an edit may have left the values as they were."""
        known = {p: int(checksum) for p, checksum in self._checksums.items()}
        known |= {p: int(_checksum(p)) for p, (bucket, _) in self._watched.items() if not bucket.is_guarded}
        ranks = self._axis.all_gather_objects({Layout.of(p).name: checksum for p, checksum in known.items()})
        for name in (name for checksums in ranks for name in checksums):
            if len({checksums.get(name) for checksums in ranks}) > 1:
                raise Refusal(
                    f"The data ranks changed {name} in place in different ways, as an Embedding with "
                    "max_norm does, and ZeRO keeps only one rank's copy of each row. Make the same edit on "
                    "every rank, or choose ZeRO stage 0."
                )

    def forget(self) -> None:
        self._checksums.clear()


def _checksum(parameter: nn.Parameter) -> torch.Tensor:
    return parameter.detach().reshape(-1).view(torch.int16).sum()
