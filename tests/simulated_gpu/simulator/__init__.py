"""CUDA devices, streams and NCCL, simulated inside a process that has only the CPU.

A "GPU tensor" is a CPU tensor whose storage is labelled with a device. docs/internals/gpus.md says what is
checked, and what is not.
"""

from simulated_gpu.simulator import attention, nccl, operators, runtime, tensors


def install():
    """Changes torch for the rest of this process's life."""
    for part in runtime, tensors, nccl, attention, operators:
        part.install()
