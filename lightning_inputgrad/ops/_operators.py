"""The operators on functions of rows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_inputgrad.ops._checks import Dims, check_probes, check_rows, parse_dims, parse_wanted
from lightning_inputgrad.ops._engines import Cost, RowFunction, run
from lightning_inputgrad.ops._forward.streams import closure
from lightning_inputgrad.ops._protocol import Index
from lightning_inputgrad.ops._reverse.autograd import backward_passes

_HIGHEST_FORWARD_ORDER = 4
# The streams of a Hessian grow as the square of this.
_MOST_FORWARD_HESSIAN_COLUMNS = 4


class Derivatives(NamedTuple):
    """``value`` is ``(N, C)``, ``jacobian`` is ``(N, C, D)`` and ``laplacian`` is ``(N, C)``."""

    value: Tensor
    jacobian: Tensor
    laplacian: Tensor


@torch.compiler.disable
def derivatives(
    fn: RowFunction, x: Tensor, dims: Dims = None, *, create_graph: bool | None = None, fused: bool = False
) -> Derivatives:
    """``.value``, ``.jacobian`` and ``.laplacian`` from one pass. ``dims`` applies to the Laplacian only.

    Example:
        >>> u = derivatives(lambda p: p[:, :1] ** 3 * p[:, 1:], torch.tensor([[2.0, 5.0]]), dims=[0])
        >>> u.value.tolist(), u.jacobian.tolist(), u.laplacian.tolist()
        ([[40.0]], [[[60.0, 8.0]]], [[60.0]])
    """
    summed = parse_dims(dims, x)
    cost = Cost(x.shape[1], x.shape[1] + 2, 1 + 2 * len(summed))
    return Derivatives(*run(fn, x, lambda engine: engine.derivatives(summed), cost, create_graph, fused))


@torch.compiler.disable
def laplacian(
    fn: RowFunction,
    x: Tensor,
    dims: Dims = None,
    *,
    probes: int | None = None,
    create_graph: bool | None = None,
    fused: bool = False,
) -> Tensor:
    """The second derivatives of each output, summed over the input columns ``dims`` (default: all). ``(N, C)``.

    With ``probes``, it is an unbiased estimate from that many random sign vectors for each row.

    Example:
        >>> laplacian(lambda p: p.square().sum(1, keepdim=True), torch.ones(1, 3)).tolist()
        [[6.0]]
    """
    along = _directions(x, parse_dims(dims, x), probes)
    cost = Cost(len(along), len(along) + 2, 1 + 2 * len(along))
    total = run(fn, x, lambda engine: engine.laplacian(along), cost, create_graph, fused)
    return total if probes is None else _mean(total, probes)


@torch.compiler.disable
def jacobian(fn: RowFunction, x: Tensor, *, create_graph: bool | None = None, fused: bool = False) -> Tensor:
    """The derivative of each output by each input. ``(N, C, D)``.

    Example:
        >>> jacobian(torch.square, torch.tensor([[1.0, 2.0]])).tolist()
        [[[2.0, 0.0], [0.0, 4.0]]]
    """
    check_rows(x)
    cost = Cost(x.shape[1], x.shape[1] + 1, 1, is_first_order=True)
    return run(fn, x, lambda engine: engine.jacobian(), cost, create_graph, fused)


@torch.compiler.disable
def divergence(
    fn: RowFunction, x: Tensor, *, probes: int | None = None, create_graph: bool | None = None, fused: bool = False
) -> Tensor:
    """The trace of the Jacobian, for ``C == D``. ``(N,)``. ``probes`` is as for ``laplacian``.

    Example:
        >>> divergence(torch.square, torch.tensor([[1.0, 2.0]])).tolist()
        [6.0]
    """
    along = _directions(x, parse_dims(None, x), probes)
    cost = Cost(len(along), len(along) + 1, len(along), per_output=False, is_first_order=True)
    total = run(fn, x, lambda engine: engine.divergence(along), cost, create_graph, fused)
    return total if probes is None else _mean(total, probes)


@torch.compiler.disable
def hessian(fn: RowFunction, x: Tensor, *, create_graph: bool | None = None, fused: bool = False) -> Tensor:
    """All second derivatives of each output. ``(N, C, D, D)``.

    Example:
        >>> hessian(lambda p: p[:, :1] * p[:, 1:], torch.ones(1, 2)).tolist()
        [[[[0.0, 1.0], [1.0, 0.0]]]]
    """
    check_rows(x)
    width = x.shape[1]
    obstacle = "A Hessian of many columns has too many entries" if width > _MOST_FORWARD_HESSIAN_COLUMNS else None
    cost = Cost(width, (width + 1) * (width + 2) // 2, 1 + 2 * width, obstacle=obstacle)
    return run(fn, x, lambda engine: engine.hessian(), cost, create_graph, fused)


@torch.compiler.disable
def partials(
    fn: RowFunction,
    x: Tensor,
    wanted: Iterable[Sequence[int] | str],
    names: str | Sequence[str] | None = None,
    *,
    create_graph: bool | None = None,
    fused: bool = False,
) -> tuple[Tensor, ...]:
    """Derivatives of any order from one call: an ``(N, C)`` tensor for each entry of ``wanted``.

    An entry is a tuple of columns of ``x``, such as ``(0, 0, 1)``, or ``()`` for the value. With ``names``, which has a
    letter for each column, it is a string such as ``"xxt"`` or ``""``.

    Example:
        >>> u, u_t, u_xxx = partials(lambda p: p[:, :1] ** 3 * p[:, 1:], torch.ones(1, 2), ["", "t", "xxx"], "xt")
        >>> u.item(), u_t.item(), u_xxx.item()
        (1.0, 1.0, 6.0)
    """
    indices = parse_wanted(wanted, names, x)
    return run(fn, x, lambda engine: engine.partials(indices), _cost_of(indices), create_graph, fused)


def _cost_of(indices: tuple[Index, ...]) -> Cost:
    # Each level of nesting doubles the graph that autograd walks.
    passes = sum(2 ** len(prefix) for prefix, _ in backward_passes(indices))
    order = max(map(len, indices))
    if not 0 < order <= _HIGHEST_FORWARD_ORDER:
        return Cost(0, 0, passes, obstacle=f"Only orders from 1 to {_HIGHEST_FORWARD_ORDER} are carried forward")
    streams = len(closure(indices))
    return Cost(streams - 1, streams, passes, is_first_order=order == 1)


def _directions(x: Tensor, columns: list[int], probes: int | None) -> list[int] | Tensor:
    """The columns, or ``(probes, N, D)`` random signs in them. Drawn here, so that both engines get the same."""
    if probes is None:
        return columns
    check_probes(probes)
    with torch.inference_mode(False):
        signs = torch.empty(probes, *x.shape, dtype=x.dtype, device=x.device).bernoulli_().mul_(2).sub_(1)
        for column in set(range(x.shape[1])) - set(columns):
            signs.select(2, column).zero_()
    return signs


def _mean(total: Tensor, probes: int) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():  # `create_graph=True` holds under `no_grad` too
        return total / probes
