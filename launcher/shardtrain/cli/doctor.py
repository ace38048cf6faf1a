"""`shardtrain doctor`: devices, versions and which kernels will run, with the fix for each fault."""

import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from shardtrain.cli.main import bare_parser
from shardtrain.core.errors import Refusal
from shardtrain.core.io.paths import cache_root
from shardtrain.launch import gpus

if TYPE_CHECKING:
    import torch

Line = tuple[str, str]
_FAULT = "Fault"
_NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")


def main(arguments: list[str]) -> int:
    parser = bare_parser("doctor")
    parser.epilog = "Each fault comes with its fix, and makes the exit status 1."
    parser.parse_args(arguments)
    faults = 0
    for section in (_versions, _host, _gpus):
        for label, text in section():
            faults += label == _FAULT
            # Paths and compilers' messages must not act on the terminal.
            shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
            print(f"{label:<12}{shown}", flush=True)
        print()
    print(f"{faults} fault{'s' if faults > 1 else ''} found." if faults else "No faults found.")
    return 1 if faults else 0


def _versions() -> Iterator[Line]:
    import torch
    import torch.distributed as dist

    from shardtrain.ops.cupy_install import installed_cupys

    yield "shardtrain", metadata.version("shardtrain")
    yield "Python", f"{platform.python_version()} at {sys.executable}"
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    yield "torch", f"{torch.__version__}, built {build}"
    cupys = [f"{package} {version}" for package, version in installed_cupys().items()]
    yield "CuPy", ", ".join(cupys) or "not installed (only a GPU needs it)"
    if dist.is_available():
        yield "Collectives", ", ".join(name for name in ("gloo", "nccl") if dist.is_backend_available(name))
    else:
        yield _FAULT, "This torch was built without torch.distributed. Install an official build."
    yield "Cache", str(cache_root())


def _host() -> Iterator[Line]:
    import torch

    from shardtrain.ops.compiler import instruction_set

    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    threads = torch.get_num_threads()
    yield "cpu", f"{platform.machine()}, {threads} thread{'s' * (threads > 1)}, {memory / 2**30:.1f} GiB"
    yield from _kernels(torch.device("cpu"), f"C++, {instruction_set()}")


def _gpus() -> Iterator[Line]:
    import torch

    if not torch.cuda.is_available():
        yield from _no_gpu()
        return
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield f"cuda:{index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.1f} GiB"
        try:
            for visible in gpus.visible_gpus()[index : index + 1]:
                gpus.check_architecture(visible, torch.cuda.get_arch_list())
        except Refusal as refusal:
            yield _FAULT, str(refusal)
        else:
            yield from _kernels(torch.device("cuda", index), "CuPy RawKernels")


def _no_gpu() -> Iterator[Line]:
    import torch

    yield "GPU", "none that torch can use"
    try:
        gpus.check_driver(gpus.visible_gpus())
    except Refusal as refusal:
        yield _FAULT, str(refusal)
        return
    if not _NVIDIA_DRIVER.exists():
        return
    if torch.version.cuda is None:
        fault = "this torch has no CUDA. Install a CUDA build of torch, and then the CuPy that matches it."
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        fault = f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r} leaves no usable GPU. Unset it."
    else:
        fault = f"CUDA {torch.version.cuda} does not start. Update the driver, or use an older CUDA's torch."
    yield _FAULT, f"There is an NVIDIA driver, but {fault}"


def _kernels(device: "torch.device", description: str) -> Iterator[Line]:
    from shardtrain.ops.backend import Unavailable
    from shardtrain.ops.selection import fused_backend

    try:
        yield "  kernels", f"{fused_backend(device).name} ({description}), self-check passed"
    except Unavailable as cause:
        yield "  kernels", "torch (plain, and slower)"
        yield _FAULT, f"The fused kernels cannot run on {device}: {cause}"
