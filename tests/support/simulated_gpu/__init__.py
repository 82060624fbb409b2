"""CUDA and NCCL on a CPU build of torch: real values, a GPU's strictness, and counts of launches and waits.

``install()`` makes ``cuda:0`` to ``cuda:3`` and the backend ``"nccl"`` exist in this process, for good. Call it before
the first backward pass. Tensors are plain ``torch.Tensor``s with CUDA's dispatch keys, so torch's own code takes its
CUDA branches: autocast, autograd's device threads and streams, DDP's reducer. Only the kernels are the CPU's.

It has no cuDNN, fused attention, Triton, CUDA graphs or sparse tensors, and says nothing about speed,
rounding or races between streams.
"""

from tests.support.simulated_gpu.counts import counting, settings, touched
from tests.support.simulated_gpu.installing import build, install, obstacle

__all__ = ["build", "counting", "install", "obstacle", "settings", "touched"]
