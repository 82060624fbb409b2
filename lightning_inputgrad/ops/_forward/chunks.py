"""How many rows a replay takes at a time."""

import math

import torch

from lightning_inputgrad.ops._forward.program import Program

# The size of the widest jet. A CPU wants it near its cache. A GPU wants few, large kernels.
CPU_CHUNK_BYTES = 2**20
GPU_CHUNK_BYTES = 2**27
# Below this, reading the weights costs more than the cache saves.
FEWEST_ROWS = _ROW_ALIGNMENT = 16


def chunk_bytes(device: torch.device) -> int:
    return CPU_CHUNK_BYTES * torch.get_num_threads() if device.type == "cpu" else GPU_CHUNK_BYTES


def split(program: Program, streams: int, fused: bool, keeps: bool) -> list[range]:
    widest, total = program.widest_row, program.rows
    # Jets that are kept leave the cache anyway, and a fused kernel passes over them only once.
    budget = chunk_bytes(program.device) * (2 if fused or keeps else 1)
    size = max(budget // (streams * widest * program.dtype.itemsize), FEWEST_ROWS)
    size = _ROW_ALIGNMENT * math.ceil(total / math.ceil(total / size) / _ROW_ALIGNMENT)
    return [range(start, min(start + size, total)) for start in range(0, total, size)]
