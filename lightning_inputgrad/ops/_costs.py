"""What each engine would take for a call, estimated from shapes alone, so that a program repeats bit for bit.

The prices for a CPU are fitted by hand to the timings of ``benchmarks/engines.py`` and ``benchmarks/networks.py``. A
wrong estimate costs time, and never changes a result.
"""

from functools import lru_cache
from typing import NamedTuple

from lightning_inputgrad.ops import _accelerator_costs
from lightning_inputgrad.ops._arguments import Indices
from lightning_inputgrad.ops._forward.coefficients import closure
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.replay import chunks_of
from lightning_inputgrad.ops._reverse.autograd import backward_passes

HIGHEST_FORWARD_ORDER = 4


class _Prices(NamedTuple):
    """What an engine pays on a CPU, in multiply-adds. ``benchmarks/engines.py`` times the close calls."""

    # For each number that a step writes, in each pass or coefficient.
    entry: float
    # For each step, whatever its size: once, and in each pass or coefficient.
    step: float
    step_in_pass: float
    # For each weight of a layer, whatever the number of points: once, and in each pass.
    weight: float = 0
    weight_in_pass: float = 0


_AUTOGRAD = _Prices(entry=40, step=800_000, step_in_pass=550_000, weight_in_pass=14)
_KERNEL = _Prices(entry=12, step=1_100_000, step_in_pass=20_000, weight=100)
_REPLAY = _Prices(entry=40, step=3_800_000, step_in_pass=25_000, weight=15)
# What each step costs on top in a call that follows no script: on the tape, and in the kernel's lowering.
_TAPE_STEP = 4_200_000
_LOWERING_STEP = 4_000_000
# What a replay pays on top for each number whose slopes are not written out.
_SLOPES_BY_AUTOGRAD = 75
# What the forward path pays for a call of any size.
_FORWARD_CALL = 3_000_000
# What it pays for each entry that autograd reads from `taylor`'s table.
_TABLE_ENTRY = 4_000_000
# The forward path needs far less memory. So from these sizes of autograd's graph on, its work counts more. That is
# fair to the time too, since a graph of that size is laid into fresh pages in each call.
_LARGE_GRAPH_BYTES = 2**25
_LARGE_GRAPH_FACTOR = 1.1
_HUGE_GRAPH_BYTES = 2**28
_HUGE_GRAPH_FACTOR = 1.5


class Cost(NamedTuple):
    """The work of a call, in passes through ``fn``."""

    order: int
    coeffs: int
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


def cost_of_derivatives(slopes: int, summed: int) -> Cost:
    """That of a Laplacian over ``summed`` directions, with that many ``slopes`` beside it."""
    return Cost(order=2, coeffs=slopes + 2, backward_passes=1 + 2 * summed)


class Estimate(NamedTuple):
    """Compares the forward path with autograd. ``is_followed`` says that a script saves the tape."""

    program: Program
    cost: Cost
    points: int
    trains: bool
    is_followed: bool
    is_fused: bool

    def kernel_pays(self, handicap: int = 1) -> bool:
        recording = 0 if self.is_followed else (_TAPE_STEP + _LOWERING_STEP) * self.program.size.steps
        return self._forward_work(_KERNEL, self.points * handicap) + recording < self._autograd_work()

    def replay_pays(self) -> bool:
        if self.program.device.type != "cpu":
            return self._replay_pays_on_accelerator()
        recording = 0 if self.is_followed else _TAPE_STEP * self.program.size.steps
        slopes = _SLOPES_BY_AUTOGRAD * self.program.autograd_entries * self.points / self.program.points
        return self._forward_work(_REPLAY, self.points) + recording + slopes < self._autograd_work()

    @property
    def chunks(self) -> int:
        return len(chunks_of(self.program, self.cost.coeffs, self.points, are_large=self.trains))

    def _replay_pays_on_accelerator(self) -> bool:
        program = self.program
        # Only the replay can be fused. And it needs far less memory, which matters more than speed on a full card.
        if self.is_fused or 2 * self._graph_bytes > _accelerator_costs.memory_bytes(program.device):
            return True
        replay = _accelerator_costs.replay_seconds(
            program, self.cost.coeffs, self.points, self.trains, self.chunks, self.is_followed
        )
        return replay < _accelerator_costs.autograd_seconds(program, self._autograd_passes, self.points, self.trains)

    @property
    def _graph_bytes(self) -> int:
        return self._autograd_passes * self.points * self.program.size.entries * self.program.dtype.itemsize

    @property
    def _autograd_passes(self) -> int:
        return 1 + self.cost.backward_passes * (self.program.size.outputs if self.cost.per_output else 1)

    def _forward_work(self, prices: _Prices, points: int) -> float:
        table_entries = 0 if self.cost.joins_members else self.cost.coeffs
        return _FORWARD_CALL + _TABLE_ENTRY * table_entries + _work(prices, self.program, self.cost.coeffs, points)

    def _autograd_work(self) -> float:
        work = _work(_AUTOGRAD, self.program, self._autograd_passes, self.points)
        if self._graph_bytes >= _HUGE_GRAPH_BYTES and not self.trains:
            return work * _HUGE_GRAPH_FACTOR
        return work * _LARGE_GRAPH_FACTOR if self._graph_bytes >= _LARGE_GRAPH_BYTES else work


def _work(prices: _Prices, program: Program, passes: int, points: int) -> float:
    multiply_adds, entries, steps, *_ = program.size
    for_points = points * (multiply_adds + prices.entry * entries)
    in_pass = for_points + prices.step_in_pass * steps + prices.weight_in_pass * multiply_adds
    return prices.step * steps + prices.weight * multiply_adds + passes * in_pass
