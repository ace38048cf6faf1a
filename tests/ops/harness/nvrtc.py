"""NVIDIA's run-time compiler, which needs neither a GPU nor a driver."""

import ctypes
import hashlib
import json
import os
from importlib import metadata
from typing import NamedTuple

import torch

from shardtrain.core.io.paths import cache_root
from shardtrain.ops import cuda

# The one that came with torch, which CuPy will use. Beside a CPU build, the `nvrtc` extra has version 12.
MAJOR = int((torch.version.cuda or "12").partition(".")[0])
PACKAGE = "nvidia-cuda-nvrtc-cu12" if MAJOR == 12 else "nvidia-cuda-nvrtc"
ARCHITECTURES = ["sm_70" if MAJOR == 12 else "sm_75", "sm_80", "sm_90"]
# What CuPy 14 adds to a RawKernel's options, in cupy/cuda/compiler.py.
_CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


class Compiled(NamedTuple):
    ptx: str
    log: str
    """With ptxas's report of registers and spills."""


def compile_for(file, architecture):
    """Kept in the tests' cache, under everything that the result depends on."""
    options = [*cuda.OPTIONS, *_CUPY_OPTIONS, f"-arch={architecture}", "--ptxas-options=-v"]
    inputs = (cuda.source(file), options, metadata.version(PACKAGE))
    path = cache_root() / "nvrtc" / hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps(_compile(file, options)))
        partial.replace(path)
    return Compiled(*json.loads(path.read_text()))


def _compile(file, options):
    files = metadata.files(PACKAGE)
    nvrtc = ctypes.CDLL(str(next(path for path in files if path.name == f"libnvrtc.so.{MAJOR}").locate()))
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), cuda.source(file).encode(), file.encode(), 0, None, None)
    encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), encoded)

    def fetch(what):
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value + 1)
        nvrtc[f"nvrtcGet{what}"](program, content)
        return content.value.decode()

    assert status == 0, fetch("ProgramLog")
    compiled = Compiled(fetch("PTX"), fetch("ProgramLog"))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return compiled
