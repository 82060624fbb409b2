"""Carrying derivatives forward along a tape, a chunk of rows at a time and without a graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_inputgrad.ops._jet import Chunk, Jet
from lightning_inputgrad.ops._tape import Tape, fill

# The size of the widest jet. A CPU wants it near its cache. A GPU wants few, large kernels.
CPU_CHUNK_BYTES = 2**20
GPU_CHUNK_BYTES = 2**27
# Below this, reading the weights costs more than the cache saves.
_FEWEST_ROWS = 16


def propagate(tape: Tape, x: Tensor, directions: Sequence[int], summed: int) -> Tensor:
    """The output's stack ``(parts, N, C)``: value, slope along each direction, and Laplacian over the first ``summed``."""
    seed = x.new_zeros(1 + len(directions) + bool(summed), 1, x.shape[1])
    seed[1 : 1 + len(directions), 0] = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)[list(directions)]
    result = x.new_empty(len(seed), *tape.samples[tape.output].shape)
    row_bytes = len(seed) * max(sample.stack.numel() for sample in tape.samples) * x.element_size()
    budget = CPU_CHUNK_BYTES * torch.get_num_threads() if x.device.type == "cpu" else GPU_CHUNK_BYTES
    chunk_rows = max(budget // row_bytes, _FEWEST_ROWS)
    last_reads = _last_reads(tape)
    for start in range(0, len(x), chunk_rows):
        chunk = Chunk(start, min(start + chunk_rows, len(x)), len(x), len(directions), summed)
        stack = seed.expand(-1, chunk.stop - start, -1).clone()
        stack[0] = x[start : chunk.stop]
        jets = {0: Jet(stack, chunk)}
        del stack
        for step, done in zip(tape.steps, last_reads, strict=True):
            args = fill(step.args, jets)
            for slot in done:
                jets.pop(slot).spare = step.reads.count(slot) == 1
            made = step.rule(*args, **step.kwargs)
            for slot, jet in zip(step.writes, made if isinstance(made, list) else [made], strict=True):
                jet.spare, jets[slot] = False, jet
        result[:, start : chunk.stop] = jets[tape.output].stack
    return result


def _last_reads(tape: Tape) -> list[set[int]]:
    """For each step, the slots that nothing reads afterwards."""
    needed, last_reads = {tape.output}, []
    for step in reversed(tape.steps):
        last_reads.append(set(step.reads) - needed)
        needed.update(step.reads)
    return last_reads[::-1]
