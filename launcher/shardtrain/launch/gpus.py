"""The GPUs that this process may use, and whether the installed torch can run on them.

Nothing here imports torch or initialises CUDA, which would stop the process from forking ranks.
"""

import importlib.util
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from shardtrain.core.errors import Refusal
from shardtrain.launch.host import read_or_empty

# The driver applies CUDA_VISIBLE_DEVICES, MIG and container limits exactly as it will for the ranks.
# Attributes 75 and 76 are the major and minor compute capability. Only the second version of
# cuDeviceGetUuid tells MIG instances apart, and drivers older than CUDA 11.4 lack it.
_LIST_GPUS = """
import ctypes, json, uuid
driver = ctypes.CDLL("libcuda.so.1")

def number(function, *arguments):
    value = ctypes.c_int()
    assert function(ctypes.byref(value), *arguments) == 0
    return value.value

assert driver.cuInit(0) == 0
for index in range(number(driver.cuDeviceGetCount)):
    device = number(driver.cuDeviceGet, index)
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    assert driver.cuDeviceGetName(name, len(name), device) == 0
    assert getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)(identity, device) == 0
    major, minor = (number(driver.cuDeviceGetAttribute, attribute, device) for attribute in (75, 76))
    print(json.dumps([
        name.value.decode(), f"GPU-{uuid.UUID(bytes=identity.raw)}", 10 * major + minor,
        number(driver.cuDriverGetVersion),
    ]))
"""
_LIST_ARCHITECTURES = "import torch; print(*torch.cuda.get_arch_list())"
_FIRST_DRIVER = {12: 525, 13: 580}
"""For each major version of CUDA, the first Linux driver that runs it."""
_OR_CPU = "trainer.device=cpu trains without a GPU."


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str
    capability: int
    """The compute capability as torch writes it after `sm_`: 90 for 9.0."""
    driver_cuda: int
    """The newest CUDA that its driver runs, as the driver writes it: 12040 for 12.4."""


def visible_gpus() -> list[Gpu]:
    """In the order in which torch numbers them. There are none if the installed torch is a CPU build."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return _ask_driver(visible) if visible != "" and torch_cuda_version() else []


def num_visible_gpus() -> int:
    return len(visible_gpus())


def torch_cuda_version() -> str | None:
    """`torch.version.cuda`, without the seconds that importing torch takes."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    source = Path(spec.origin).with_name("version.py").read_text()
    found = re.search(r"^cuda\b[^=]*=\s*['\"]([\d.]+)", source, re.MULTILINE)
    return found[1] if found else None


@cache
def torch_architectures() -> list[str]:
    """`torch.cuda.get_arch_list()`. It takes as long as importing torch, so call it while the ranks load."""
    return _output_of("-Pc", _LIST_ARCHITECTURES).split()


def check_driver(gpus: Sequence[Gpu]) -> None:
    """A driver runs every minor version of its own major version of CUDA, and all older ones."""
    needed = torch_cuda_version() or "0"
    needed_major = int(needed.partition(".")[0])
    for gpu in gpus:
        major, minor = gpu.driver_cuda // 1000, gpu.driver_cuda % 1000 // 10
        if major < needed_major:
            release = _FIRST_DRIVER.get(needed_major)
            update = f"{release} or newer" if release else f"one for CUDA {needed_major}"
            other_torch = f", or install a torch built for CUDA {major}" if major in _FIRST_DRIVER else ""
            raise Refusal(
                f"The NVIDIA driver is too old: it runs CUDA up to {major}.{minor}, and this torch is built "
                f"for CUDA {needed}. Update the driver to {update}{other_torch}. {_OR_CPU}"
            )


def check_architecture(gpu: Gpu, architectures: Sequence[str]) -> None:
    """Machine code (`sm_80`) runs on later GPUs of the same major version, and PTX (`compute_80`) on all."""
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(architectures))]
    usable = [number for kind, number in built if kind == "compute" or number // 10 == gpu.capability // 10]
    if not built or any(number <= gpu.capability for number in usable):
        return
    too_old = gpu.capability < min(number for _, number in built)
    fix = "an older CUDA (the 12.6 builds go back to sm_50)" if too_old else "a newer CUDA"
    raise Refusal(
        f"The {gpu.name} (sm_{gpu.capability}) is too {'old' if too_old else 'new'} for this torch, which "
        f"has code for {', '.join(architectures)}. Install a torch built for {fix}. {_OR_CPU}"
    )


def host_identity() -> str:
    """What NCCL tells hosts apart by. The boot id separates containers that have the same host name."""
    boot_id = read_or_empty(Path("/proc/sys/kernel/random/boot_id"))
    return os.environ.get("NCCL_HOSTID", socket.gethostname() + boot_id)


def check_one_rank_each(places: Sequence[Sequence[str]]) -> None:
    """`places` has each rank's host identity and GPU UUID. NCCL would fail in its first collective."""
    owners: dict[tuple[str, str], int] = {}
    for rank, (host, uuid) in enumerate(places):
        if (owner := owners.setdefault((host, uuid), rank)) != rank:
            raise Refusal(
                f"Ranks {owner} and {rank} would share one GPU ({uuid}), which NCCL does not allow. Start "
                "no more ranks on a host than it has GPUs, and let each rank see all of them or only its "
                f"own. `shardtrain doctor` shows which are visible. {_OR_CPU}"
            )


@cache
def _ask_driver(visible: str | None) -> list[Gpu]:
    """The argument only keys the cache."""
    return [Gpu(*json.loads(line)) for line in _output_of("-ISc", _LIST_GPUS).splitlines()]


def _output_of(flags: str, program: str) -> str:
    """Runs Python in a throwaway process. A failure gives no output, and `shardtrain doctor` says why."""
    done = subprocess.run([sys.executable, flags, program], capture_output=True, text=True, check=False)
    return done.stdout if done.returncode == 0 else ""
