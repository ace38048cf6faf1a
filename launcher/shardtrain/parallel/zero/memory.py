"""An account of the bytes that a rank holds between steps."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

KINDS = ("weights", "gradients", "masters", "optimizer state")


class Bytes(NamedTuple):
    device: int
    host: int
    disk: int = 0


@dataclass(frozen=True)
class MemoryUsage:
    """`entries[parameter][kind]`. Memory that serves as two kinds is counted under the first."""

    entries: dict[str, dict[str, Bytes]]

    @classmethod
    def count(
        cls, holdings: Iterable[tuple[str, str, bool, torch.Tensor]], on_disk: Callable[[torch.Tensor], bool]
    ) -> "MemoryUsage":
        """Counts (parameter, kind, whether offloaded, tensor). A view must come after the tensor it views."""
        entries: dict[str, dict[str, Bytes]] = {}
        counted: defaultdict[tuple[str, torch.device], list[range]] = defaultdict(list)
        for name, kind, offloaded, tensor in holdings:
            entry = entries.setdefault(name, dict.fromkeys(KINDS, Bytes(0, 0)))
            start, earlier = tensor.data_ptr(), counted[name, tensor.device]
            if not any(start in addresses for addresses in earlier):
                earlier.append(range(start, start + tensor.nbytes))
                place = "disk" if on_disk(tensor) else "host" if offloaded else "device"
                entry[kind] = _add([entry[kind], Bytes(0, 0)._replace(**{place: tensor.nbytes})])
        return cls(entries)

    @property
    def by_kind(self) -> dict[str, Bytes]:
        return {kind: _add(entry[kind] for entry in self.entries.values()) for kind in KINDS}

    @property
    def by_parameter(self) -> dict[str, Bytes]:
        return {name: _add(entry.values()) for name, entry in self.entries.items()}

    @property
    def total(self) -> Bytes:
        return _add(self.by_kind.values())


def _add(sizes: Iterable[Bytes]) -> Bytes:
    return Bytes(*map(sum, zip(Bytes(0, 0), *sizes, strict=True)))
