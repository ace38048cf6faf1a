"""Stands in for CuPy: the real launch code drives the real .cu files, compiled for the host."""

import ctypes
import hashlib
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from filelock import FileLock

from shardtrain.core.io.paths import cache_root
from shardtrain.ops import cuda, selection

HOST = torch.device("cpu")


class Launch(NamedTuple):
    name: str
    types: str
    arguments: tuple
    blocks: int
    device: object
    stream: object


@cache
def compiled(code, names, flags):
    text = Path(__file__).with_name("shim.h").read_text() + code + "".join(f"\nEXPORT({n})" for n in names)
    path = cache_root() / "shim" / f"{hashlib.sha256(repr((text, flags)).encode()).hexdigest()[:20]}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            command = ["g++", "-std=c++20", "-shared", "-fPIC", "-pthread", "-ffp-contract=off", *flags]
            # A misaligned access is fatal on a GPU. Without -fno-gnu-unique, variants would share statics.
            command += ["-fsanitize=alignment", "-fno-sanitize-recover=alignment", "-fno-gnu-unique"]
            partial = path.with_suffix(".partial")
            subprocess.run([*command, "-xc++", "-", "-o", partial], input=text, text=True, check=True)
            partial.replace(path)
    return ctypes.CDLL(str(path))


class HostCupy:
    """The part of CuPy that the launch code uses. It records launches and checks their argument types."""

    def __init__(self, flags=("-O1",), edit=lambda code: code):
        self.launches = []
        self.first_block = 0
        self._flags, self._edit = flags, edit
        self._names = {}
        self._current = {"device": "CuPy's own", "stream": "CuPy's own"}
        self.cuda = SimpleNamespace(
            Device=lambda index: self._entered("device", index),
            Stream=SimpleNamespace(from_external=lambda stream: self._entered("stream", stream)),
        )

    @contextmanager
    def _entered(self, key, value):
        with mock.patch.dict(self._current, {key: value}):
            yield

    def RawKernel(self, code, name, options):
        # A file is compiled at its first launch, once for all the kernels that were asked of it.
        names = self._names.setdefault(code, set())
        names.add(name)

        def launch(grid, block, arguments):
            library = compiled(self._edit(code), tuple(sorted(names)), self._flags)
            signature = ctypes.CFUNCTYPE(ctypes.c_char_p)((f"signature_{name}", library))().decode()
            assert all(isinstance(argument, np.generic) for argument in arguments), arguments
            types = "".join(argument.dtype.str[1:] for argument in arguments)
            assert types == signature, f"{name} takes {signature}, not {types}"
            (blocks,), (threads,) = grid, block
            assert 0 < blocks < 2**31 and 0 < threads <= 1024 and threads % 32 == 0
            self.launches.append(Launch(name, types, arguments, blocks, **self._current))
            cells = [np.array(argument) for argument in arguments]
            pointers = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
            library[f"launch_{name}"](self.first_block, blocks, threads, pointers)

        return launch


@contextmanager
def running_on(backend):
    """Sends host tensors to `backend`."""
    with mock.patch.dict(selection._chosen, {HOST: backend}):
        yield backend


@contextmanager
def cuda_on_host(**options):
    cupy = HostCupy(**options)
    stream = SimpleNamespace(cuda_stream=7)
    with (
        mock.patch.object(torch.cuda, "current_stream", lambda device: stream),
        running_on(cuda.CudaKernels(cupy, HOST)),
    ):
        yield cupy
