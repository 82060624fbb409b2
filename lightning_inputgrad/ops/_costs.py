"""What each engine would take for a call, estimated from shapes alone."""

from functools import lru_cache
from typing import NamedTuple

from lightning_inputgrad.ops._arguments import Indices
from lightning_inputgrad.ops._forward.kernel import trace
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.streams import closure
from lightning_inputgrad.ops._reverse.autograd import backward_passes

HIGHEST_FORWARD_ORDER = 4
# Wider layers belong to torch's own products, whose blocks fit the caches of each CPU.
_WIDEST_IN_KERNEL = 256


class _Prices(NamedTuple):
    """What an engine pays, in multiply-adds of a matrix product. ``benchmarks/engines.py`` checks the choices."""

    # For each number that a step writes, in each pass or stream.
    entry: float
    # For each step, whatever its size: once, and in each pass or stream.
    step: float
    step_in_pass: float
    # For each weight of a layer, whatever the number of points: once, and in each pass.
    weight: float = 0
    weight_in_pass: float = 0


_AUTOGRAD = _Prices(40, 800_000, 550_000, weight_in_pass=14)
_KERNEL = _Prices(12, 1_100_000, 20_000, weight=100)
_TRACED_REPLAY = _Prices(40, 3_800_000, 25_000, weight=15)
_TAPED_REPLAY = _Prices(40, 8_000_000, 30_000, weight=45)
# What a replay pays on top for each number whose slopes are not written out.
_SLOPES_BY_AUTOGRAD = 75
# What the forward path pays for a call of any size, and for each entry that autograd reads from `taylor`'s table.
_FORWARD_CALL, _TABLE_ENTRY = 3_000_000, 4_000_000
# The forward path needs far less memory. So from these sizes of autograd's graph on, its work counts more. That is
# fair to the time too, since a graph of that size is laid into fresh pages in each call.
_LARGE_GRAPH_BYTES, _LARGE_GRAPH_FACTOR = 2**25, 1.1
_HUGE_GRAPH_BYTES, _HUGE_GRAPH_FACTOR = 2**28, 1.5


class Cost(NamedTuple):
    """The work of a call, in passes through ``fn``."""

    order: int
    streams: int
    # Autograd runs `fn` once, and then this many passes for each output column, or for all if not `per_output`.
    backward_passes: int
    per_output: bool = True
    # Whether the tensors that `fn` returns count as the columns of one.
    joins_members: bool = True
    # Why the forward path is out of the question.
    obstacle: str | None = None


@lru_cache(256)
def cost_of(indices: Indices) -> Cost:
    # Each level of nesting doubles the graph that autograd walks.
    passes = sum(2 ** len(prefix) for prefix, _ in backward_passes(indices))
    order = max(map(len, indices))
    if not 0 < order <= HIGHEST_FORWARD_ORDER:
        return Cost(order, 0, passes, obstacle=f"Only orders from 1 to {HIGHEST_FORWARD_ORDER} are carried forward")
    return Cost(order, len(closure(indices)), passes)


def _forward_work(prices: _Prices, program: Program, cost: Cost, points: int) -> float:
    table_entries = 0 if cost.joins_members else cost.streams
    return _FORWARD_CALL + _TABLE_ENTRY * table_entries + _work(prices, program, cost.streams, points)


def kernel_pays(program: Program, cost: Cost, points: int, autograd: float) -> bool:
    fits = isinstance(program, trace.TracedProgram) and program.size.widest <= _WIDEST_IN_KERNEL
    return fits and _forward_work(_KERNEL, program, cost, points) < autograd


def replay_pays(program: Program, cost: Cost, points: int, autograd: float) -> bool:
    prices = _TRACED_REPLAY if isinstance(program, trace.TracedProgram) else _TAPED_REPLAY
    slopes = _SLOPES_BY_AUTOGRAD * program.autograd_entries
    return _forward_work(prices, program, cost, points) + slopes < autograd


def autograd_work(program: Program, cost: Cost, points: int, trains: bool) -> float:
    passes = 1 + cost.backward_passes * (program.size.outputs if cost.per_output else 1)
    work = _work(_AUTOGRAD, program, passes, points)
    graph_bytes = passes * points * program.size.entries * program.dtype.itemsize
    if graph_bytes >= _HUGE_GRAPH_BYTES and not trains:
        return work * _HUGE_GRAPH_FACTOR
    return work * _LARGE_GRAPH_FACTOR if graph_bytes >= _LARGE_GRAPH_BYTES else work


def _work(prices: _Prices, program: Program, passes: int, points: int) -> float:
    multiply_adds, entries, steps, *_ = program.size
    for_points = points * (multiply_adds + prices.entry * entries)
    in_pass = for_points + prices.step_in_pass * steps + prices.weight_in_pass * multiply_adds
    return prices.step * steps + prices.weight * multiply_adds + passes * in_pass
