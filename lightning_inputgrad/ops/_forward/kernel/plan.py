"""From a trace and a job to the operations of a forward and of a backward pass.

The tensors of a call are numbered: the sources, the vectors of the directions if there are any, one for each reading,
and in a backward pass one for the gradient of each source.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

from lightning_inputgrad.ops._forward import pointwise
from lightning_inputgrad.ops._forward.kernel.symbols import (
    Block,
    Code,
    Operation,
    Plan,
    Symbol,
    Term,
    View,
    Writer,
    assembled,
    needed,
)
from lightning_inputgrad.ops._forward.kernel.trace import Entry, TracedProgram
from lightning_inputgrad.ops._forward.replay import Job, Reading
from lightning_inputgrad.ops._forward.slopes import Quadratic
from lightning_inputgrad.ops._forward.steps import Flags

# A symbol for each stream.
Jet = list[Symbol]


def forward_plan(program: TracedProgram, job: Job, tile: int, needs: Flags | None) -> Plan:
    """With ``needs``, it keeps what a backward pass for those sources reads."""
    planner = _Planner(program, job, tile)
    kept = planner.kept_blocks(needs) if needs else []
    planner.store_results()
    return assembled(planner.writer, kept)


def backward_plan(program: TracedProgram, job: Job, tile: int, needs: Flags, is_used: Flags, is_kept: bool) -> Plan:
    """For a loss that uses some of the readings. Unless the forward pass has kept its jets, it computes them again."""
    planner = _Planner(program, job, tile)
    kept = planner.kept_blocks(needs) if is_kept else []
    if is_kept:
        planner.writer.each_tile.clear()
    planner.pull_back(needs, is_used)
    return assembled(planner.writer, kept)


class _Planner:
    def __init__(self, program: TracedProgram, job: Job, tile: int) -> None:
        self.writer = Writer()
        self._program, self._job, self._tile = program, job, tile
        self._entries = program.entries
        # For the slot of each source, its number among the tensors.
        self._numbers = {slot: number for number, slot in enumerate(program.source_slots)}
        self._first_reading = len(self._numbers) + (0 if isinstance(job.directions, tuple) else len(job.directions))
        self._jets: list[Jet] = []
        for slot, entry in enumerate(self._entries):
            jet = self._source(slot, entry) if slot in self._numbers else self._forward(entry)
            self._jets.append(_computed(jet))

    # --- Forward ---

    def _zeros(self, width: int, count: int) -> Jet:
        return [self.writer.constant(width, 0) for _ in range(count)]

    def _load(self, number: int, width: int) -> Symbol:
        return self.writer.symbol(Code.LOAD, width, view=View(number, stride=width))

    def _source(self, slot: int, entry: Entry) -> Jet:
        if entry.kind == "matrix":  # it is packed where it is used
            return []
        if entry.kind == "shared":
            known = [self.writer.symbol(Code.BROADCAST, entry.width, view=View(self._numbers[slot]))]
        else:
            known = [self._load(self._numbers[slot], entry.width)]
        if entry.kind == "input":
            known += self._directions(entry.width)
        return [*known, *self._zeros(entry.width, len(self._job.streams) - len(known))]

    def _directions(self, width: int) -> Jet:
        if not isinstance(self._job.directions, tuple):
            return [self._load(number, width) for number in range(len(self._numbers), self._first_reading)]
        return [self._padded(self.writer.constant(1, 1), column, width) for column in self._job.directions]

    def _padded(self, symbol: Symbol, start: int, width: int) -> Symbol:
        parts = self.writer.constant(start, 0), symbol, self.writer.constant(width - start - symbol.width, 0)
        return self.writer.joined([part for part in parts if part.width])

    def _operands(self, entry: Entry) -> list[Jet]:
        """Those of an entry that works column by column, in its own width."""
        return [[stream.resized(entry.width) for stream in self._jets[slot]] for slot in entry.reads]

    def _forward(self, entry: Entry) -> Jet:
        first = self._jets[entry.reads[0]]
        match entry.kind:
            case "linear":
                return self._times_matrix(first, entry, is_adjoint=False)
            case "pointwise":
                result = self._zeros(entry.width, len(first))
                pointwise.push(entry.option, self._job.streams, _as_tensors(first), _as_tensors(result))
                return result
            case "add":
                return [a.add(b, entry.option) for a, b in zip(*self._operands(entry), strict=True)]
            case "multiply":
                a, b = self._operands(entry)
                products = self._job.streams.leibniz
                return [
                    reduce(add, (a[left] * b[right] * weight for weight, left, right in terms)) for terms in products
                ]
            case "divide":
                a, b = self._operands(entry)
                return [stream / b[0] for stream in a]
            case "slice":
                return [stream.columns(entry.option, entry.width) for stream in first]
            case "join":
                return [
                    self.writer.joined(parts) for parts in zip(*(self._jets[slot] for slot in entry.reads), strict=True)
                ]
            case _:
                return [stream.resized(1) for stream in first]

    def _matrix_view(self, entry: Entry, number: int) -> View:
        """A linear layer's matrix, with a row for each output."""
        is_transposed, inputs = entry.option, self._entries[entry.reads[0]].width
        return View(number, stride=inputs, step=1) if is_transposed else View(number, stride=1, step=entry.width)

    def _times_matrix(self, jet: Jet, entry: Entry, is_adjoint: bool) -> Jet:
        rows, matrix, *bias = entry.reads
        view, width, inner_width = (
            self._matrix_view(entry, self._numbers[matrix]),
            entry.width,
            self._entries[rows].width,
        )
        if is_adjoint:
            view, width, inner_width = view._replace(stride=view.step, step=view.stride), inner_width, width
        size = math.ceil(width * inner_width / self._tile)
        packed = self.writer.compute(Code.PACK, width, size=size, view=view, inner_width=inner_width)
        result = self._zeros(width, len(jet))
        for stream, symbol in enumerate(jet):
            added = View(self._numbers[bias[0]]) if bias and not stream and not is_adjoint else View()
            if symbol.terms or added != View():
                terms = [Term(1, symbol.rows(), packed)]
                result[stream] = self.writer.symbol(Code.MATMUL, width, terms, view=added, inner_width=inner_width)
        return result

    def _emit(self, code: Code, symbol: Symbol, view: View = View()) -> None:  # noqa: B008
        terms = [Term(1, symbol.rows())]
        self.writer.each_tile.append(Operation(code, symbol.width, None, terms, view))

    def _views(self, position: int, reading: Reading) -> list[tuple[int, View]]:
        """The streams that a reading takes as they are, and where each lies in its tensor."""
        assert reading.streams is not None
        streams = [reading.streams] if isinstance(reading.streams, int) else reading.streams
        stride, number = len(streams) * self._program.outputs[reading.output].shape[1], self._first_reading + position
        return [(stream, View(number, offset, stride, len(streams))) for offset, stream in enumerate(streams)]

    def _components(self, reading: Reading) -> list[Symbol]:
        """The directions, in the columns that the outputs of a divergence stand for."""
        directions = self._jets[0][1 : 1 + len(self._job.directions)]
        if reading.dims == tuple(range(directions[0].width)):
            return directions
        return [self.writer.joined([direction.columns(dim, 1) for dim in reading.dims]) for direction in directions]

    def store_results(self) -> None:
        checked: list[Symbol] = []
        for position, reading in enumerate(self._job.readings):
            jet = self._jets[self._program.output_slots[reading.output]]
            if reading.streams is None:
                total = reduce(add, map(Symbol.__mul__, jet[1:], self._components(reading))).resized(1)
                results = [(total, View(self._first_reading + position, stride=1))]
            else:
                results = [(jet[stream], view) for stream, view in self._views(position, reading)]
            for symbol, view in results:
                self._emit(Code.STORE, symbol, view)
                checked.append(symbol)
        # An infinity in a column that is left out would still reach the weights on the way back.
        for slot in dict.fromkeys(entry.reads[0] for entry in self._entries if entry.kind == "slice"):
            checked += [symbol for symbol in self._jets[slot] if slot and symbol.terms]
        for symbol in checked:
            self._emit(Code.CHECK, symbol)

    # --- Backward ---

    def kept_blocks(self, needs: Flags) -> list[Block]:
        """Those of the forward pass that any backward pass reads."""
        writer = self.writer
        forward = list(writer.each_tile)
        self.pull_back(needs, (True,) * len(self._job.readings))
        read: set[Block] = set()
        needed([*writer.each_tile[len(forward) :], *writer.after], read)
        writer.each_tile, writer.after = forward, []
        written = dict.fromkeys(operation.result.block for operation in forward if operation.result)
        return [block for block in written if block in read]

    def pull_back(self, needs: Flags, is_used: Flags) -> None:
        program, job = self._program, self._job
        _, is_reached = program.wanted(needs, job.orders(program, is_used))
        needing = {slot for slot, flag in zip(program.source_slots, is_reached, strict=True) if flag}
        for slot, entry in enumerate(self._entries):
            if not needing.isdisjoint(entry.reads):
                needing.add(slot)
        gradients = [self._zeros(entry.width, len(job.streams)) for entry in self._entries]
        for position, reading in enumerate(job.readings):
            if is_used[position]:
                self._seed(position, reading, gradients[program.output_slots[reading.output]])
        for slot, entry in reversed(list(enumerate(self._entries))):
            if slot not in needing or entry.kind == "matrix":
                continue
            if slot in self._numbers:
                self._hand_in(slot, gradients[slot][0])
                continue
            gradient = _computed(gradients[slot])
            for position, operand in enumerate(entry.reads):
                if operand in needing:
                    parts = self._adjoint(slot, position, gradient)
                    for total, part in zip(gradients[operand], parts, strict=False):
                        total.add_(part.resized(total.width))
                    if self._entries[operand].kind == "shared":  # now, so that its terms need not stay in the cache
                        self._hand_in(operand, gradients[operand][0])
                        needing.remove(operand)

    def _seed(self, position: int, reading: Reading, gradient: Jet) -> None:
        if reading.streams is None:
            loaded = self.writer.symbol(Code.LOAD_GRADIENT, 1, view=View(self._first_reading + position, stride=1))
            loaded = loaded.resized(gradient[0].width)
            for total, components in zip(gradient[1:], self._components(reading), strict=True):
                total.add_(loaded * components)
        else:
            for stream, view in self._views(position, reading):
                gradient[stream].add_(self.writer.symbol(Code.LOAD_GRADIENT, gradient[stream].width, view=view))

    def _adjoint(self, slot: int, position: int, gradient: Jet) -> Jet:
        """The gradient of one operand of an entry. A width that was broadcast is still to be summed."""
        entry = self._entries[slot]
        match entry.kind, position:
            case "linear", 0:
                return self._times_matrix(gradient, entry, is_adjoint=True)
            case "linear", 1:
                self._hand_in_matrix(entry, gradient)
                return []
            case "pointwise", _:
                kept = self._jets[slot if isinstance(entry.option, Quadratic) else entry.reads[0]]
                result = [stream.clone() for stream in gradient]
                pointwise.pull(entry.option, self._job.streams, _as_tensors(_computed(kept)), _as_tensors(result))
                return result
            case "add", 1:
                return [stream * entry.option for stream in gradient]
            case "multiply", _:
                other, result = self._operands(entry)[1 - position], self._zeros(entry.width, len(gradient))
                for stream, terms in zip(gradient, self._job.streams.leibniz, strict=True):
                    for weight, left, right in terms:
                        result[left].addcmul_(stream, other[right], value=weight)
                return result
            case "divide", _:
                divisor = self._operands(entry)[1][0]
                return [stream / divisor for stream in gradient]
            case "slice", _:
                return [self._padded(stream, entry.option, self._entries[entry.reads[0]].width) for stream in gradient]
            case "join", _:
                widths = [self._entries[operand].width for operand in entry.reads]
                return [stream.columns(sum(widths[:position]), widths[position]) for stream in gradient]
            case _:  # a bias, a first summand, or the columns of a sum
                return gradient

    def _gradient_number(self, slot: int) -> int:
        return self._first_reading + len(self._job.readings) + self._numbers[slot]

    def _hand_in(self, slot: int, gradient: Symbol) -> None:
        writer, number, width = self.writer, self._gradient_number(slot), gradient.width
        if self._entries[slot].kind != "shared":
            self._emit(Code.STORE, gradient, View(number, stride=width))
            return
        total = writer.compute(Code.PRODUCTS, width)
        if gradient.terms:  # the total comes first, since a long sum overwrites it on the way
            writer.write_sum(total, width, [Term(1, total), *gradient.terms])
        writer.after.append(Operation(Code.HAND_IN_ROWS, width, None, [Term(1, total)], View(number)))

    def _hand_in_matrix(self, entry: Entry, gradient: Jet) -> None:
        writer, rows = self.writer, self._jets[entry.reads[0]]
        width, inner_width = entry.width, rows[0].width
        total = writer.compute(Code.PRODUCTS, width * math.ceil(inner_width / self._tile))
        pairs = zip(gradient, rows, strict=True)
        terms = [Term(1, left.rows(), right.rows()) for left, right in pairs if left.terms and right.terms]
        writer.each_tile.append(Operation(Code.OUTER, width, total, terms, inner_width=inner_width))
        view = self._matrix_view(entry, self._gradient_number(entry.reads[1]))
        writer.after.append(Operation(Code.HAND_IN_MATRIX, width, None, [Term(1, total)], view, inner_width))


def _computed(jet: Jet) -> Jet:
    """Left as sums, the streams would be computed anew by each reader. The result is a copy."""
    for stream in jet:
        if stream.terms:
            stream.rows()
    return [stream.clone() for stream in jet]


def _as_tensors(jet: Sequence[Symbol]) -> Any:
    return jet
