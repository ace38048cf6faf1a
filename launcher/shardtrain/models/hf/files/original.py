"""The folder that a model came in, and the part of it that a run keeps for its exports."""

import logging
import math
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import drafted, read_json, write_json
from shardtrain.core.io.progress import activity
from shardtrain.data.hub import fetch, is_hub_name, is_own_file
from shardtrain.data.text.tokenizer_files import TOKENIZER_FILES
from shardtrain.models.hf.files import hub
from shardtrain.models.hf.files.architectures import first_tensors
from shardtrain.models.hf.files.quantization import Weight
from shardtrain.models.hf.files.reading import read_weight

log = logging.getLogger(__name__)

SHARD_BYTES = 4 * 10**9
FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
"""By their names in a safetensors header."""
_FILES, _FORMATS, _UNTRAINED = "files", "tensors.json", "untrained"
# All that belongs to a model besides its weights. Its code is copied, and never run.
_COMPANIONS = (
    *(hub.CONFIG, hub.GENERATION_CONFIG, "README.md", "LICEN[CS]E*", "NOTICE*", "USE_POLICY.md"),
    *(pattern for pattern in TOKENIZER_FILES if "/" not in pattern),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "processing_*.py", "image_processing_*.py"),
)


class Format(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


@dataclass(frozen=True)
class Original:
    files: Sequence[Path] = ()
    """All but the weights: the config, the generation config, the tokenizer's and the processor's files."""
    formats: Mapping[str, Format] = field(default_factory=dict)
    """Of every stored tensor."""
    places: Mapping[str, Weight] = field(default_factory=dict)
    """The tensors whose values are at hand."""

    @classmethod
    def of_pretrained(cls, name: str) -> Self:
        tensors = first_tensors(name)
        formats = {key: Format(tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
        return cls(companion_files(name), formats, tensors)

    @classmethod
    def kept_in(cls, folder: Path) -> Self:
        try:
            stored = read_json(folder / _FORMATS)
            formats = {key: Format(tuple(shape), dtype) for key, (shape, dtype) in stored["tensors"].items()}
            files = [folder / _FILES / Path(name).name for name in stored["files"]]
            for file in files:
                file.stat()
            places: dict[str, Weight] = {}
            for file in folder.glob(f"{_UNTRAINED}*.safetensors"):
                with safe_open(file, "pt") as opened:
                    places |= {key: Weight(key, file, *formats[key]) for key in opened.keys()}  # noqa: SIM118
        except (OSError, SafetensorError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise damaged(folder, error) from error
        return cls(_companions_among(files, folder), formats, places)

    def keep(self, folder: Path, keys: Collection[str]) -> None:
        """Copies the files, and the tensors with these keys. The folder appears only when it is complete."""
        with drafted(folder) as draft:
            (draft / _FILES).mkdir(parents=True)
            self.copy_files(draft / _FILES)
            write_tensors(draft, _UNTRAINED, {key: self.formats[key] for key in keys}, self.read)
            write_json(draft / _FORMATS, {"files": [f.name for f in self.files], "tensors": self.formats})

    def copy_files(self, folder: Path) -> None:
        for file in self.files:
            shutil.copyfile(file, folder / file.name)

    def read(self, key: str) -> torch.Tensor:
        return read_weight(self.places[key])


def companion_files(name: str) -> list[Path]:
    """Fetches, if need be, all that belongs to the model besides its weights."""
    folder = fetch(hub.KEY, name, _COMPANIONS) if is_hub_name(name) else hub.folder_of(name)
    files = [file for file in sorted(folder.iterdir()) if file.is_file() and ".safetensors" not in file.name]
    return _companions_among(files, folder)


def _companions_among(files: Iterable[Path], folder: Path) -> list[Path]:
    """People keep tokens, notes and data beside a model, and exports get published."""
    taken, others = [], []
    for file in files:
        if not any(map(file.match, _COMPANIONS)) or not is_own_file(file, folder):
            others.append(f"{file.name} (a link)" if file.is_symlink() else file.name)
            continue
        taken.append(file)
        if file.name.endswith("config.json"):
            hub.read_model_json(str(folder), file)
    if others:
        more = f" and {len(others) - 20} more" if others[20:] else ""
        log.info(f"Left out, as no part of the model in {folder}: {', '.join(others[:20])}{more}.")
    return taken


def is_kept_in(folder: Path) -> bool:
    return (folder / _FORMATS).is_file()


def damaged(folder: Path, cause: object) -> Refusal:
    return Refusal(
        f"{folder} is damaged ({cause}). Restore it from a copy, or delete it: "
        "the export then reads model.pretrained itself."
    )


def write_tensors(
    folder: Path,
    stem: str,
    formats: Mapping[str, Format],
    read: Callable[[str], torch.Tensor],
    *,
    in_shards: bool = True,
    metadata: Mapping[str, str] = {},
) -> None:
    """Holds one file's tensors at a time, so that a model larger than memory can be written."""
    split = split_state_dict_into_shards_factory(
        dict(formats),
        get_storage_size=lambda stored: stored.nbytes,
        filename_pattern=f"{stem}{{suffix}}.safetensors",
        max_shard_size=SHARD_BYTES if in_shards else sys.maxsize,
    )
    with activity(f"Writing the {stem} tensors", len(formats)) as advance:
        for file, keys in split.filename_to_tensors.items():
            tensors = {}
            for key in keys:
                # A copy, because safetensors refuses tensors that share memory or are not contiguous.
                tensors[key] = read(key).clone(memory_format=torch.contiguous_format)
                advance(1)
            save_file(tensors, folder / file, {"format": "pt", **metadata})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / f"{stem}.safetensors.index.json", index)
