"""How many rows a replay takes at a time, and how it multiplies them."""

import math
from typing import NamedTuple

import torch

from lightning_inputgrad.ops._forward import products
from lightning_inputgrad.ops._forward.products import Method
from lightning_inputgrad.ops._forward.program import Program

# The size of the widest jet. A CPU wants it near its cache. A GPU wants few, large kernels.
CPU_CHUNK_BYTES = 2**20
GPU_CHUNK_BYTES = 2**27
# Below this, reading the weights costs more than the cache saves.
FEWEST_ROWS = _ROW_ALIGNMENT = 16
_FEWEST_ROWS_LAST = 256
_CACHE_WAYS = 8


class Chunk(NamedTuple):
    rows: range
    evaluation: Method
    training: Method


def chunk_bytes(device: torch.device) -> int:
    return CPU_CHUNK_BYTES * torch.get_num_threads() if device.type == "cpu" else GPU_CHUNK_BYTES


def split(program: Program, streams: int, fused: bool, keeps: bool) -> list[Chunk]:
    widest, total = program.widest_row, program.rows
    # Jets that are kept leave the cache anyway, and a fused kernel passes over them only once.
    budget = chunk_bytes(program.device) * (2 if fused or keeps else 1)
    size = max(budget // (streams * widest * program.dtype.itemsize), FEWEST_ROWS)
    # oneDNN compiles and keeps a kernel for each shape. So it gets only full chunks, whose size ignores the total.
    by_onednn = widest >= products.LEAST_ONEDNN_COLUMNS and products.prefers_onednn(program.device, program.dtype)
    if by_onednn:
        size -= size % _ROW_ALIGNMENT
    else:
        size = _ROW_ALIGNMENT * math.ceil(total / math.ceil(total / size) / _ROW_ALIGNMENT)
    # A fused kernel reads all streams at once. At a round distance from each other, they compete for one cache set.
    size += fused and streams > _CACHE_WAYS and program.device.type == "cpu"

    def chunk(rows: range) -> Chunk:
        if by_onednn and len(rows) == size:
            return Chunk(rows, Method.ONEDNN, Method.ONEDNN)
        is_last = len(rows) >= _FEWEST_ROWS_LAST and products.prefers_rows_last(program.device, program.dtype, widest)
        return Chunk(rows, Method.ROWS_LAST if is_last else Method.PLAIN, Method.PLAIN)

    return [chunk(range(start, min(start + size, total))) for start in range(0, total, size)]
