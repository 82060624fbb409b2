"""Taylor mode on a program: jets go forward and their gradients back, a chunk of rows at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward import chunks, fusing, products
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.steps import RESULT, Flags, Setting, Trace
from lightning_inputgrad.ops._forward.streams import Streams
from lightning_inputgrad.ops._forward.values import Value

Traces = list[Trace | None]


class Reading(NamedTuple):
    """One result, taken from the output's jet.

    An int takes that stream, ``(N, C)``. A slice takes several, ``(N, C, k)``. ``None`` takes the sum of each slope's
    component along its own direction, ``(N,)``.
    """

    streams: int | slice | None

    def take(self, jet: Tensor, directions: Tensor) -> Tensor:
        if self.streams is None:
            return (jet[1:] * directions).sum((0, 2))
        return jet[self.streams] if isinstance(self.streams, int) else jet[self.streams].permute(1, 2, 0)

    def put(self, jet: Tensor, directions: Tensor, gradient: Tensor) -> None:
        """The adjoint of ``take``."""
        if self.streams is None:
            jet[1:].addcmul_(directions, gradient[:, None])
        else:
            self.take(jet, directions).add_(gradient)

    def order(self, streams: Streams) -> int:
        return streams.orders[self.streams] if isinstance(self.streams, int) else 1


class Replay:
    """One pass over all rows. ``directions`` seeds the slopes: ``(k, 1, D)``, or ``(k, N, D)`` for each row.

    If it ``keeps`` the jets that the backward pass needs, that need not run forward again.
    """

    def __init__(
        self,
        program: Program,
        streams: Streams,
        directions: Tensor,
        readings: Sequence[Reading],
        fused: bool,
        keeps: bool,
    ) -> None:
        self.program, self._directions, self._readings = program, directions, readings
        self.keeps = keeps
        self._setting = Setting(streams, fused and len(streams) <= fusing.MOST_STREAMS)
        self._chunks = chunks.split(program, len(streams), self._setting.fused, keeps)
        self.data = [constant.data(program.device) for constant in program.constants]

    def forward(self, x: Tensor, needs: Flags | None) -> tuple[list[Tensor], list[Traces]]:
        """The results. If ``needs`` says which of ``x`` and the constants need a gradient, also what that takes."""
        schedule, traces = _Schedule(self.program, needs), []
        empty = x.new_empty(len(self._setting.streams), 0, self.program.output.shape[1])
        results = [
            x.new_empty(len(x), *reading.take(empty, self._directions[:, :0]).shape[1:]) for reading in self._readings
        ]
        rows_last = needs is None and products.prefers_rows_last(len(self._chunks[0]), self.program.widest_row)
        setting = self._setting._replace(rows_last=rows_last)
        with torch.inference_mode(needs is None), torch.no_grad():  # the first skips the bookkeeping for views
            for rows in self._chunks:
                jet, trace = self._run(setting, schedule, rows, x, self.data)
                if needs is not None:
                    traces.append(trace)
                for result, reading in zip(results, self._readings, strict=True):
                    result[rows.start : rows.stop] = reading.take(jet, self._directions_of(rows))
        return results, traces

    def backward(
        self, x: Tensor, gradients: Sequence[Tensor | None], needs: Flags, traces: list[Traces]
    ) -> list[Tensor | None]:
        """The gradients of ``x`` and the constants. Without ``traces``, each chunk runs forward again first."""
        program, setting, streams = self.program, self._setting, self._setting.streams
        used = [
            (reading, gradient)
            for reading, gradient in zip(self._readings, gradients, strict=True)
            if gradient is not None
        ]
        schedule = _Schedule(program, needs)
        wanted = schedule.wanted(min((reading.order(streams) for reading, _ in used), default=math.inf))
        sources = [program.values[0], *(constant.value for constant in program.constants)]
        totals: dict[int, Tensor] = {}
        for number, rows in enumerate(self._chunks):
            trace = traces[number] if traces else self._run(setting, schedule, rows, x, self.data)[1]
            seed = x.new_zeros(len(streams), len(rows), program.output.shape[1])
            for reading, gradient in used:
                reading.put(seed, self._directions_of(rows), gradient[rows.start : rows.stop])
            found = self._pull_back(setting, seed, trace, wanted)
            for slot, part in found.items():
                value = program.values[slot]
                if value.axis is None:
                    totals[slot] = totals[slot].add_(part) if slot in totals else part
                else:
                    whole = totals[slot] = totals[slot] if slot in totals else x.new_empty(1, *value.shape)
                    self._part(whole, value, rows).copy_(part[:1])
        return [totals.get(value.slot) for value in sources]

    def recorded(self, x: Tensor, constants: Sequence[Tensor]) -> list[Tensor]:
        """The results once more, in operations that autograd follows to any order."""
        rows = range(len(x))
        jet, _ = self._run(self._setting, _Schedule(self.program, None, overwrites=False), rows, x, constants)
        return [reading.take(jet, self._directions_of(rows)) for reading in self._readings]

    def _directions_of(self, rows: range) -> Tensor:
        return self._directions if self._directions.shape[1] == 1 else self._directions[:, rows.start : rows.stop]

    def _part(self, whole: Tensor, value: Value, rows: range) -> Tensor:
        if value.axis is None:
            return whole
        each = value.shape[value.axis] // self.program.rows
        return whole.narrow(value.axis + 1, rows.start * each, len(rows) * each)

    def _run(
        self, setting: Setting, schedule: "_Schedule", rows: range, x: Tensor, data: Sequence[Tensor]
    ) -> tuple[Tensor, Traces]:
        program, directions = self.program, self._directions_of(rows)
        slots = {
            constant.value.slot: self._part(whole, constant.value, rows)
            for constant, whole in zip(program.constants, data, strict=True)
        }
        slots[0] = x.new_zeros(len(setting.streams), len(rows), x.shape[1])
        slots[0][0], slots[0][1 : 1 + len(directions)] = x[rows.start : rows.stop], directions
        traces: Traces = []
        for (step, reads, writes), spare, keeps, last_reads in schedule:
            operands = [slots[slot] for slot in reads]
            slots[writes] = result = step.forward(setting, operands, spare)
            if keeps is None:
                traces.append(None)
            else:
                kept = {position: result if position == RESULT else operands[position] for position in keeps}
                traces.append(Trace([operand.shape for operand in operands], kept))
            for slot in last_reads:
                del slots[slot]
        return slots[program.output.slot], traces

    def _pull_back(self, setting: Setting, seed: Tensor, traces: Traces, wanted: list[Flags]) -> dict[int, Tensor]:
        gradients = {self.program.output.slot: seed}
        for (step, reads, writes), trace, flags in zip(
            self.program.instructions[::-1], traces[::-1], wanted[::-1], strict=True
        ):
            gradient = gradients.pop(writes, None)
            if gradient is not None and trace is not None and any(flags):
                for slot, flag, part in zip(reads, flags, step.backward(setting, gradient, trace, flags), strict=True):
                    if flag and part is not None:
                        gradients[slot] = gradients[slot].add_(part) if slot in gradients else part
        return gradients


class _Schedule:
    """What is the same for every chunk: which tensors each step may overwrite, must keep and reads last."""

    def __init__(self, program: Program, needs: Flags | None, overwrites: bool = True) -> None:
        self._program = program
        sources = (0, *(constant.value.slot for constant in program.constants))
        self._needing = {slot for slot, flag in zip(sources, needs or (), strict=False) if flag}
        last_reader = {slot: instruction.writes for instruction in program.instructions for slot in instruction.reads}
        last_reader[program.output.slot] = -1
        owned = {0}
        self._rows = []
        for instruction in program.instructions:
            step, reads, writes = instruction
            keeps = None
            if step.has_adjoint and not self._needing.isdisjoint(reads):
                self._needing.add(writes)
                keeps = step.keeps(tuple(slot in self._needing for slot in reads))
                owned -= {reads[position] for position in keeps if position != RESULT}
            last_reads = {slot for slot in reads if last_reader[slot] == writes}
            spare = tuple(
                overwrites and slot in owned and slot in last_reads and reads.count(slot) == 1 for slot in reads
            )
            if step.is_view and not spare[0]:
                owned.discard(reads[0])
            elif RESULT not in (keeps or ()):
                owned.add(writes)
            self._rows.append((instruction, spare, keeps, last_reads))

    def __iter__(self) -> Iterator[tuple]:
        return iter(self._rows)

    def wanted(self, order: float) -> list[Flags]:
        """Which gradients each step passes back, if the loss uses derivatives of ``order`` and above.

        The last bias has no part in a derivative. Like autograd, we give it no gradient rather than zeros.
        """
        values, wanted = self._program.values, []
        # For each slot, the lowest order of its derivatives that the loss depends on.
        lowest = {self._program.output.slot: order}
        for step, reads, writes in reversed(self._program.instructions):
            result_order, degrees, flags = lowest.get(writes, math.inf), [values[slot].degree for slot in reads], []
            is_reached = step.has_adjoint and _has_derivative(values[writes], result_order)
            for position, slot in enumerate(reads):
                operand_order = 0 if step.mixes_orders(position, degrees) else result_order
                flags.append(is_reached and slot in self._needing and _has_derivative(values[slot], operand_order))
                if flags[-1]:
                    lowest[slot] = min(operand_order, lowest.get(slot, math.inf))
            wanted.append(tuple(flags))
        return wanted[::-1]


def _has_derivative(value: Value, order: float) -> bool:
    """Whether a gradient can pass through derivatives of ``order`` and above. ``x @ W + b`` has none of order 2."""
    if value.slot == 0:  # the input's slopes are fixed directions, so only its value leads to `x`
        return order == 0
    return order < math.inf and order <= value.degree
