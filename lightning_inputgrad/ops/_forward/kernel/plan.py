"""Turns a flat program and a job into the operations of a forward and of a backward pass.

The planner pushes a jet of symbols through the entries, as the replay pushes tensors. For the second derivative of
``tanh(x @ w)``, whose input has the jet ``(x, direction, 0)``, that writes::

    before the tiles    PACK w;  h1 = MATMUL(w, direction), which is the same for all points
    for each tile       LOAD x;  h0 = MATMUL(w, x);  u = TANH(h0);  s = 1 - u u;  ...  STORE -2 u s h1 h1

The tensors of a call are numbered: the sources, the directions, one for each reading, and in a backward pass one for
the gradient of each source.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch

from lightning_inputgrad.ops._forward import pointwise
from lightning_inputgrad.ops._forward.coefficients import Coefficients
from lightning_inputgrad.ops._forward.derivatives import Quadratic
from lightning_inputgrad.ops._forward.kernel.lowering import Entry, FlatProgram
from lightning_inputgrad.ops._forward.kernel.operations import (
    Block,
    Code,
    Operation,
    Plan,
    Rows,
    Term,
    View,
    assembled,
    needed,
)
from lightning_inputgrad.ops._forward.kernel.symbols import Symbol, Writer
from lightning_inputgrad.ops._forward.replay import Reading
from lightning_inputgrad.ops._forward.steps import Flags

# A symbol for each coefficient.
Jet = list[Symbol]


class PlanOptions(NamedTuple):
    """All that a plan depends on, beside its program."""

    coeffs: Coefficients
    # Whether each point has directions of its own.
    has_own_directions: bool
    readings: tuple[Reading, ...]
    dtype: torch.dtype
    tile: int
    # If the forward pass keeps its jets: the sources whose gradients a backward pass may be asked for.
    keeps_for: Flags | None = None


def forward_plan(program: FlatProgram, options: PlanOptions) -> Plan:
    planner = _Planner(program, options)
    kept = planner.kept_blocks()
    planner.store_results()
    return assembled(planner.writer.stages(), kept)


def backward_plan(program: FlatProgram, options: PlanOptions, is_reached: Flags, is_used: Flags) -> Plan:
    """For a loss that uses some readings and reaches some sources. Jets that were not kept are computed again."""
    planner = _Planner(program, options)
    kept = planner.kept_blocks()
    if options.keeps_for is not None:
        planner.writer.each_tile.clear()
    planner.pull_back(is_reached, is_used)
    return assembled(planner.writer.stages(), kept)


class _Planner:
    """Writes the forward pass when it is made. Afterwards ``_jets`` has the symbols of each entry, by its slot."""

    def __init__(self, program: FlatProgram, options: PlanOptions) -> None:
        self.writer = Writer()
        self._program = program
        self._options = options
        self._entries = program.entries
        self._directions = options.coeffs.orders.count(1)
        self._first_reading = program.sources + self._directions
        self._packed: dict[tuple[View, bool], Rows] = {}
        self._jets: list[Jet] = []
        for slot, entry in enumerate(self._entries):
            self._jets.append(_computed(self._forward(entry) if entry.reads else self._source(slot, entry)))

    # --- Forward ---

    def _zeros(self, width: int, count: int) -> Jet:
        return [self.writer.constant(width, 0) for _ in range(count)]

    def _read(self, number: int, width: int, is_per_point: bool) -> Symbol:
        if is_per_point:
            return self.writer.symbol(Code.LOAD, width, view=View(number, stride=width))
        return self.writer.symbol(Code.BROADCAST, width, view=View(number))

    def _source(self, slot: int, entry: Entry) -> Jet:
        if entry.kind == "matrix":  # it is packed where it is used
            return []
        known = [self._read(entry.option, entry.width, entry.kind == "per point")]
        for number in range(self._program.sources, self._first_reading) if slot == 0 else ():
            known.append(self._read(number, entry.width, self._options.has_own_directions))
        return [*known, *self._zeros(entry.width, len(self._options.coeffs) - len(known))]

    def _padded(self, symbol: Symbol, start: int, width: int) -> Symbol:
        parts = self.writer.constant(start, 0), symbol, self.writer.constant(width - start - symbol.width, 0)
        return self.writer.joined([part for part in parts if part.width])

    def _forward(self, entry: Entry) -> Jet:
        first, *others = operands = [self._jets[slot] for slot in entry.reads]
        match entry.kind:
            case "linear":
                return self._times_matrix(first, entry, is_adjoint=False)
            case "pointwise":
                result = self._zeros(entry.width, len(first))
                pointwise.push(entry.option, self._options.coeffs, _as_tensors(first), _as_tensors(result))
                return result
            case "plain":
                function, *options = entry.option
                value = function(*options, *(jet[0].clone() for jet in operands))
                return [value, *self._zeros(entry.width, len(first) - 1)]
            case "add":
                return [a.add(b, entry.option) for a, b in zip(*operands, strict=True)]
            case "multiply":
                products = self._options.coeffs.leibniz
                return [reduce(add, (first[a] * others[0][b] * weight for weight, a, b in terms)) for terms in products]
            case "divide":
                return [coeff / others[0][0] for coeff in first]
            case "slice":
                return [coeff.columns(entry.option, entry.width) for coeff in first]
            case "join":
                return list(map(self.writer.joined, zip(*operands, strict=True)))
            case _:
                return [coeff.mixed(entry.option) for coeff in first]

    def _matrix_view(self, entry: Entry, number: int) -> View:
        """A linear layer's matrix, with a row for each output."""
        is_transposed = entry.option
        inputs = self._entries[entry.reads[0]].width
        return View(number, stride=inputs, step=1) if is_transposed else View(number, stride=1, step=entry.width)

    def _times_matrix(self, jet: Jet, entry: Entry, is_adjoint: bool) -> Jet:
        rows, matrix, *bias = entry.reads
        view = self._matrix_view(entry, self._entries[matrix].option)
        width = entry.width
        inner_width = self._entries[rows].width
        if is_adjoint:
            view = view._replace(stride=view.step, step=view.stride)
            width, inner_width = inner_width, width
        if (view, is_adjoint) not in self._packed:
            size = math.ceil(width * inner_width / self._options.tile)
            self._packed[view, is_adjoint] = self.writer.compute(
                Code.PACK, width, size=size, view=view, inner_width=inner_width
            )
        packed = self._packed[view, is_adjoint]
        result = self._zeros(width, len(jet))
        for coeff, symbol in enumerate(jet):
            added = View(self._entries[bias[0]].option) if bias and not coeff and not is_adjoint else View()
            if symbol.terms or added != View():
                terms = [Term(1, symbol.rows(), packed)]
                result[coeff] = self.writer.symbol(Code.MATMUL, width, terms, view=added, inner_width=inner_width)
        return result

    def _emit(self, code: Code, symbol: Symbol, **fields: Any) -> None:
        terms = [Term(1, symbol.rows())]
        self.writer.each_tile.append(Operation(code, symbol.width, None, terms, **fields))

    def _views(self, position: int, reading: Reading) -> list[tuple[int, View]]:
        """The coefficients that a reading takes as they are, and where each lies in its tensor."""
        assert reading.coeffs is not None
        coeffs = [reading.coeffs] if isinstance(reading.coeffs, int) else reading.coeffs
        stride = len(coeffs) * self._entries[self._program.outputs[reading.output]].width
        number = self._first_reading + position
        return [(coeff, View(number, offset, stride, len(coeffs))) for offset, coeff in enumerate(coeffs)]

    def _components(self, reading: Reading) -> list[Symbol]:
        """The directions, in the columns that the outputs of a divergence stand for."""
        directions = self._jets[0][1 : 1 + self._directions]
        return [direction.mixed([(dim,) for dim in reading.dims]) for direction in directions]

    def store_results(self) -> None:
        checked: list[Symbol] = []
        for position, reading in enumerate(self._options.readings):
            jet = self._jets[self._program.outputs[reading.output]]
            if reading.coeffs is None:
                total = reduce(add, map(Symbol.__mul__, jet[1:], self._components(reading))).mixed(
                    [range(jet[0].width)]
                )
                results = [(total, View(self._first_reading + position, stride=1))]
            else:
                results = [(jet[coeff], view) for coeff, view in self._views(position, reading)]
            for symbol, view in results:
                self._emit(Code.STORE, symbol, view=view)
                checked.append(symbol)
        checked += [symbol for slot in sorted(self._program.checked) for symbol in self._jets[slot]]
        for entry in self._entries:
            if entry.kind == "plain":
                checked += [self._jets[slot][0] for slot in entry.reads]
            elif entry.kind in ("pointwise", "multiply", "divide"):
                self._check_sizes(entry)
        for symbol in {symbol.rows(): symbol for symbol in checked if symbol.terms}.values():
            self._emit(Code.CHECK, symbol)

    def _check_sizes(self, entry: Entry) -> None:
        jets = [self._jets[slot][1:] for slot in entry.reads if any(symbol.terms for symbol in self._jets[slot][1:])]
        limits = self._options.coeffs.least_sizes(self._options.dtype, bends=entry.kind == "pointwise" or len(jets) > 1)
        for jet in jets:
            for symbol, limit in zip(jet, limits, strict=True):
                if symbol.terms:
                    self._emit(Code.CHECK_SIZE, symbol, number=limit)

    # --- Backward ---

    def kept_blocks(self) -> list[Block]:
        """Those of the forward pass that any backward pass reads."""
        if self._options.keeps_for is None:
            return []
        writer = self.writer
        forward = list(writer.each_tile)
        self.pull_back(self._options.keeps_for, (True,) * len(self._options.readings))
        read: set[Block] = set()
        needed([*writer.each_tile[len(forward) :], *writer.after], read)
        writer.each_tile = forward
        writer.after = []
        written = dict.fromkeys(operation.result.block for operation in forward if operation.result)
        return [block for block in written if block in read]

    def pull_back(self, is_reached: Flags, is_used: Flags) -> None:
        needing: set[int] = set()
        for slot, entry in enumerate(self._entries):
            passes_gradient = entry.kind != "plain" and not needing.isdisjoint(entry.reads)
            if passes_gradient or (not entry.reads and is_reached[entry.option]):
                needing.add(slot)
        gradients = [self._zeros(entry.width, len(self._options.coeffs)) for entry in self._entries]
        for position, reading in enumerate(self._options.readings):
            if is_used[position]:
                self._seed(position, reading, gradients[self._program.outputs[reading.output]])
        for slot, entry in reversed(list(enumerate(self._entries))):
            if slot in needing and entry.kind == "per point":
                self._emit(Code.STORE, gradients[slot][0], view=View(self._gradient_number(slot), stride=entry.width))
            if slot not in needing or not entry.reads:
                continue
            gradient = _computed(gradients[slot])
            for position, operand in enumerate(entry.reads):
                if operand not in needing:
                    continue
                parts = self._adjoint(slot, position, gradient)
                if self._entries[operand].kind == "shared":  # now, so that its terms need not stay in the cache
                    self._accumulate_grad(operand, parts[0])
                for total, part in zip(gradients[operand], parts, strict=False):
                    total.add_(part)

    def _seed(self, position: int, reading: Reading, gradient: Jet) -> None:
        if reading.coeffs is None:
            loaded = self.writer.symbol(Code.LOAD_GRADIENT, 1, view=View(self._first_reading + position, stride=1))
            loaded = loaded.mixed([(0,)] * gradient[0].width)
            for total, components in zip(gradient[1:], self._components(reading), strict=True):
                total.add_(loaded * components)
        else:
            for coeff, view in self._views(position, reading):
                gradient[coeff].add_(self.writer.symbol(Code.LOAD_GRADIENT, gradient[coeff].width, view=view))

    def _adjoint(self, slot: int, position: int, gradient: Jet) -> Jet:
        """The gradient of one operand of an entry."""
        entry = self._entries[slot]
        match entry.kind, position:
            case "linear", 0:
                return self._times_matrix(gradient, entry, is_adjoint=True)
            case "linear", 1:
                self._accumulate_matrix_grad(entry, gradient)
                return []
            case "pointwise", _:
                kept = self._jets[slot if isinstance(entry.option, Quadratic) else entry.reads[0]]
                result = [coeff.clone() for coeff in gradient]
                pointwise.pull(entry.option, self._options.coeffs, _as_tensors(_computed(kept)), _as_tensors(result))
                return result
            case "add", 1:
                return [coeff * entry.option for coeff in gradient]
            case "multiply", _:
                other = self._jets[entry.reads[1 - position]]
                result = self._zeros(entry.width, len(gradient))
                for coeff, terms in zip(gradient, self._options.coeffs.leibniz, strict=True):
                    for weight, left, right in terms:
                        result[left].addcmul_(coeff, other[right], value=weight)
                return result
            case "divide", _:
                return [coeff / self._jets[entry.reads[1]][0] for coeff in gradient]
            case "slice", _:
                return [self._padded(coeff, entry.option, self._entries[entry.reads[0]].width) for coeff in gradient]
            case "join", _:
                widths = [self._entries[operand].width for operand in entry.reads]
                return [coeff.columns(sum(widths[:position]), widths[position]) for coeff in gradient]
            case "mix", _:
                groups: list[list[int]] = [[] for _ in range(self._entries[entry.reads[0]].width)]
                for column, group in enumerate(entry.option):
                    for source in group:
                        groups[source].append(column)
                return [coeff.mixed(groups) for coeff in gradient]
            case _:  # a bias, or a first summand
                return gradient

    def _gradient_number(self, slot: int) -> int:
        return self._first_reading + len(self._options.readings) + self._entries[slot].option

    def _accumulate_grad(self, slot: int, gradient: Symbol) -> None:
        writer = self.writer
        number = self._gradient_number(slot)
        width = gradient.width
        total = writer.compute(Code.PRODUCTS, width)
        if gradient.terms:  # the total comes first, since a long sum overwrites it on the way
            writer.write_sum(total, width, [Term(1, total), *gradient.terms])
        writer.after.append(Operation(Code.ACCUMULATE_ROWS, width, None, [Term(1, total)], View(number)))

    def _accumulate_matrix_grad(self, entry: Entry, gradient: Jet) -> None:
        writer = self.writer
        rows = self._jets[entry.reads[0]]
        width = entry.width
        inner_width = rows[0].width
        total = writer.compute(Code.PRODUCTS, width * math.ceil(inner_width / self._options.tile))
        pairs = zip(gradient, rows, strict=True)
        terms = [Term(1, left.rows(), right.rows()) for left, right in pairs if left.terms and right.terms]
        writer.each_tile.append(Operation(Code.OUTER, width, total, terms, inner_width=inner_width))
        view = self._matrix_view(entry, self._gradient_number(entry.reads[1]))
        writer.after.append(Operation(Code.ACCUMULATE_MATRIX, width, None, [Term(1, total)], view, inner_width))


def _computed(jet: Jet) -> Jet:
    """Left as sums, the coefficients would be computed anew by each reader. The result is a copy."""
    for coeff in jet:
        if coeff.terms:
            coeff.rows()
    return [coeff.clone() for coeff in jet]


def _as_tensors(jet: Sequence[Symbol]) -> Any:
    return jet
