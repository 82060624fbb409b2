"""Taylor mode in torch operations: jets go forward and their gradients back, a chunk of points at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_inputgrad._utils.graph import without_autocast
from lightning_inputgrad.ops._forward.program import Instruction, Orders, Program, Value
from lightning_inputgrad.ops._forward.steps import RESULT, Flags, Gradients, Saved, Setting
from lightning_inputgrad.ops._forward.streams import Streams
from lightning_inputgrad.ops._protocol import columns_of

# The size of the widest jet. A CPU wants it near its cache. A GPU wants few, large kernels.
CPU_CHUNK_BYTES = 2**20
GPU_CHUNK_BYTES = 2**27
# Below this, reading the weights costs more than the cache saves.
_FEWEST_POINTS = 16
_MOST_OVERSIZE = 8
# The widest jet of the smallest chunk may be this many times a usual one. More directions are taken in blocks.
_BLOCK_CHUNKS = 4
# Constants up to this size are made contiguous, which lays a weight out for the quickest product.
LARGEST_COPY = 2**18


class Reading(NamedTuple):
    """One result, taken from the jet of an output.

    An int takes that stream, ``(N, C)``. A range takes several, ``(N, C, k)``. ``None`` takes the sum of each slope's
    component along its own direction, ``(N,)``, where the outputs stand for the columns ``dims`` of the input.
    """

    streams: int | range | None
    output: int = 0
    dims: tuple[int, ...] = ()

    def take(self, jet: Tensor, directions: Tensor) -> Tensor:
        if self.streams is None:
            return (jet[1:] * columns_of(directions, self.dims)).sum((0, 2))
        if isinstance(self.streams, int):
            return jet[self.streams]
        return jet[self.streams.start : self.streams.stop].permute(1, 2, 0)

    def put(self, jet: Tensor, directions: Tensor, gradient: Tensor) -> None:
        """The adjoint of ``take``."""
        if self.streams is None:
            jet[1:].addcmul_(columns_of(directions, self.dims).to(jet.dtype), gradient[:, None])
        else:
            self.take(jet, directions).add_(gradient)

    def shape(self, program: Program, points: int) -> tuple[int, ...]:
        if self.streams is None:
            return (points,)
        columns = program.outputs[self.output].shape[1]
        return (points, columns) if isinstance(self.streams, int) else (points, columns, len(self.streams))


class Job(NamedTuple):
    """One pass over all points. ``directions`` seeds the slopes: columns of the input, or ``(k, N, D)`` vectors."""

    streams: Streams
    directions: tuple[int, ...] | Tensor
    readings: tuple[Reading, ...]

    def orders(self, program: Program, is_used: Sequence[bool]) -> Orders:
        """Those of a loss that uses some of the readings."""
        orders = [math.inf] * len(program.outputs)
        for (stream, output, _), flag in zip(self.readings, is_used, strict=True):
            if flag:
                orders[output] = min(orders[output], self.streams.orders[stream] if isinstance(stream, int) else 1)
        return tuple(orders)


class Backend(Protocol):
    """Does one job. ``sources`` are the input and the constants, and the backend keeps none of them."""

    # Each is finite if all entries that it stands for are.
    checksums: list[Tensor]

    def forward(self, sources: Sequence[Tensor], needs: Flags | None) -> tuple[list[Tensor], list[Tensor]]:
        """The results. If ``needs`` says which sources need a gradient, also the jets that ``backward`` will read."""

    def backward(
        self, sources: Sequence[Tensor], kept: Sequence[Tensor], gradients: Gradients, needs: Flags
    ) -> Gradients:
        """The gradients of the sources. What is not ``kept`` is computed again."""


def most_directions(program: Program, points: int) -> int:
    """How many directions one replay can take."""
    # A direction takes a stream of the smallest chunk, or its own unit vector if that is larger.
    entries = max(min(points, _smallest_chunk(program)) * program.size.widest, program.values[0].shape[1])
    return max(_BLOCK_CHUNKS * _chunk_bytes(program.device) // (entries * program.dtype.itemsize) - 2, 1)


class _Scheduled(NamedTuple):
    instruction: Instruction
    in_place: bool
    # `None` if no gradient passes through it.
    keeps: Sequence[int] | None
    last_reads: set[int]


class Replay(Backend):
    def __init__(self, program: Program, job: Job, points: int, fused: bool = False) -> None:
        self._program, self._job, self._points, self._fused = program, job, points, fused
        self._directions = job.directions if isinstance(job.directions, Tensor) else self._unit_vectors(job.directions)
        self._chunks: list[range] = []
        # For each chunk and step, the shapes and the positions that it has saved. The caller holds the tensors.
        self._saved: list[list[tuple[list[torch.Size], list[int]] | None]] = []
        self.checksums = []

    def forward(self, sources: Sequence[Tensor], needs: Flags | None) -> tuple[list[Tensor], list[Tensor]]:
        program, readings = self._program, self._job.readings
        schedule, kept = _schedule(program, needs), []
        self._chunks = self._split(keeps=needs is not None)
        # Infinities are free to find on a CPU. A GPU would have to wait, so it looks only where they are likely.
        is_checked = program.device.type == "cpu" or (program.has_poles and program.device.type != "meta")
        results = [
            sources[0].new_empty(reading.shape(program, self._points), dtype=program.outputs[reading.output].dtype)
            for reading in readings
        ]
        # Inference mode skips the bookkeeping for views.
        with without_autocast(program.device), torch.inference_mode(needs is None), torch.no_grad():
            sources = self._shaped(sources)
            for chunk in self._chunks:
                outputs, saved = self._run(schedule, chunk, sources, is_checked)
                if is_checked:
                    self.checksums += [jet.sum().abs() for jet in outputs]
                if needs is not None:
                    kept += [tensor for entry in saved if entry for tensor in entry.kept.values()]
                    self._saved.append([entry and (entry.shapes, list(entry.kept)) for entry in saved])
                for result, reading in zip(results, readings, strict=True):
                    result[chunk.start : chunk.stop] = reading.take(outputs[reading.output], self._directions_of(chunk))
        return results, kept

    def backward(
        self, sources: Sequence[Tensor], kept: Sequence[Tensor], gradients: Gradients, needs: Flags
    ) -> Gradients:
        program, job, shaped = self._program, self._job, self._shaped(sources)
        wanted, is_reached = program.wanted(needs, job.orders(program, [entry is not None for entry in gradients]))
        schedule, remaining = _schedule(program, needs), iter(kept)
        totals: dict[int, Tensor] = {}
        for number, chunk in enumerate(self._chunks):
            with without_autocast(program.device):
                if self._saved:
                    saved = [
                        entry and Saved(entry[0], {position: next(remaining) for position in entry[1]})
                        for entry in self._saved[number]
                    ]
                else:
                    _, saved = self._run(schedule, chunk, shaped)
                parts = self._pull_back(chunk, self._seeds(chunk, gradients), saved, wanted)
            for value, source, flag in zip(program.sources, shaped, is_reached, strict=True):
                if not flag:
                    continue
                part = parts[value.slot]
                if value.axis is None:
                    totals[value.slot] = totals[value.slot].add_(part) if number else part
                else:
                    if not number:
                        totals[value.slot] = part.new_empty(source.shape)
                    target = self._part(totals[value.slot], value, chunk)
                    target.copy_(part[:1].reshape(target.shape))
        return [
            totals[value.slot].reshape(source.shape).conj_physical() if flag else None
            for value, source, flag in zip(program.sources, sources, is_reached, strict=True)
        ]

    def recorded(self, sources: Sequence[Tensor]) -> list[Tensor]:
        """The results, in operations that autograd follows to any order."""
        schedule = [entry._replace(in_place=False) for entry in _schedule(self._program, None)]
        outputs, _ = self._run(schedule, range(self._points), self._shaped(sources))
        return [reading.take(outputs[reading.output], self._directions) for reading in self._job.readings]

    def _unit_vectors(self, columns: Sequence[int]) -> Tensor:
        # Filled one by one, since copying a list to a GPU would wait for it.
        program = self._program
        vectors = torch.zeros(len(columns), 1, program.values[0].shape[1], dtype=program.dtype, device=program.device)
        for vector, column in zip(vectors, columns, strict=True):
            vector.select(1, column).fill_(1)
        return vectors

    def _shaped(self, sources: Sequence[Tensor]) -> list[Tensor]:
        """As jets with one stream."""
        device, jets = self._program.device, []
        for value, source in zip(self._program.sources, sources, strict=True):
            jet = source.to(device, value.dtype, non_blocking=device.type != "cpu")
            if jet.numel() <= LARGEST_COPY:
                jet = jet.contiguous()
            jets.append(
                jet.reshape(1, *(-1 if axis == value.axis else length for axis, length in enumerate(value.shape)))
            )
        return jets

    def _split(self, keeps: bool) -> list[range]:
        program, total, unit = self._program, self._points, _smallest_chunk(self._program)
        # Jets that are kept leave the cache anyway, and a fused loop passes over them only once.
        budget = _chunk_bytes(program.device) * (2 if self._fused or keeps else 1)
        # Where most steps are far narrower than the widest, chunks for that one would leave them all overhead. Larger
        # ones make a wave function 1.5 times as fast.
        width, mean = program.size.widest, program.size.mean
        if program.device.type == "cpu" and 2 * mean < width:
            width = max(mean, width // _MOST_OVERSIZE)
        size = max(budget // (len(self._job.streams) * width * program.dtype.itemsize), unit)
        size = unit * math.ceil(total / math.ceil(total / size) / unit)
        return [range(start, min(start + size, total)) for start in range(0, total, size)]

    def _directions_of(self, chunk: range) -> Tensor:
        return self._directions if self._directions.shape[1] == 1 else self._directions[:, chunk.start : chunk.stop]

    def _setting(self, chunk: range) -> Setting:
        return Setting(self._job.streams, self._fused, self._directions_of(chunk))

    def _part(self, whole: Tensor, value: Value, chunk: range) -> Tensor:
        """A view of the entries that belong to ``chunk``. Their axis is split in two: the laps, and one lap."""
        assert value.axis is not None
        laps = whole.unflatten(value.axis + 1, (value.laps, -1))
        lap = laps.shape[value.axis + 2]
        return laps.narrow(value.axis + 2, chunk.start * lap // self._points, len(chunk) * lap // self._points)

    def _run(
        self, schedule: list[_Scheduled], chunk: range, sources: list[Tensor], is_checked: bool = False
    ) -> tuple[list[Tensor], list[Saved | None]]:
        program, setting, slots = self._program, self._setting(chunk), {}
        for value, jet in zip(program.sources, sources, strict=True):
            if value.axis is not None:
                jet = self._part(jet, value, chunk).flatten(value.axis + 1, value.axis + 2)
            slots[value.slot] = jet
        if not program.takes_plain_input:
            x, directions = slots[0][0], self._directions_of(chunk)
            slots[0] = x.new_zeros(len(setting.streams), *x.shape)
            slots[0][0], slots[0][1 : 1 + len(directions)] = x, directions
        saved: list[Saved | None] = []
        for (step, reads, writes), in_place, keeps, last_reads in schedule:
            operands = [slots[slot] for slot in reads]
            slots[writes] = result = (step.forward_in_place if in_place else step.forward)(setting, operands)
            if is_checked and writes in program.partly_read:
                self.checksums.append(_checksum(result))
            if keeps is None:
                saved.append(None)
            else:
                kept = {position: result if position == RESULT else operands[position] for position in keeps}
                saved.append(Saved([operand.shape for operand in operands], kept))
            for slot in last_reads:
                del slots[slot]
        return [slots[output.slot] for output in program.outputs], saved

    def _seeds(self, chunk: range, gradients: Gradients) -> dict[int, Tensor]:
        """The gradients of the outputs' jets, by slot. For complex numbers, they are the conjugates of torch's."""
        seeds = {}
        for reading, gradient in zip(self._job.readings, gradients, strict=True):
            if gradient is not None:
                output = self._program.outputs[reading.output]
                if output.slot not in seeds:
                    seeds[output.slot] = gradient.new_zeros(len(self._job.streams), len(chunk), output.shape[1])
                reading.put(seeds[output.slot], self._directions_of(chunk), gradient[chunk.start : chunk.stop].conj())
        return seeds

    def _pull_back(
        self, chunk: range, gradients: dict[int, Tensor], saved: list[Saved | None], wanted: list[Flags]
    ) -> dict[int, Tensor]:
        setting = self._setting(chunk)
        for (step, reads, writes), entry, flags in zip(
            self._program.instructions[::-1], saved[::-1], wanted[::-1], strict=True
        ):
            gradient = gradients.pop(writes, None)
            if gradient is not None and entry is not None and any(flags):
                for slot, flag, part in zip(reads, flags, step.backward(setting, gradient, entry, flags), strict=True):
                    if flag and part is not None:
                        gradients[slot] = gradients[slot].add_(part) if slot in gradients else part
        return gradients


def _schedule(program: Program, needs: Flags | None) -> list[_Scheduled]:
    """Which operand each step may overwrite, which tensors it must keep, and which it reads last."""
    needing = program.needing_gradient(needs) if needs else set()
    last_reader = {slot: instruction.writes for instruction in program.instructions for slot in instruction.reads}
    last_reader.update({output.slot: -1 for output in program.outputs})
    # Jets that no source, view or saved tensor shares memory with.
    owned, schedule = {0}, []
    for instruction in program.instructions:
        step, reads, writes = instruction
        keeps = step.keeps(tuple(slot in needing for slot in reads)) if writes in needing else None
        owned -= {reads[position] for position in keeps or () if position != RESULT}
        last_reads = {slot for slot in reads if last_reader[slot] == writes}
        in_place = reads[0] in owned and reads[0] in last_reads and reads.count(reads[0]) == 1
        if step.is_view and not in_place:
            owned.discard(reads[0])
        elif RESULT not in (keeps or ()):
            owned.add(writes)
        schedule.append(_Scheduled(instruction, in_place, keeps, last_reads))
    return schedule


def _chunk_bytes(device: torch.device) -> int:
    return CPU_CHUNK_BYTES * torch.get_num_threads() if device.type == "cpu" else GPU_CHUNK_BYTES


def _smallest_chunk(program: Program) -> int:
    """Each chunk is a multiple of this, which is whole rows."""
    per_row = program.points // program.rows
    return per_row * math.ceil(_FEWEST_POINTS / per_row)


def _checksum(jet: Tensor) -> Tensor:
    """A value of minus infinity with finite derivatives is a mask, and harms nothing."""
    if jet.is_complex():
        return jet.sum().abs()
    return jet[1:].sum() + jet[0].amax().clamp_min(0)
