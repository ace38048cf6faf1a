"""What `import cupy` finds beside the simulated GPU."""

from simulated_gpu.simulator.kernels import RawKernel, cuda

__all__ = ["RawKernel", "cuda"]
__version__ = "14.0.0"
