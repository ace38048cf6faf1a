"""The tensors that bitsandbytes stores for a quantized weight. It does not import torch.

With 4 bits, the whole weight is one run of codes, and its shape is in a small tensor that holds JSON. Each
block has a scale, which double quantization stores as a byte with scales of its own. With 8 bits, each row
has a scale.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from shardtrain.models.hf.files.hub import StoredTensor

_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(?:nf4|fp4)|(.+\.weight)_format")
_CONV1D = re.compile(r"(gpt2|gpt-sw3|openai-gpt|imagegpt) .*\.(c_attn|c_proj|c_fc|q_attn)\.weight")
_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}


class Packed(NamedTuple):
    parts: Mapping[str, tuple[str, Path]]
    """The name and file of each stored tensor, by its role."""
    shape: tuple[int, ...]
    block: int
    nested: tuple[int, float] | None
    """Under double quantization: the scales that share a scale, and what is added to them all."""
    transposed: bool
    """A Conv1D's weight is stored as a Linear's."""


def packed_weights(model_type: object, stored: Mapping[str, StoredTensor]) -> Iterator[tuple[str, Packed]]:
    """Raises ValueError, with the name of a weight whose tensors do not fit together."""
    states = sorted((t.file, key, found) for key, t in stored.items() if (found := _STATE.fullmatch(key)))
    for file, some in groupby(states, key=lambda state: state[0]):
        with safe_open(file, "numpy") as opened:
            for _, name, found in some:
                key = found[1] or found[2]
                try:
                    state = (
                        json.loads(bytes(opened.get_tensor(name))) if found[1] else opened.get_tensor(name)
                    )
                    names, shape, block, nested = (_four_bits if found[1] else _eight_bits)(
                        key, state, stored
                    )
                    parts = {
                        role: (part, stored[part].file) for role, part in (names | {"state": name}).items()
                    }
                except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
                    raise ValueError(key) from error
                yield key, Packed(parts, shape, block, nested, bool(_CONV1D.fullmatch(f"{model_type} {key}")))


def _four_bits(key: str, state: Any, stored: Mapping[str, StoredTensor]) -> Any:
    shape, block, nested = tuple(map(int, state["shape"])), int(state["blocksize"]), None
    sizes = {"absmax": (blocks := math.ceil(math.prod(shape) / block)), "quant_map": 16}
    if "nested_offset" in state:
        nested = int(state["nested_blocksize"]), float(state["nested_offset"])
        sizes |= {"nested_absmax": math.ceil(blocks / nested[0]), "nested_quant_map": 256}
    # For FSDP's sake, the codes may be stored as floats.
    num_bytes = math.prod(stored[key].shape) * _BYTES[stored[key].dtype]
    fits = all(stored[f"{key}.{role}"].shape == (size,) for role, size in sizes.items())
    if (
        not fits
        or 2 * num_bytes < math.prod(shape)
        or (stored[f"{key}.absmax"].dtype == "U8") != bool(nested)
    ):
        raise ValueError
    return {"codes": key} | {role: f"{key}.{role}" for role in sizes}, shape, block, nested


def _eight_bits(key: str, order: Any, stored: Mapping[str, StoredTensor]) -> Any:
    """`order` is 0 unless the rows are shuffled into tiles for one kind of GPU."""
    (height, width), scales = stored[key].shape, key.removesuffix("weight") + "SCB"
    if order.any() or stored[key].dtype != "I8" or stored[scales].shape != (height,):
        raise ValueError
    return {"codes": key, "absmax": scales}, (height, width), width, None
