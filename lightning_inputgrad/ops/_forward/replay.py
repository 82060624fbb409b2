"""Runs a program in torch operations: jets go forward, and their gradients come back.

It takes a chunk of points at a time, so an evaluation needs the same memory for any number of points. This is the back
end for GPUs, and for what the kernel does not take.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_inputgrad._utils.graph import without_autocast
from lightning_inputgrad.ops._forward.coefficients import Coefficients
from lightning_inputgrad.ops._forward.program import Instruction, Orders, Program, Value
from lightning_inputgrad.ops._forward.rules.operands import with_rows_open
from lightning_inputgrad.ops._forward.steps import RESULT, Divide, Flags, Gradients, Multiply, Nonlinear, Saved, Setting
from lightning_inputgrad.ops._protocol import Singular, columns_of

# The size of the widest jet. A CPU wants it near its cache. A GPU wants few, large kernels.
CPU_CHUNK_BYTES = 2**20
GPU_CHUNK_BYTES = 2**27
# Below this, reading the weights costs more than the cache saves.
_FEWEST_POINTS = 16
_MOST_OVERSIZE = 8
_ENTRIES_SAMPLED = 1024
# The widest jet of the smallest chunk may be this many times a usual one. More directions are taken in blocks.
_BLOCK_CHUNKS = 4
# Constants up to this size are made contiguous, which lays a weight out for the quickest product.
LARGEST_COPY = 2**18


class Reading(NamedTuple):
    """One result, taken from the jet of an output.

    An int takes that coefficient, ``(N, C)``. A range takes several, ``(N, C, k)``. ``None`` takes the sum of each
    slope's component along its own direction, ``(N,)``, where the outputs stand for the columns ``dims`` of the input.
    """

    coeffs: int | range | None
    output: int = 0
    dims: tuple[int, ...] = ()

    def take(self, jet: Tensor, directions: Tensor) -> Tensor:
        if self.coeffs is None:
            return (jet[1:] * columns_of(directions, self.dims)).sum((0, 2))
        if isinstance(self.coeffs, int):
            return jet[self.coeffs]
        return jet[self.coeffs.start : self.coeffs.stop].permute(1, 2, 0)

    def put(self, jet: Tensor, directions: Tensor, gradient: Tensor) -> None:
        """The adjoint of ``take``."""
        if self.coeffs is None:
            jet[1:].addcmul_(columns_of(directions, self.dims).to(jet.dtype), gradient[:, None])
        else:
            self.take(jet, directions).add_(gradient)

    def shape(self, program: Program, points: int) -> tuple[int, ...]:
        if self.coeffs is None:
            return (points,)
        columns = program.outputs[self.output].shape[1]
        return (points, columns) if isinstance(self.coeffs, int) else (points, columns, len(self.coeffs))


class Job(NamedTuple):
    """One pass over all points. ``directions`` seeds the slopes: columns of the input, or ``(k, N, D)`` vectors."""

    coeffs: Coefficients
    directions: tuple[int, ...] | Tensor
    readings: tuple[Reading, ...]

    def vectors(self, program: Program) -> Tensor:
        """The directions as a tensor: ``(k, N, D)``, or ``(k, 1, D)`` for columns."""
        if isinstance(self.directions, Tensor):
            return self.directions
        return _unit_vectors(self.directions, program.values[0].shape[1], program.dtype, program.device)

    def orders(self, program: Program, is_used: Sequence[bool]) -> Orders:
        """Those of a loss that uses some of the readings."""
        orders = [math.inf] * len(program.outputs)
        for (coeff, output, _), flag in zip(self.readings, is_used, strict=True):
            if flag:
                orders[output] = min(orders[output], self.coeffs.orders[coeff] if isinstance(coeff, int) else 1)
        return tuple(orders)


@lru_cache(32)
def _unit_vectors(columns: tuple[int, ...], width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        vectors = torch.zeros(len(columns), 1, width, dtype=dtype, device=device)
        # Filled one by one, since copying a list to a GPU would wait for it.
        for vector, column in zip(vectors, columns, strict=True):
            vector.select(1, column).fill_(1)
    return vectors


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
    # A direction takes a coefficient of the smallest chunk, or its own unit vector if that is larger.
    entries = max(min(points, _smallest_chunk(program)) * program.size.widest, program.values[0].shape[1])
    return max(_BLOCK_CHUNKS * _chunk_bytes(program.device) // (entries * program.dtype.itemsize) - 2, 1)


class _Scheduled(NamedTuple):
    instruction: Instruction
    # `None` if no gradient passes through it.
    keeps: Sequence[int] | None
    last_reads: set[int]


class Replay(Backend):
    """Does one job. From ``forward`` to ``backward`` it keeps the chunks, and which of the kept tensors is whose."""

    def __init__(self, program: Program, job: Job, points: int, fused: bool = False) -> None:
        self._program = program
        self._job = job
        self._points = points
        self._fused = fused
        self._directions = job.vectors(program)
        self._chunks: list[range] = []
        # For each chunk and step, the shapes and the positions that it has saved. The caller holds the tensors.
        self._saved: list[list[tuple[list[torch.Size], list[int]] | None]] = []
        self.checksums = []

    def forward(self, sources: Sequence[Tensor], needs: Flags | None) -> tuple[list[Tensor], list[Tensor]]:
        program = self._program
        readings = self._job.readings
        schedule = _schedule(program, needs)
        kept = []
        self._chunks = chunks_of(program, len(self._job.coeffs), self._points, self._fused or needs is not None)
        is_likely = program.has_poles or program.has_extreme_factor
        is_checked = reads_values_for_free(program.device) or (is_likely and program.device.type != "meta")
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
        program = self._program
        job = self._job
        shaped = self._shaped(sources)
        wanted, is_reached = program.wanted(needs, job.orders(program, [entry is not None for entry in gradients]))
        schedule = _schedule(program, needs)
        remaining = iter(kept)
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
        outputs, _ = self._run(_schedule(self._program, None), range(self._points), self._shaped(sources))
        return [reading.take(outputs[reading.output], self._directions) for reading in self._job.readings]

    def _shaped(self, sources: Sequence[Tensor]) -> list[Tensor]:
        """As jets with one coefficient."""
        device = self._program.device
        jets = []
        for value, source in zip(self._program.sources, sources, strict=True):
            if source.dtype is not value.dtype or source.device != device:
                source = source.to(device, value.dtype, non_blocking=device.type != "cpu")
            if not source.is_contiguous() and source.numel() <= LARGEST_COPY:
                source = source.contiguous()
            shape = value.shape if value.axis is None else with_rows_open(value.shape, value.axis)
            jets.append(source.reshape(1, *shape))
        return jets

    def _directions_of(self, chunk: range) -> Tensor:
        return self._directions if self._directions.shape[1] == 1 else self._directions[:, chunk.start : chunk.stop]

    def _setting(self, chunk: range) -> Setting:
        return Setting(self._job.coeffs, self._fused, self._directions_of(chunk))

    def _part(self, whole: Tensor, value: Value, chunk: range) -> Tensor:
        """A view of the entries that belong to ``chunk``. Their axis is split in two: the batch repeats, and one."""
        assert value.axis is not None
        split = whole.unflatten(value.axis + 1, (value.batch_repeats, -1))
        length = split.shape[value.axis + 2]
        return split.narrow(value.axis + 2, chunk.start * length // self._points, len(chunk) * length // self._points)

    def _run(
        self, schedule: list[_Scheduled], chunk: range, sources: list[Tensor], is_checked: bool = False
    ) -> tuple[list[Tensor], list[Saved | None]]:
        program = self._program
        setting = self._setting(chunk)
        slots = {}
        for value, jet in zip(program.sources, sources, strict=True):
            if value.axis is not None:
                jet = self._part(jet, value, chunk).flatten(value.axis + 1, value.axis + 2)
            slots[value.slot] = jet
        if not program.takes_plain_input:
            x = slots[0][0]
            directions = self._directions_of(chunk)
            slots[0] = x.new_zeros(len(setting.coeffs), *x.shape)
            slots[0][0] = x
            slots[0][1 : 1 + len(directions)] = directions
        saved: list[Saved | None] = []
        may_underflow = reads_values_for_free(program.device) or program.has_extreme_factor
        checks_sizes = is_checked and may_underflow and not chunk.start
        for (step, reads, writes), keeps, last_reads in schedule:
            operands = [slots[slot] for slot in reads]
            slots[writes] = result = step.forward(setting, operands)
            if is_checked and writes in program.partly_read:
                self.checksums.append(_checksum(result))
            if checks_sizes and isinstance(step, (Nonlinear, Multiply, Divide)):
                self._check_sizes([jet for jet in operands if jet.shape[0] > 1], isinstance(step, Nonlinear))
            if keeps is None:
                saved.append(None)
            else:
                kept = {position: result if position == RESULT else operands[position] for position in keeps}
                saved.append(Saved([operand.shape for operand in operands], kept))
            for slot in last_reads:
                del slots[slot]
        return [slots[output.slot] for output in program.outputs], saved

    def _check_sizes(self, jets: list[Tensor], is_nonlinear: bool) -> None:
        """The units of a problem hold for all its points, so a few show whether its derivatives would underflow."""
        limits = self._job.coeffs.least_sizes(self._program.dtype, bends=is_nonlinear or len(jets) > 1)
        for jet in jets:
            sizes = jet[1:].flatten(1)[:, :_ENTRIES_SAMPLED].abs().amax(1).tolist()
            if any(0 < size < limit for size, limit in zip(sizes, limits, strict=True)):
                raise Singular

    def _seeds(self, chunk: range, gradients: Gradients) -> dict[int, Tensor]:
        """The gradients of the outputs' jets, by slot. For complex numbers, they are the conjugates of torch's."""
        seeds = {}
        for reading, gradient in zip(self._job.readings, gradients, strict=True):
            if gradient is not None:
                output = self._program.outputs[reading.output]
                if output.slot not in seeds:
                    seeds[output.slot] = gradient.new_zeros(len(self._job.coeffs), len(chunk), output.shape[1])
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


def chunks_of(program: Program, coeffs: int, points: int, are_large: bool) -> list[range]:
    """Chunks ``are_large`` if their jets are kept and leave the cache anyway, or if a fused loop reads them."""
    unit = _smallest_chunk(program)
    budget = _chunk_bytes(program.device) * (2 if are_large else 1)
    # Where most steps are far narrower than the widest, chunks for that one would leave them all overhead. Larger
    # ones make a wave function 1.5 times as fast.
    width = program.size.widest
    if program.device.type == "cpu" and 2 * program.size.mean < width:
        width = max(program.size.mean, width // _MOST_OVERSIZE)
    largest = max(budget // (coeffs * width * program.dtype.itemsize), unit)
    size = unit * math.ceil(points / math.ceil(points / largest) / unit)
    return [range(start, min(start + size, points)) for start in range(0, points, size)]


def reads_values_for_free(device: torch.device) -> bool:
    """The host must wait for an accelerator, so there the values are checked only where trouble is likely."""
    return device.type == "cpu"


def _schedule(program: Program, needs: Flags | None) -> list[_Scheduled]:
    """Which tensors each step must keep, and which it reads last."""

    def make() -> list[_Scheduled]:
        needing = program.needing_gradient(needs) if needs else set()
        last_reader = {slot: instruction.writes for instruction in program.instructions for slot in instruction.reads}
        last_reader.update({output.slot: -1 for output in program.outputs})
        schedule = []
        for instruction in program.instructions:
            step, reads, writes = instruction
            keeps = step.keeps(tuple(slot in needing for slot in reads)) if writes in needing else None
            schedule.append(_Scheduled(instruction, keeps, {slot for slot in reads if last_reader[slot] == writes}))
        return schedule

    return program.memo.get((_schedule, needs), make)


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
