"""Finds a CuPy that suits this torch, or says what to install."""

import importlib
from contextlib import suppress
from importlib import metadata
from types import ModuleType

import torch

from shardtrain.ops.backend import Unavailable

_PACKAGES = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")


def installed_cupys() -> dict[str, str]:
    """The version of each installed CuPy package. They all install one module, and overwrite each other."""
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def import_cupy() -> ModuleType:
    if torch.version.cuda is None:
        raise Unavailable("this torch is not built for NVIDIA's CUDA, which the GPU kernels need.")
    wanted = f"cupy-cuda{torch.version.cuda.partition('.')[0]}x"
    install = f"pip install '{wanted}>=14'"
    found = installed_cupys()
    replace = f"pip uninstall -y {' '.join(found)} && {install}"
    if not found:
        raise Unavailable(f"CuPy is not installed. Run: {install}")
    if len(found) > 1:
        raise Unavailable(f"{' and '.join(found)} are installed over each other. Run: {replace}")
    ((package, version),) = found.items()
    if package not in (wanted, "cupy"):
        raise Unavailable(f"{package} does not match torch's CUDA {torch.version.cuda}. Run: {replace}")
    if int(version.partition(".")[0]) < 14:
        raise Unavailable(f"CuPy {version} is older than 14. Run: {replace}")
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise Unavailable(f"CuPy does not load ({one_line(error)}). Run: {replace}") from error


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
