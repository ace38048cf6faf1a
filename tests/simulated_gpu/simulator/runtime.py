"""The functions of torch.cuda, for a host with SIMULATED_GPUS identical GPUs."""

import os
import uuid
from enum import IntEnum
from types import SimpleNamespace

import torch

from simulated_gpu.simulator import memory, streams

_CAPABILITY = (9, 0)  # libcuda.c has the same
_MEMORY_BYTES = 80 * 2**30


class CudaError(IntEnum):
    success = 0
    invalidValue = 1
    hostMemoryAlreadyRegistered = 712
    hostMemoryNotRegistered = 713


def _visible_gpus():
    everything = range(int(os.environ["SIMULATED_GPUS"]))
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return everything if chosen is None else [int(number) for number in chosen.split(",") if number]


def _properties(device=None):
    return SimpleNamespace(
        name="Simulated GPU",
        major=_CAPABILITY[0],
        minor=_CAPABILITY[1],
        total_memory=_MEMORY_BYTES,
        multi_processor_count=132,
        uuid=uuid.UUID(int=1 + _visible_gpus()[streams.device_index(device)]),
    )


def _set_device(device):
    if streams.device_index(device) >= len(_visible_gpus()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    streams.current.device = streams.device_index(device)


class _Device:
    def __init__(self, device):
        self.idx = streams.device_index(device)

    def __enter__(self):
        self._before = streams.current.device
        _set_device(self.idx)

    def __exit__(self, *error):
        streams.current.device = self._before


def _host_register(address, size, flags):
    if not address or size <= 0:
        return CudaError.invalidValue
    if any(
        start < address + size and address < start + length for start, length in memory.registered.items()
    ):
        return CudaError.hostMemoryAlreadyRegistered
    memory.registered[address] = size
    return CudaError.success


def _host_unregister(address):
    streams.synchronize(cause="cudaHostUnregister")
    return CudaError.success if memory.registered.pop(address, None) else CudaError.hostMemoryNotRegistered


def _allocated(device=None):
    return memory.allocated[streams.device_index(device)]


def _peak(device=None):
    return memory.peak[streams.device_index(device)]


def _reset_peak(device=None):
    memory.peak[streams.device_index(device)] = _allocated(device)


class _Generators:
    """Random operators run on the CPU, so every GPU draws from the host's generator."""

    def __getitem__(self, index):
        return torch.default_generator


def install():
    torch.version.cuda = "13.0"
    cudart = SimpleNamespace(
        cudaError=CudaError,
        cudaGetErrorString=lambda error: CudaError(error).name,
        cudaHostRegister=_host_register,
        cudaHostUnregister=_host_unregister,
    )
    vars(torch.cuda).update(
        is_available=lambda: bool(_visible_gpus()),
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        init=lambda: None,
        _lazy_init=lambda: None,
        _lazy_call=lambda function, **options: None,
        _initialized=True,
        device_count=lambda: len(_visible_gpus()),
        current_device=streams.device_index,
        set_device=_set_device,
        device=_Device,
        get_arch_list=lambda: ["sm_80", "sm_90"],
        get_device_properties=_properties,
        default_generators=_Generators(),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.use_stream,
        set_stream=streams.set_stream,
        current_stream=streams.current_stream,
        default_stream=streams.default_stream,
        synchronize=streams.synchronize,
        _cudart=cudart,
        empty_cache=lambda: None,
        _sleep=lambda cycles: None,
        memory_allocated=_allocated,
        memory_reserved=_allocated,
        max_memory_allocated=_peak,
        max_memory_reserved=_peak,
        reset_peak_memory_stats=_reset_peak,
        mem_get_info=lambda device=None: (_MEMORY_BYTES - _allocated(device), _MEMORY_BYTES),
    )
