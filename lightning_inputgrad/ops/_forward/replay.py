"""Taylor mode on a program: jets go forward and their gradients back, a chunk of points at a time."""

from collections.abc import Sequence, Set
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward import analysis, chunks, fusing, products
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.schedule import Schedule
from lightning_inputgrad.ops._forward.steps import RESULT, Flags, Setting, Trace
from lightning_inputgrad.ops._forward.streams import Streams
from lightning_inputgrad.ops._forward.values import Value
from lightning_inputgrad.ops._protocol import columns_of

Traces = list[Trace | None]


class Reading(NamedTuple):
    """One result, taken from the output's jet.

    An int takes that stream, ``(N, C)``. A slice takes several, ``(N, C, k)``. ``None`` takes the sum of each slope's
    component along its own direction, ``(N,)``, where the outputs stand for the columns ``dims`` of the input.
    """

    streams: int | slice | None
    dims: Sequence[int] = ()

    def take(self, jet: Tensor, directions: Tensor) -> Tensor:
        if self.streams is None:
            return (jet[1:] * columns_of(directions, self.dims)).sum((0, 2))
        return jet[self.streams] if isinstance(self.streams, int) else jet[self.streams].permute(1, 2, 0)

    def put(self, jet: Tensor, directions: Tensor, gradient: Tensor) -> None:
        """The adjoint of ``take``."""
        if self.streams is None:
            jet[1:].addcmul_(columns_of(directions, self.dims).to(jet.dtype), gradient[:, None])
        else:
            self.take(jet, directions).add_(gradient)

    def order(self, streams: Streams) -> int:
        return streams.orders[self.streams] if isinstance(self.streams, int) else 1


class Replay:
    """One pass over all points. ``directions`` seeds the slopes: ``(k, 1, D)``, or ``(k, N, D)`` for each point.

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
        # Infinities are free to find on a CPU. A GPU would have to wait, so it looks only where they are likely.
        self._is_checked = program.device.type == "cpu" or (program.has_poles and program.device.type != "meta")
        self._hidden = analysis.hidden_slots(program) if self._is_checked else set()
        # Each is finite if all entries that it stands for are.
        self.checksums: list[Tensor] = []

    def forward(self, sources: Sequence[Tensor], needs: Flags | None) -> tuple[list[Tensor], list[Traces]]:
        """The results, from ``x`` and the constants. If ``needs`` says which need a gradient, also what that takes."""
        program, x = self.program, sources[0]
        schedule, traces = Schedule(program, needs), []
        empty = x.new_empty(len(self._setting.streams), 0, program.output.shape[1], dtype=program.output.dtype)
        results = [
            empty.new_empty(len(x), *reading.take(empty, self._directions[:, :0]).shape[1:])
            for reading in self._readings
        ]
        rows_last = needs is None and products.prefers_rows_last(len(self._chunks[0]), program.widest_point)
        with torch.inference_mode(needs is None), torch.no_grad():  # the first skips the bookkeeping for views
            for chunk in self._chunks:
                setting = self._setting_for(chunk)._replace(rows_last=rows_last)
                jet, trace = self._run(setting, schedule, chunk, sources, self._hidden)
                if self._is_checked:
                    self.checksums.append(jet.sum().abs())
                if needs is not None:
                    traces.append(trace)
                for result, reading in zip(results, self._readings, strict=True):
                    result[chunk.start : chunk.stop] = reading.take(jet, self._directions_of(chunk))
        return results, traces

    def backward(
        self, sources: Sequence[Tensor], gradients: Sequence[Tensor | None], needs: Flags, traces: list[Traces]
    ) -> list[Tensor | None]:
        """The gradients of the ``sources``. Without ``traces``, each chunk runs forward again first."""
        program, streams, x = self.program, self._setting.streams, sources[0]
        used = [
            (reading, gradient.conj())
            for reading, gradient in zip(self._readings, gradients, strict=True)
            if gradient is not None
        ]
        schedule = Schedule(program, needs)
        wanted = schedule.wanted(min(reading.order(streams) for reading, _ in used))
        totals: dict[int, Tensor] = {}
        for number, chunk in enumerate(self._chunks):
            setting = self._setting_for(chunk)
            trace = traces[number] if traces else self._run(setting, schedule, chunk, sources)[1]
            seed = x.new_zeros(len(streams), len(chunk), program.output.shape[1], dtype=program.output.dtype)
            for reading, gradient in used:
                reading.put(seed, self._directions_of(chunk), gradient[chunk.start : chunk.stop])
            for slot, part in self._pull_back(setting, seed, trace, wanted).items():
                value = program.values[slot]
                if value.axis is None:
                    totals[slot] = totals[slot].add_(part) if slot in totals else part
                else:
                    if slot not in totals:
                        totals[slot] = part.new_empty(1, *value.shape)
                    target = self._part(totals[slot], value, chunk)
                    target.copy_(part[:1].reshape(target.shape))
        slots = (0, *(constant.value.slot for constant in program.constants))
        return [
            totals[slot].reshape(source.shape).conj_physical() if slot in totals else None
            for slot, source in zip(slots, sources, strict=True)
        ]

    def recorded(self, sources: Sequence[Tensor]) -> list[Tensor]:
        """The results once more, in operations that autograd follows to any order."""
        points = range(self.program.points)
        jet, _ = self._run(self._setting_for(points), Schedule(self.program, None, overwrites=False), points, sources)
        return [reading.take(jet, self._directions) for reading in self._readings]

    def _directions_of(self, chunk: range) -> Tensor:
        return self._directions if self._directions.shape[1] == 1 else self._directions[:, chunk.start : chunk.stop]

    def _setting_for(self, chunk: range) -> Setting:
        return self._setting._replace(directions=self._directions_of(chunk))

    def _part(self, whole: Tensor, value: Value, chunk: range) -> Tensor:
        """A view of the entries that belong to ``chunk``. Their axis is split in two: the laps, and one lap."""
        assert value.axis is not None
        laps, points = whole.unflatten(value.axis + 1, (value.laps, -1)), self.program.points
        lap = laps.shape[value.axis + 2]
        return laps.narrow(value.axis + 2, chunk.start * lap // points, len(chunk) * lap // points)

    def _run(
        self,
        setting: Setting,
        schedule: Schedule,
        chunk: range,
        sources: Sequence[Tensor],
        hidden: Set[int] = frozenset(),
    ) -> tuple[Tensor, Traces]:
        program, x, slots = self.program, sources[0][chunk.start : chunk.stop], {}
        for constant, data in zip(program.constants, sources[1:], strict=True):
            if (axis := constant.value.axis) is not None:
                data = self._part(data, constant.value, chunk).flatten(axis + 1, axis + 2)
            slots[constant.value.slot] = data
        if program.takes_plain_input:
            slots[0] = x[None]
        else:
            directions = self._directions_of(chunk)
            slots[0] = x.new_zeros(len(setting.streams), *x.shape)
            slots[0][0], slots[0][1 : 1 + len(directions)] = x, directions
        traces: Traces = []
        for (step, reads, writes), spare, keeps, last_reads in schedule:
            operands = [slots[slot] for slot in reads]
            slots[writes] = result = step.forward(setting, operands, spare)
            if writes in hidden:
                self.checksums.append(_checksum(result))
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


def _checksum(jet: Tensor) -> Tensor:
    """A value of minus infinity with finite derivatives is a mask, and harms nothing."""
    if jet.is_complex():
        return jet.sum().abs()
    return jet[1:].sum() + jet[0].amax().clamp_min(0)
