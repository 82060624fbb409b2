"""The instruction set of ``tiles.cpp``, and the layout of a plan in memory.

An operation reads and writes *rows*. A row holds one column of a matrix for all points of a tile.
"""

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import chain
from typing import NamedTuple


class Code(IntEnum):
    """What an operation does. ``x`` and ``y`` are the factors of its first term."""

    BROADCAST = 0  # a vector of constants, the same for each point
    PACK = auto()  # a matrix of `width` by `inner_width`, for MATMUL
    LOAD = auto()  # the tile's part of a tensor
    LOAD_GRADIENT = auto()
    STORE = auto()  # x, into the tile's part of a tensor
    CHECK = auto()  # notes whether x is finite
    CHECK_SIZE = auto()  # notes whether, in the first tile, the largest entry of x lies between zero and the number
    PRODUCTS = auto()  # the number plus the terms, each of which has two factors
    DIVIDE = auto()  # x / y
    MIX = auto()  # each row is the sum of one of the `groups` of rows of x
    MATMUL = auto()  # the packed y times x, plus the tensor if there is one
    OUTER = auto()  # adds the outer products of the terms' factors to the result, summed over the points
    GREATER = auto()  # 1 where x > y, and 0 elsewhere
    EQUAL = auto()
    FMOD = auto()
    ROUND = auto()
    SQRT = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    TANH = auto()
    ATAN = auto()
    SIGMOID = auto()
    ERF = auto()
    QUICK_ERF = auto()  # its error is small beside 1, which is all that GELU needs
    ERFC = auto()
    SOFTPLUS = auto()  # the number is the threshold
    SOFTPLUS_SLOPE = auto()
    SINE_AND_COSINE = auto()  # one after the other
    ACCUMULATE_ROWS = auto()  # adds x to a tensor, summed over the lanes
    ACCUMULATE_MATRIX = auto()  # adds the result of OUTER to a tensor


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
    groups: Sequence[Sequence[int]] = ()

    @property
    def reads(self) -> list[Block]:
        return [rows.block for term in self.terms for rows in term[1:] if rows is not None]


# --- The structures of `tiles.cpp` ---

_WORKSPACE = 1
_KEPT = 2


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
        ("groups", ctypes.POINTER(ctypes.c_int32)),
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


def assembled(stages: Sequence[Sequence[Operation]], kept: Sequence[Block]) -> Plan:
    """The ``kept`` blocks have a place for each tile. The others share the workspace, and reuse it if they can."""
    blocks = set(kept)
    after, each_tile, before = (needed(stage, blocks) for stage in reversed(stages))
    places: dict[Block, tuple[int, int]] = {}
    kept_rows = workspace_rows = 0
    for block in kept:
        places[block] = (_KEPT, kept_rows)
        kept_rows += block.size
    last_reader = {block: position for position, operation in enumerate(each_tile) for block in operation.reads}
    free: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for position, operation in enumerate([*before, *each_tile], -len(before)):
        if operation.result is not None and (block := operation.result.block) not in places:
            if free[block.size]:
                places[block] = free[block.size].pop()
            else:
                places[block] = (_WORKSPACE, workspace_rows)
                workspace_rows += block.size
        for block in dict.fromkeys(operation.reads):
            if not block.lasts and last_reader[block] == position and places[block][0] == _WORKSPACE:
                free[block.size].append(places[block])

    def place(rows: Rows | None) -> _Place:
        return _Place() if rows is None else _Place(places[rows.block][0], places[rows.block][1] + rows.start)

    def encoded(operation: Operation) -> _Operation:
        code, width, result, terms, view, inner_width, number, groups = operation
        array = (_Term * len(terms))(*(_Term(weight, place(left), place(right)) for weight, left, right in terms))
        # Each group is its length, followed by its rows.
        table = list(chain.from_iterable((len(group), *group) for group in groups))
        numbers = (ctypes.c_int32 * len(table))(*table)
        return _Operation(code, width, inner_width, place(result), *view, len(terms), number, array, numbers)

    encoded_stages = (
        _Stage((_Operation * len(stage))(*map(encoded, stage)), len(stage)) for stage in (before, each_tile, after)
    )
    plan = Plan(*encoded_stages, workspace_rows, kept_rows)
    plan.work = sum(step.width * max(step.inner_width, 1) * max(len(step.terms), 1) for step in each_tile)
    return plan
