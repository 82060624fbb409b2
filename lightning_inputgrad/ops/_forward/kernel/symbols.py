"""Writing down the operations of ``tiles.cpp``, by arithmetic on symbols that stand in for tensors."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple


class Code(IntEnum):
    """What an operation does. ``x`` and ``y`` are the factors of its first term."""

    BROADCAST = 0  # a vector of constants, the same for each point
    PACK = 1  # a matrix of `width` by `inner_width`, for MATMUL
    LOAD = 2  # the tile's part of a tensor
    LOAD_GRADIENT = 3
    STORE = 4  # x, into the tile's part of a tensor
    CHECK = 5  # notes whether x is finite
    PRODUCTS = 6  # the number plus the terms, each of which has two factors
    DIVIDE = 7  # x / y
    REPEAT = 8  # the single row x, `width` times
    SUM = 9  # of the `width` rows of x
    MATMUL = 10  # the packed y times x, plus the tensor if there is one
    OUTER = 11  # adds the outer products of the terms' factors to the result, summed over the points
    EXP = 12
    TANH = 13
    SIGMOID = 14
    ERF = 15
    SOFTPLUS = 16  # the number is the threshold
    SOFTPLUS_SLOPE = 17
    SINE_AND_COSINE = 18  # one after the other
    HAND_IN_ROWS = 19  # adds x to a tensor, summed over the lanes
    HAND_IN_MATRIX = 20  # adds the result of OUTER to a tensor


@dataclass(eq=False)
class Block:
    """Rows that are allocated together. One that ``lasts`` is not written anew for each tile."""

    size: int
    lasts: bool


class Rows(NamedTuple):
    block: Block
    start: int = 0


class Term(NamedTuple):
    """``weight * left * right``, of which the last or both may be missing."""

    weight: float
    left: Rows | None = None
    right: Rows | None = None


class View(NamedTuple):
    """Entry ``(i, j)`` is at ``offset + i * stride + j * step`` in the call's tensor of that number."""

    tensor: int = -1
    offset: int = 0
    stride: int = 0
    step: int = 1


class Operation(NamedTuple):
    code: Code
    width: int
    result: Rows | None
    terms: Sequence[Term] = ()
    view: View = View()
    inner_width: int = 0
    number: float = 0

    @property
    def reads(self) -> list[Block]:
        return [rows.block for term in self.terms for rows in term[1:] if rows is not None]


@dataclass
class Writer:
    """Collects operations by stage. What is the same for all points is computed ``before`` the tiles."""

    before: list[Operation] = field(default_factory=list)
    each_tile: list[Operation] = field(default_factory=list)
    after: list[Operation] = field(default_factory=list)
    _ones: dict[int, Rows] = field(default_factory=dict)

    def compute(self, code: Code, width: int, terms: Sequence[Term] = (), size: int = 0, **fields: Any) -> Rows:
        """Add an operation with a new result, which has ``width`` rows unless a ``size`` is given."""
        lasts = code not in (Code.LOAD, Code.LOAD_GRADIENT) and _all_last(terms)
        result = Rows(Block(size or width, lasts))
        (self.before if lasts else self.each_tile).append(Operation(code, width, result, terms, **fields))
        return result

    def write_sum(self, result: Rows, width: int, terms: Sequence[Term]) -> None:
        constant = sum(term.weight for term in terms if term.left is None)
        products = [Term(weight, left, right or self._ones_of(width)) for weight, left, right in terms if left]
        stage = self.before if result.block.lasts and _all_last(terms) else self.each_tile
        stage.append(Operation(Code.PRODUCTS, width, result, products, number=constant))

    def _ones_of(self, width: int) -> Rows:
        if width not in self._ones:
            self._ones[width] = self.compute(Code.PRODUCTS, width, number=1)
        return self._ones[width]

    def symbol(self, code: Code, width: int, terms: Sequence[Term] = (), **fields: Any) -> "Symbol":
        return Symbol(self, width, [Term(1, self.compute(code, width, terms, **fields))])

    def constant(self, width: int, value: float) -> "Symbol":
        return Symbol(self, width, [Term(value)] if value else [])

    def joined(self, parts: Sequence["Symbol"]) -> "Symbol":
        width, terms = sum(part.width for part in parts), [term for part in parts for term in part.terms]
        if len(parts) == 1 or not terms:
            return Symbol(self, width, terms)
        block, start = Block(width, _all_last(terms)), 0
        for part in parts:
            self.write_sum(Rows(block, start), part.width, part.terms)
            start += part.width
        return Symbol(self, width, [Term(1, Rows(block))])


def _all_last(terms: Iterable[Term]) -> bool:
    return all(rows.block.lasts for term in terms for rows in term[1:] if rows is not None)


class Symbol:
    """A sum of products with ``width`` columns, which is computed only once it is needed as a factor.

    It has those methods of a tensor that the formulas in ``slopes`` and ``jets`` use. Without terms it is zero, and
    causes no work.
    """

    def __init__(self, writer: Writer, width: int, terms: list[Term]) -> None:
        self.writer, self.width, self.terms = writer, width, terms
        self._sine_and_cosine: Rows | None = None

    def rows(self) -> Rows:
        """Where it stands, computed."""
        if len(self.terms) != 1 or self.terms[0].weight != 1 or not self.terms[0].left or self.terms[0].right:
            result = Rows(Block(self.width, _all_last(self.terms)))
            self.writer.write_sum(result, self.width, self.terms)
            self.terms = [Term(1, result)]
        assert self.terms[0].left is not None
        return self.terms[0].left

    def columns(self, start: int, width: int) -> "Symbol":
        def moved(rows: Rows | None) -> Rows | None:
            return rows and rows._replace(start=rows.start + start)

        return Symbol(
            self.writer, width, [Term(weight, moved(left), moved(right)) for weight, left, right in self.terms]
        )

    def resized(self, width: int) -> "Symbol":
        """A single column is repeated, and columns are summed to a single one."""
        if width == self.width or not self.terms:
            return Symbol(self.writer, width, self.terms)
        code = Code.SUM if width == 1 else Code.REPEAT
        result = self.writer.compute(code, max(width, self.width), [Term(1, self.rows())], size=width)
        return Symbol(self.writer, width, [Term(1, result)])

    def clone(self) -> "Symbol":
        return self._with(self.terms)

    def _with(self, terms: list[Term]) -> "Symbol":
        return Symbol(self.writer, self.width, terms)

    def _as_factor(self) -> Term:
        if len(self.terms) > 1 or self.terms[0].right:
            self.rows()
        return self.terms[0]

    # --- Arithmetic ---

    def __add__(self, other: "Symbol") -> "Symbol":
        return self._with([*self.terms, *other.terms])

    def __sub__(self, other: "Symbol") -> "Symbol":
        return self + -other

    def __neg__(self) -> "Symbol":
        return self * -1

    def __mul__(self, other: "Symbol | float") -> "Symbol":
        if not isinstance(other, Symbol):
            return self._with([term._replace(weight=term.weight * other) for term in self.terms])
        if not self.terms or not other.terms:
            return self._with([])
        first, second = self._as_factor(), other._as_factor()
        return self._with([Term(first.weight * second.weight, *filter(None, (first.left, second.left)))])

    __rmul__ = __mul__

    def __truediv__(self, other: "Symbol") -> "Symbol":
        if not self.terms:
            return self._with([])
        return self.writer.symbol(Code.DIVIDE, self.width, [Term(1, self.rows(), other.rows())])

    def __pow__(self, exponent: int) -> "Symbol":
        return self.new_full((), 1) if exponent == 0 else self * self ** (exponent - 1)

    def add(self, other: "Symbol", alpha: float = 1) -> "Symbol":
        return self + other * alpha

    def addcmul(self, left: "Symbol", right: "Symbol", value: float = 1) -> "Symbol":
        return self + left * right * value

    def copy_(self, other: "Symbol") -> "Symbol":
        self.terms, self._sine_and_cosine = other.terms, None
        return self

    def add_(self, other: "Symbol", alpha: float = 1) -> "Symbol":
        return self.copy_(self.add(other, alpha))

    def mul_(self, other: "Symbol") -> "Symbol":
        return self.copy_(self * other)

    def addcmul_(self, left: "Symbol", right: "Symbol", value: float = 1) -> "Symbol":
        return self.copy_(self.addcmul(left, right, value))

    def new_full(self, shape: tuple, value: float) -> "Symbol":
        return self.writer.constant(self.width, value)

    def expand_as(self, other: "Symbol") -> "Symbol":
        return self

    # --- Functions ---

    def _apply(self, code: Code) -> "Symbol":
        return self.writer.symbol(code, self.width, [Term(1, self.rows())])

    def exp(self) -> "Symbol":
        return self._apply(Code.EXP)

    def exp_(self) -> "Symbol":
        return self.copy_(self.exp())

    def erf_(self) -> "Symbol":
        return self.copy_(self._apply(Code.ERF))

    def tanh(self) -> "Symbol":
        return self._apply(Code.TANH)

    def sigmoid(self) -> "Symbol":
        return self._apply(Code.SIGMOID)

    def softplus_and_slope(self, beta: float, threshold: float) -> tuple["Symbol", "Symbol"]:
        terms, codes = [Term(1, (self * beta).rows())], (Code.SOFTPLUS, Code.SOFTPLUS_SLOPE)
        value, slope = (self.writer.symbol(code, self.width, terms, number=threshold) for code in codes)
        return value * (1 / beta), slope

    def sin(self) -> "Symbol":
        if self._sine_and_cosine is None:
            terms = [Term(1, self.rows())]
            self._sine_and_cosine = self.writer.compute(Code.SINE_AND_COSINE, self.width, terms, size=2 * self.width)
        return self._with([Term(1, self._sine_and_cosine)])

    def cos(self) -> "Symbol":
        return self.sin().columns(self.width, self.width)


# --- The structures of `tiles.cpp` ---

_WORKSPACE, _KEPT = 1, 2


class _Place(ctypes.Structure):
    _fields_ = (("area", ctypes.c_int32), ("row", ctypes.c_int32))


class _Term(ctypes.Structure):
    _fields_ = (("weight", ctypes.c_double), ("left", _Place), ("right", _Place))


class _Operation(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("code", "width", "inner_width")),
        ("result", _Place),
        *((name, ctypes.c_int32) for name in (*View._fields, "term_count")),
        ("number", ctypes.c_double),
        ("terms", ctypes.POINTER(_Term)),
    )


class _Stage(ctypes.Structure):
    _fields_ = (("operations", ctypes.POINTER(_Operation)), ("count", ctypes.c_int64))


class Plan(ctypes.Structure):
    _fields_ = (
        *((name, _Stage) for name in ("before", "each_tile", "after")),
        *((name, ctypes.c_int64) for name in ("workspace_rows", "kept_rows")),
    )
    # Roughly the vector operations that a tile takes.
    work: int


def needed(operations: Sequence[Operation], blocks: set[Block]) -> list[Operation]:
    """Those that write to a tensor or lead to ``blocks``. What they read is added to that set."""
    found = []
    for operation in reversed(operations):
        if operation.result is None or operation.result.block in blocks:
            blocks.update(operation.reads)
            found.append(operation)
    return found[::-1]


def assembled(writer: Writer, kept: Sequence[Block]) -> Plan:
    """The ``kept`` blocks have a place for each tile. The others share the workspace, and reuse it if they can."""
    blocks = set(kept)
    after, each_tile, before = (needed(stage, blocks) for stage in (writer.after, writer.each_tile, writer.before))
    places: dict[Block, tuple[int, int]] = {}
    kept_rows = workspace_rows = 0
    for block in kept:
        places[block], kept_rows = (_KEPT, kept_rows), kept_rows + block.size
    last_reader = {block: position for position, operation in enumerate(each_tile) for block in operation.reads}
    free: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for position, operation in enumerate([*before, *each_tile], -len(before)):
        if operation.result is not None and (block := operation.result.block) not in places:
            if free[block.size]:
                places[block] = free[block.size].pop()
            else:
                places[block], workspace_rows = (_WORKSPACE, workspace_rows), workspace_rows + block.size
        for block in dict.fromkeys(operation.reads):
            if not block.lasts and last_reader[block] == position and places[block][0] == _WORKSPACE:
                free[block.size].append(places[block])

    def place(rows: Rows | None) -> _Place:
        return _Place() if rows is None else _Place(places[rows.block][0], places[rows.block][1] + rows.start)

    def encoded(operation: Operation) -> _Operation:
        code, width, result, terms, view, inner_width, number = operation
        array = (_Term * len(terms))(*(_Term(weight, place(left), place(right)) for weight, left, right in terms))
        return _Operation(code, width, inner_width, place(result), *view, len(terms), number, array)

    stages = (
        _Stage((_Operation * len(stage))(*map(encoded, stage)), len(stage)) for stage in (before, each_tile, after)
    )
    plan = Plan(*stages, workspace_rows, kept_rows)
    plan.work = sum(step.width * max(step.inner_width, 1) * max(len(step.terms), 1) for step in each_tile)
    return plan
