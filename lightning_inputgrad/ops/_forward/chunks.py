"""How many points a replay takes at a time."""

import math

import torch

from lightning_inputgrad.ops._forward.program import Program

# The size of the widest jet. A CPU wants it near its cache. A GPU wants few, large kernels.
CPU_CHUNK_BYTES = 2**20
GPU_CHUNK_BYTES = 2**27
# Below this, reading the weights costs more than the cache saves.
_FEWEST_POINTS = 16
_MOST_OVERSIZE = 8


def chunk_bytes(device: torch.device) -> int:
    return CPU_CHUNK_BYTES * torch.get_num_threads() if device.type == "cpu" else GPU_CHUNK_BYTES


def fewest_points(program: Program) -> int:
    """The smallest chunk. Each is a multiple of this, which is whole rows."""
    per_row = program.points // program.rows
    return per_row * math.ceil(_FEWEST_POINTS / per_row)


def split(program: Program, streams: int, fused: bool, keeps: bool) -> list[range]:
    """The points of each chunk."""
    total, unit = program.points, fewest_points(program)
    # Jets that are kept leave the cache anyway, and a fused kernel passes over them only once.
    budget = chunk_bytes(program.device) * (2 if fused or keeps else 1)
    # Where most steps are far narrower than the widest, chunks for that one would leave them all overhead. Larger
    # ones make a wave function 1.5 times as fast.
    width = program.widest_point
    if program.device.type == "cpu" and 2 * program.mean_point < width:
        width = max(program.mean_point, width // _MOST_OVERSIZE)
    size = max(budget // (streams * width * program.dtype.itemsize), unit)
    size = unit * math.ceil(total / math.ceil(total / size) / unit)
    return [range(start, min(start + size, total)) for start in range(0, total, size)]
