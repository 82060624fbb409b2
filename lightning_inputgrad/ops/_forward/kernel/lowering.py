"""Turns a program into one that treats each point as a flat list of columns, which is all that the kernel knows.

Views, slices, transposes and joins cost the kernel nothing, because they are carried out here, on labels. Each entry of
a tensor gets a label that names its point and the column that holds its value. For ``x[:, [1, 0]].sin()``::

    input            entry 0 with columns 0 and 1, so x has the labels [0, 1]
    x[:, [1, 0]]     the step's own function turns those into [1, 0]
    sin              needs its operand in order: entry 1 mixes columns 1 and 0, and entry 2 is their sine

The labels also show whether a step would combine two points, or treat them differently. The kernel refuses both.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_inputgrad._utils.containers import Recent
from lightning_inputgrad.ops._forward import steps
from lightning_inputgrad.ops._forward.coefficients import VALUE_ONLY
from lightning_inputgrad.ops._forward.kernel import functions
from lightning_inputgrad.ops._forward.program import Program, Value
from lightning_inputgrad.ops._protocol import Unsupported

# A label is `point * _POINT + column`. Points count from 1, and 0 stands for a value that all points share.
_POINT = 2**32
# Larger layers belong to torch's own products, whose blocks fit the caches of each CPU.
_LARGEST_MATRIX = 256 * 256
# Beyond these, the jets of a tile leave the cache, or planning takes seconds.
_WIDEST = 1024
_MOST_ENTRIES = 2000
_MOST_PLANS = 16


class Entry(NamedTuple):
    """One matrix with a row for each point and ``width`` columns. Its slot is its position in the list.

    ============  ==========================================  ==========================================
    kind          what it is                                  option
    ============  ==========================================  ==========================================
    per point     the input, or a constant for each point     its number among the program's sources
    shared        a constant for all points                   the same
    matrix        a layer's weight                            the same
    linear        rows times a matrix, plus a bias            whether the matrix is transposed
    pointwise     a function of each column                   its derivatives
    plain         a function that autograd does not follow    the function and its first arguments
    add           a sum                                       the factor of the second operand
    multiply      a product
    divide        a quotient by something without gradient
    slice         neighbouring columns                        the first of them
    join          its operands side by side
    mix           sums of columns                             for each column, those that it adds up
    ============  ==========================================  ==========================================
    """

    kind: str
    width: int
    reads: tuple[int, ...] = ()
    option: Any = None


class FlatProgram:
    """The same object serves all programs with these entries, whatever their number of points, and keeps their plans.

    ``checked`` are the slots in which an infinity could escape the results, and yet reach the weights on the way back.
    """

    def __init__(
        self, entries: tuple[Entry, ...], outputs: tuple[int, ...], checked: frozenset[int], sources: int
    ) -> None:
        self.entries = entries
        self.outputs = outputs
        self.checked = checked
        self.sources = sources
        self.plans = Recent(_MOST_PLANS)


_flat_program = lru_cache(64)(FlatProgram)


def lowered(program: Program) -> FlatProgram | str:
    """The flat program, or the reason why there is none."""
    return program.memo.get(lowered, lambda: _Lowering(program).result())


def _require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def _is_cast(step: steps.Step) -> bool:
    return type(step) is steps.Plain and functions.name_of(step.function) == "to"


class _Lowering:
    """Goes through a program once. Each step gets labels from those of its operands, and may add entries."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._points_in_row = program.points // program.rows
        self._numbers = {source.slot: number for number, source in enumerate(program.sources)}
        self._entries: list[Entry] = []
        # The columns of all entries are numbered through. These are the first of each entry, and the end.
        self._starts = [0]
        self._slots: dict[Entry, int] = {}
        # For each value of the program, the labels of one row, with a first axis in place of the coefficients.
        self._labels: dict[int, np.ndarray] = {}
        self._checked: set[int] = set()

    def result(self) -> FlatProgram | str:
        program = self._program
        slot = 0
        try:
            self._labels_of(0)
            for step, reads, slot in program.instructions:
                self._labels[slot] = self._lower(step, reads, program.values[slot])
                if slot in program.partly_read:
                    self._checked.update(self._owners(self._labels[slot] % _POINT).flat)
            outputs = [self._select(self._by_point(self._labels[output.slot])[0][0]) for output in program.outputs]
        except Unsupported as error:
            return f"The kernel does not take {program.origins.get(slot, 'this function')}: {error}"
        return _flat_program(
            tuple(self._entries), tuple(outputs), frozenset(map(int, self._checked)), len(self._numbers)
        )

    # --- Steps ---

    def _lower(self, step: steps.Step, reads: tuple[int, ...], result: Value) -> np.ndarray:
        # Positions, and masks that are cast to numbers, are exact in any dtype.
        is_from_mask = len(reads) == 1 and self._program.values[reads[0]].dtype is torch.bool
        is_exact = isinstance(step, (steps.Extreme, steps.Rearrange)) or (is_from_mask and _is_cast(step))
        _require(result.dtype in (self._program.dtype, torch.bool) or is_exact, f"it computes in {result.dtype}")
        if isinstance(step, steps.Linear):
            return self._layer(self._labels_of(reads[0]), reads[1], step.is_transposed, *reads[2:])
        if isinstance(step, steps.MatrixProduct):
            return self._matrix_product(*reads)
        operands = list(map(self._labels_of, reads))
        match step:
            case steps.Rearrange() | steps.Join():
                return step.forward(steps.Setting(VALUE_ONLY), list(map(torch.from_numpy, operands))).numpy()
            case steps.Lift():
                return operands[0]
            case steps.Sum():
                return _reduced(operands[0], step.axes, self._sum)
            case steps.Extreme():
                option: tuple = functions.extreme, step.name
                return _reduced(
                    operands[0], step.axes, lambda rows: self._apply("plain", option, *np.moveaxis(rows, -1, 0))
                )
            case steps.Add():
                return self._apply("add", step.alpha, *operands)
            case steps.Multiply():
                return self._apply("multiply", None, *operands)
            case steps.Divide():
                return self._apply("divide", None, *operands)
            case steps.Where():
                # An infinity in the other branch gives NaN here, and so leaves the call to autograd.
                mask, first, second = operands
                others = self._apply("plain", (functions.is_equal, 0), mask)
                parts = self._apply("multiply", None, first, mask), self._apply("multiply", None, second, others)
                return self._apply("add", 1, *parts)
            case steps.Take():
                index, source = operands
                _require(
                    all(
                        a == b
                        for axis, (a, b) in enumerate(zip(index.shape, source.shape, strict=True))
                        if axis != step.axis
                    ),
                    "its index is narrower than its source",
                )
                masks = [self._apply("plain", (functions.is_equal, at), index) for at in range(source.shape[step.axis])]
                return self._sum(
                    self._apply("multiply", None, np.swapaxes(source[..., None], step.axis, -1), np.stack(masks, -1))
                )
            case steps.Pointwise():
                _require(functions.has_derivatives(step.derivatives), "it has no formula for this function")
                return self._apply("pointwise", step.derivatives, *operands)
            case steps.Plain():
                option = functions.value_of, step.function, result.dtype is torch.bool
                _require(functions.has_value(option, len(operands)), "it has no formula for this function")
                return self._apply("plain", option, *operands)
        raise Unsupported("it has no such step")

    def _apply(self, kind: str, option: Any, *operands: np.ndarray) -> np.ndarray:
        """An entry that works column by column, on operands that are broadcast against each other."""
        patterns, place = self._by_point(*(labels[..., None] for labels in np.broadcast_arrays(*operands)))
        slot = self._add(Entry(kind, len(patterns[0]), tuple(map(self._select, patterns)), option))
        return place(self._columns(slot))[..., 0]

    def _sum(self, labels: np.ndarray) -> np.ndarray:
        """Over the last axis."""
        (pattern,), place = self._by_point(labels)
        return place(self._columns(self._mix(pattern)))[..., 0]

    def _layer(self, rows: np.ndarray, matrix: int, is_transposed: bool, bias: int | None = None) -> np.ndarray:
        """Multiplies along the last axis of ``rows``. A point may have several such rows."""
        size = math.prod(self._program.values[matrix].shape)
        _require(size <= _LARGEST_MATRIX, "its layer is so wide that torch's matrix product is quicker")
        width = size // rows.shape[-1]
        weights = [self._add(Entry("matrix", width, (), self._numbers[matrix]))]
        weights += [] if bias is None else [self._add(Entry("shared", width, (), self._numbers[bias]))]
        (pattern,), place = self._by_point(rows)
        slots = [self._add(Entry("linear", width, (self._select(row), *weights), is_transposed)) for row in pattern]
        return place(np.concatenate(list(map(self._columns, slots))))

    def _matrix_product(self, left: int, right: int) -> np.ndarray:
        def is_weight(slot: int) -> bool:
            value = self._program.values[slot]
            return slot in self._numbers and value.axis is None and math.prod(value.shape[:-2]) == 1

        if is_weight(right):
            return self._layer(self._labels_of(left), right, is_transposed=False)
        columns = self._labels_of(right).swapaxes(-1, -2)
        if is_weight(left):
            return self._layer(columns, left, is_transposed=True).swapaxes(-1, -2)
        return self._sum(self._apply("multiply", None, self._labels_of(left)[..., None, :], columns[..., None, :, :]))

    # --- Labels ---

    def _labels_of(self, slot: int) -> np.ndarray:
        if slot not in self._labels:
            self._labels[slot] = self._source(self._program.values[slot])[None]
        return self._labels[slot]

    def _source(self, value: Value) -> np.ndarray:
        _require(
            not value.dtype.is_complex and value.batch_repeats == 1, "it has complex numbers, or rows in another order"
        )
        number = self._numbers[value.slot]
        if value.axis is None:
            return self._columns(self._add(Entry("shared", math.prod(value.shape), (), number))).reshape(value.shape)
        shape = list(value.shape)
        shape.insert(0, shape.pop(value.axis) // self._program.rows)
        width, rest = divmod(math.prod(shape), self._points_in_row)
        _require(not rest, "it has a constant that several points share")
        columns = self._columns(self._add(Entry("per point", width, (), number)))
        labels = np.arange(1, self._points_in_row + 1)[:, None] * _POINT + columns
        return np.moveaxis(labels.reshape(shape), 0, value.axis)

    def _by_point(self, *operands: np.ndarray) -> tuple[list[np.ndarray], Callable[[np.ndarray], np.ndarray]]:
        """For operands of one shape, whose last axis a step works along.

        Returns:
            For each operand, the columns of the vectors of one point, as a matrix. And a function that takes the
            columns of that point's results, and gives the labels of all results.
        """
        *leading, length = operands[0].shape
        points, columns = np.divmod(np.stack(operands).reshape(len(operands), -1, length), _POINT)
        owners = points.max((0, 2))
        _require(((points == owners[:, None]) | (points == 0)).all(), "it combines several points")
        groups = self._points_in_row if owners.any() else 1
        order = np.argsort(owners, kind="stable")
        is_even = (np.bincount(owners)[-groups:] * groups == len(owners)).all()
        _require(is_even, "it treats the points differently")
        patterns = columns[:, order].reshape(len(operands), groups, -1, length)
        _require((patterns == patterns[:, :1]).all(), "it treats the points differently")

        def place(results: np.ndarray) -> np.ndarray:
            labels = np.empty((len(owners), results.size * groups // len(owners)), dtype=np.int64)
            labels[order] = np.tile(results, groups).reshape(labels.shape)
            return (labels + owners[:, None] * _POINT).reshape(*leading, -1)

        return list(patterns[:, 0]), place

    # --- Entries ---

    def _add(self, entry: Entry) -> int:
        if entry not in self._slots:
            _require(entry.width <= _WIDEST and len(self._entries) < _MOST_ENTRIES, "a point has too many numbers")
            self._slots[entry] = len(self._entries)
            self._entries.append(entry)
            self._starts.append(self._starts[-1] + entry.width)
        return self._slots[entry]

    def _columns(self, slot: int) -> np.ndarray:
        return np.arange(self._starts[slot], self._starts[slot + 1])

    def _owners(self, columns: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, columns, side="right") - 1

    def _select(self, pattern: np.ndarray) -> int:
        """The slot of an entry with these columns."""
        columns = pattern.ravel()
        owners = self._owners(columns)
        ends = np.flatnonzero(np.diff(owners)) + 1
        if 0 < len(ends) < len(set(owners.tolist())):
            return self._join(list(map(self._select, np.split(columns, ends))))
        if len(ends) or (np.diff(columns) != 1).any():
            return self._mix(columns[:, None])
        slot = int(owners[0])
        if len(columns) == self._entries[slot].width:
            return slot
        return self._add(Entry("slice", len(columns), (slot,), int(columns[0]) - self._starts[slot]))

    def _mix(self, groups: np.ndarray) -> int:
        """The slot of an entry that has the sum of each row of ``groups``."""
        owners = self._owners(groups)
        slots, positions = np.unique(owners, return_inverse=True)
        offsets = np.cumsum([0, *(self._entries[slot].width for slot in slots)])
        local = groups - np.array(self._starts)[owners] + offsets[positions.reshape(groups.shape)]
        return self._add(Entry("mix", len(groups), (self._join(slots.tolist()),), tuple(map(tuple, local.tolist()))))

    def _join(self, slots: Sequence[int]) -> int:
        width = sum(self._entries[slot].width for slot in slots)
        return slots[0] if len(slots) == 1 else self._add(Entry("join", width, tuple(slots)))


def _reduced(labels: np.ndarray, axes: list[int], reduce_last_axis: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    shape = [1 if axis in axes else length for axis, length in enumerate(labels.shape)]
    rows = np.moveaxis(labels, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return reduce_last_axis(rows).reshape(shape)
