"""Does a job of the forward path in one call of the compiled kernel.

The C++ code takes bare addresses and checks nothing, so every tensor is made contiguous and of its dtype here.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward.kernel import plan
from lightning_inputgrad.ops._forward.kernel.library import Library
from lightning_inputgrad.ops._forward.kernel.lowering import FlatProgram
from lightning_inputgrad.ops._forward.kernel.operations import Plan
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.replay import Backend, Job
from lightning_inputgrad.ops._forward.rules.operands import with_rows_open
from lightning_inputgrad.ops._forward.steps import Flags, Gradients
from lightning_inputgrad.ops._protocol import Singular

# With more directions at a time, the jets of a tile leave the cache.
MOST_DIRECTIONS = 32
# Beyond this, the backward pass computes the jets again. That costs a third more, and fresh memory is slow too.
MOST_KEPT_BYTES = 2**28


class Kernel(Backend):
    """Does one job. ``forward`` notes in ``_options`` whether it has kept its jets, so that ``backward`` finds them."""

    def __init__(self, library: Library, program: Program, flat: FlatProgram, job: Job) -> None:
        self._library = library
        self._program = program
        self._flat = flat
        self._job = job
        self._directions = job.vectors(program).contiguous().unbind()
        has_own_directions = isinstance(job.directions, Tensor)
        self._options = plan.PlanOptions(job.coeffs, has_own_directions, job.readings, program.dtype, library.tile)
        self.checksums = []

    def forward(self, sources: Sequence[Tensor], needs: Flags | None) -> tuple[list[Tensor], list[Tensor]]:
        x = sources[0]
        points = x.shape[0]
        kept = []
        if needs is not None:
            options = self._options._replace(keeps_for=self._reached(needs, (True,) * len(self._job.readings)))
            tile = self._library.tile
            entries = math.ceil(points / tile) * tile * self._plan(plan.forward_plan, options).kept_rows
            if entries * x.element_size() <= MOST_KEPT_BYTES:
                self._options = options
                kept.append(x.new_empty(entries))
        results = [x.new_empty(reading.shape(self._program, points)) for reading in self._job.readings]
        tensors = [*self._laid_out(sources), *self._directions, *results]
        if not self._library.run(self._plan(plan.forward_plan, self._options), tensors, kept, x):
            raise Singular
        return results, kept

    def backward(
        self, sources: Sequence[Tensor], kept: Sequence[Tensor], gradients: Gradients, needs: Flags
    ) -> Gradients:
        x = sources[0]
        is_reached = self._reached(needs, tuple([gradient is not None for gradient in gradients]))
        # A gradient may be a lazy zero or a lazy negative, whose memory is missing or says something else.
        copies = [None if gradient is None else x.new_empty(gradient.shape).copy_(gradient) for gradient in gradients]
        # Under `taylor`, autograd sends zeros to the derivatives that the loss does not use.
        is_used = tuple([copy is not None and (len(copies) < 3 or bool(copy.any())) for copy in copies])
        laid_out = self._laid_out(sources)
        totals = [torch.zeros_like(source) if flag else None for source, flag in zip(laid_out, is_reached, strict=True)]
        chosen = self._plan(plan.backward_plan, self._options, is_reached, is_used)
        self._library.run(chosen, [*laid_out, *self._directions, *copies, *totals], kept, x)
        return [
            total.movedim(0, value.axis).reshape(source.shape) if value.axis and total is not None else total
            for total, source, value in zip(totals, sources, self._program.sources, strict=True)
        ]

    def _reached(self, needs: Flags, is_used: Flags) -> Flags:
        return self._program.wanted(needs, self._job.orders(self._program, is_used))[1]

    def _laid_out(self, sources: Sequence[Tensor]) -> list[Tensor]:
        """Contiguous, in the program's dtype, and with the points first."""
        dtype = self._program.dtype
        tensors = []
        for source, value in zip(sources, self._program.sources, strict=True):
            if value.axis:
                source = source.reshape(with_rows_open(value.shape, value.axis)).movedim(value.axis, 0)
            is_ready = source.dtype is dtype and source.is_contiguous() and not source.is_neg()
            tensors.append(source if is_ready else source.detach().to(dtype).resolve_neg().contiguous())
        return tensors

    def _plan(self, make: Any, *options: Any) -> Plan:
        return self._flat.plans.get((make, options), partial(make, self._flat, *options))
