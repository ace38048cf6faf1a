"""The folder that a model came in, and the part of it that a run keeps for its exports."""

import json
import math
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import activity
from shardtrain.models.hf.files import hub
from shardtrain.models.hf.files.architectures import first_tensors

SHARD_BYTES = 4 * 10**9
FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
"""By their names in a safetensors header."""
_FILES, _FORMATS, _UNTRAINED = "files", "tensors.json", "untrained"


class Format(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


@dataclass(frozen=True)
class Original:
    files: list[Path]
    """All but the weights: the config, the generation config, the tokenizer's and the processor's files."""
    formats: Mapping[str, Format]
    """Of every stored tensor."""
    places: Mapping[str, Path]
    """The file of each tensor whose values are at hand."""

    @classmethod
    def of_pretrained(cls, name: str) -> Self:
        tensors = first_tensors(name)
        formats = {key: Format(tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
        return cls(hub.companion_files(name), formats, {key: tensor.file for key, tensor in tensors.items()})

    @classmethod
    def kept_in(cls, folder: Path) -> Self:
        try:
            stored = json.loads((folder / _FORMATS).read_bytes())
            formats = {key: Format(tuple(shape), dtype) for key, (shape, dtype) in stored["tensors"].items()}
            files = [folder / _FILES / Path(name).name for name in stored["files"]]
            for file in files:
                file.stat()
            places: dict[str, Path] = {}
            for file in folder.glob(f"{_UNTRAINED}*.safetensors"):
                with safe_open(file, "pt") as opened:
                    places |= dict.fromkeys(opened.keys(), file)
        except (OSError, SafetensorError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise damaged(folder, error) from error
        return cls(files, formats, places)

    def keep(self, folder: Path, keys: Collection[str]) -> None:
        """Copies the files, and the tensors with these keys. The folder appears only when it is complete."""
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        (partial / _FILES).mkdir(parents=True)
        self.copy_files(partial / _FILES)
        write_tensors(partial, _UNTRAINED, {key: self.formats[key] for key in keys}, self.read)
        listing = {"files": [file.name for file in self.files], "tensors": self.formats}
        (partial / _FORMATS).write_text(json.dumps(listing))
        partial.rename(folder)

    def copy_files(self, folder: Path) -> None:
        for file in self.files:
            shutil.copyfile(file, folder / file.name)

    def read(self, key: str) -> torch.Tensor:
        with safe_open(self.places[key], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(key)
        return tensor


def is_kept_in(folder: Path) -> bool:
    return (folder / _FORMATS).is_file()


def damaged(folder: Path, cause: object) -> Refusal:
    return Refusal(
        f"{folder} is damaged ({cause}). Restore it from a copy, or delete it: "
        "the export then reads model.pretrained itself."
    )


def write_tensors(
    folder: Path, stem: str, formats: Mapping[str, Format], read: Callable[[str], torch.Tensor]
) -> None:
    """Holds one file's tensors at a time, so that a model larger than memory can be written."""
    split = split_state_dict_into_shards_factory(
        dict(formats),
        get_storage_size=lambda stored: stored.nbytes,
        filename_pattern=f"{stem}{{suffix}}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    with activity(f"Writing the {stem} tensors", len(formats)) as advance:
        for file, keys in split.filename_to_tensors.items():
            tensors = {}
            for key in keys:
                # A copy, because safetensors refuses tensors that share memory or are not contiguous.
                tensors[key] = read(key).clone(memory_format=torch.contiguous_format)
                advance(1)
            save_file(tensors, folder / file, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
