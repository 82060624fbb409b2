"""Doing a job of the forward engine in one call of the compiled kernel."""

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward.kernel import plan
from lightning_inputgrad.ops._forward.kernel.library import Library
from lightning_inputgrad.ops._forward.kernel.symbols import Plan
from lightning_inputgrad.ops._forward.kernel.trace import TracedProgram
from lightning_inputgrad.ops._forward.replay import Backend, Job
from lightning_inputgrad.ops._forward.steps import Flags, Gradients
from lightning_inputgrad.ops._protocol import Singular

# With more directions at a time, the jets of a tile leave the cache.
MOST_DIRECTIONS = 32
# Beyond this, the backward pass computes the jets again. That costs a third more, and fresh memory is slow too.
MOST_KEPT_BYTES = 2**28
# The vector operations that repay waking a thread.
_WORK_FOR_A_THREAD = 100_000


class Kernel(Backend):
    def __init__(self, library: Library, program: TracedProgram, job: Job) -> None:
        self._library, self._program, self._job = library, program, job
        self._vectors = [] if isinstance(job.directions, tuple) else list(job.directions)
        self.checksums = []

    def forward(self, sources: Sequence[Tensor], needs: Flags | None) -> tuple[list[Tensor], list[Tensor]]:
        program, x, tile = self._program, sources[0], self._library.tile
        points = x.shape[0]
        chosen, kept = self._plan(plan.forward_plan, needs), []
        if needs is not None:
            entries = math.ceil(points / tile) * tile * chosen.kept_rows
            if entries * program.dtype.itemsize <= MOST_KEPT_BYTES:
                kept.append(x.new_empty(entries))
            else:
                chosen = self._plan(plan.forward_plan, None)
        results = [x.new_empty(reading.shape(program, points)) for reading in self._job.readings]
        if not self._run(chosen, [*sources, *self._vectors, *results], kept, points):
            raise Singular
        return results, kept

    def backward(
        self, sources: Sequence[Tensor], kept: Sequence[Tensor], gradients: Gradients, needs: Flags
    ) -> Gradients:
        program, x, is_used = self._program, sources[0], tuple([gradient is not None for gradient in gradients])
        _, is_reached = program.wanted(needs, self._job.orders(program, is_used))
        totals = [
            torch.zeros_like(source, memory_format=torch.contiguous_format) if flag else None
            for source, flag in zip(sources, is_reached, strict=True)
        ]
        chosen = self._plan(plan.backward_plan, needs, is_used, bool(kept))
        # A gradient may be a lazy zero or a lazy negative, whose memory is missing or says something else.
        copies = [None if gradient is None else x.new_empty(gradient.shape).copy_(gradient) for gradient in gradients]
        self._run(chosen, [*sources, *self._vectors, *copies, *totals], kept, x.shape[0])
        return totals

    def _plan(self, make: Any, *options: Any) -> Plan:
        program, (streams, directions, readings), tile = self._program, self._job, self._library.tile
        key = make, streams, len(self._vectors) or directions, readings, tile, options
        if (found := program.memo.get(key)) is None:
            found = program.memo[key] = make(program, self._job, tile, *options)
        return found

    def _run(self, chosen: Plan, tensors: list[Any], kept: Sequence[Tensor], points: int) -> bool:
        library = self._library
        tiles = math.ceil(points / library.tile)
        parts = max(min(torch.get_num_threads(), tiles, tiles * chosen.work // _WORK_FOR_A_THREAD), 1)
        workspaces = tensors[0].new_empty(parts * chosen.workspace_rows * library.tile)
        # In a list of their own, so that the copies live until the call is over.
        tensors = [None if tensor is None else tensor.contiguous() for tensor in tensors]
        addresses = struct.pack(f"{len(tensors)}P", *[0 if tensor is None else tensor.data_ptr() for tensor in tensors])
        kept_address = kept[0].data_ptr() if kept else None
        return library.run(ctypes.addressof(chosen), addresses, workspaces.data_ptr(), kept_address, points, parts)
