"""``explain``: which engine a loop of calls settles on, and what keeps it from a quicker one."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from lightning_inputgrad._utils.graph import recording_graphs
from lightning_inputgrad.ops._arguments import Names, check_function, parse_wanted_or_order
from lightning_inputgrad.ops._costs import cost_of, cost_of_derivatives
from lightning_inputgrad.ops._dispatch import CALLS_BEFORE_LOOP, Call, Function
from lightning_inputgrad.ops._history import History
from lightning_inputgrad.ops._points import Inputs, Points
from lightning_inputgrad.ops._protocol import Engine
from lightning_inputgrad.ops._reverse.autograd import ReversePass
from lightning_inputgrad.ops._surroundings import public_operator
from lightning_inputgrad.ops._unchanged import Unchanged

# A function that has followed no script after this many calls is recorded in every call.
_MOST_CALLS = 6
_ENGINES = {"kernel": "the compiled kernel", "replay": "a replay in torch operations", "autograd": "nested autograd"}


class Explanation(NamedTuple):
    """``reason`` says why no quicker engine runs, and names the line of ``fn`` where there is one."""

    engine: Literal["kernel", "replay", "autograd"]
    reason: str

    def __str__(self) -> str:
        return f"A loop of these calls runs on {_ENGINES[self.engine]}. {self.reason}."


@public_operator
def explain(
    fn: Function,
    x: Inputs,
    wanted: int | Iterable[Sequence[int | str]] = 2,
    names: Names = None,
    *,
    point_dims: int = 1,
) -> Explanation:
    """Tell which engine a loop of such calls settles on. It runs ``fn``, and leaves no trace in later calls.

    Args:
        fn: A function or module.
        x: Typical points, ``(..., D)``, or a tuple of such tensors for ``fn(*x)``. Their number matters.
        wanted: The derivatives, as for ``partials``. An int stands for that order by each column, and 2 for the call
            of ``derivatives`` or ``laplacian``.
        names: A letter or a word for each column of ``x``.
        point_dims: How many trailing axes of ``x`` make one point.

    Returns:
        ``.engine``, which is ``"kernel"``, ``"replay"`` or ``"autograd"``, and ``.reason``. ``str()`` gives a sentence.

    Examples:
        >>> explain(lambda p: p.cummax(1).values, torch.rand(1000, 2)).engine
        'autograd'
    """
    check_function(fn)
    points = Points(x, point_dims)
    named = parse_wanted_or_order(wanted, names, points.width)
    columns = range(points.width)
    indices = tuple((column,) * named for column in columns) if isinstance(named, int) else named

    def operator(engine: Engine) -> object:
        return engine.derivatives(columns) if named == 2 else engine.partials(indices)

    cost = cost_of_derivatives(len(columns), len(columns)) if named == 2 else cost_of(indices)
    history = History(calls=CALLS_BEFORE_LOOP)
    with recording_graphs(), Unchanged(fn, points.tensors[0].device):
        matrix = points.matrix(points.tensors)
        for _ in range(_MOST_CALLS):
            call = Call(fn, points, cost, None, fused=False, history=history)
            if not call.tries_forward(matrix) or call.forward(fn, matrix, operator) is None:
                call.reverse(ReversePass, points.call, matrix, operator)  # a mistake in `fn` raises as in the loop
                break
            if not history.scripts.misses:
                break
    return Explanation(call.engine, call.reason or "No engine is quicker")
