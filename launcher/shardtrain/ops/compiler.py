"""Compiles the host kernels on first use, into the user's cache."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

from shardtrain.core.io.paths import cache_root, shipped
from shardtrain.core.io.progress import activity
from shardtrain.ops.backend import Unavailable

_log = logging.getLogger(__name__)

# No fused multiply-add but where the source asks for one: see kernels/common.h.
# The last two let loops vectorise, and change no result.
_FLAGS = (
    "-std=c++17",
    "-O3",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
)
# These are named sets and not -march=native, so that machines with different CPUs can share one cache.
_VECTOR_FLAGS = {
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mf16c"),
    "AVX2": ("-mavx2", "-mf16c", "-mfma"),
}
_FIX = "Install g++ or clang++ (on Debian or Ubuntu: apt install g++), or point CXX at one."


def instruction_set() -> str:
    """The instruction set that torch uses, so that ATEN_CPU_CAPABILITY controls our kernels too."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability in _VECTOR_FLAGS:
        return capability
    return "NEON" if platform.machine().lower() in ("aarch64", "arm64") else "portable"


def load_library() -> ctypes.CDLL:
    flags = (*_FLAGS, *_VECTOR_FLAGS.get(instruction_set(), ()))
    sources = sorted([*shipped("kernels").glob("*.h"), *(shipped("kernels") / "cpu").iterdir()])
    # A machine with no compiler can use a library that a similar machine built, unless CXX names a particular
    # compiler.
    recipe = (flags, os.environ.get("CXX", ""), platform.system(), platform.machine(), platform.libc_ver())
    key = _digest(repr(recipe).encode() + b"".join(path.read_bytes() for path in sources if path.is_file()))
    folder = cache_root() / "kernels" / key
    try:
        if (library := _sound_library(folder)) is None:
            folder.mkdir(parents=True, exist_ok=True)
            with activity("Compiling the host kernels"), FileLock(folder / "lock"):
                library = _sound_library(folder) or _compile(flags, folder)
        return ctypes.CDLL(str(library))
    except OSError as error:
        _log.warning(
            "The kernel cache %s cannot be used (%s), so each run compiles again. "
            "Set SHARDTRAIN_CACHE to a folder that you can write to and run programs from.",
            folder.parent,
            error.strerror or error,
        )
    try:
        with activity("Compiling the host kernels"), tempfile.TemporaryDirectory() as scratch:
            return ctypes.CDLL(str(_compile(flags, Path(scratch))))
    except OSError as error:
        raise Unavailable(f"the compiled kernels do not load ({error}). {_FIX}") from error


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _sound_library(folder: Path) -> Path | None:
    """Checks a library against the digest in its name, because loading a truncated one kills the process."""
    return next((path for path in folder.glob("*.so") if path.stem == _digest(path.read_bytes())), None)


def _compiler() -> list[str]:
    if chosen := os.environ.get("CXX", "").strip():
        command = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        if not shutil.which(command[0]):
            raise Unavailable(f"CXX names the compiler {command[0]!r}, which was not found. {_FIX}")
        return command
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise Unavailable(f"no C++ compiler was found. {_FIX}")


def _compile(flags: tuple[str, ...], folder: Path) -> Path:
    compiler = _compiler()
    # The sources are compiled as one unit, so that the system's vector headers are parsed only once.
    sources = shipped("kernels") / "cpu"
    unit = "".join(f'#include "{path.name}"\n' for path in sorted(sources.glob("*.cpp")))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / "kernels.so"
        command = [*compiler, *flags, "-I", str(sources), "-x", "c++", "-", "-o", str(built)]
        result = subprocess.run(
            command, input=unit, capture_output=True, text=True, errors="replace", cwd=scratch
        )
        if result.returncode or not built.exists():
            _log.debug("%s\n%s", shlex.join(command), result.stderr)
            lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[0])
            raise Unavailable(f"the compiler {compiler[0]!r} failed with {cause.strip()!r}. {_FIX}")
        return built.replace(folder / f"{_digest(built.read_bytes())}.so")
