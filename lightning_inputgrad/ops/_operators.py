"""The operators on functions of rows, and the choice between forward propagation and autograd."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._utils.graph import is_recording
from lightning_inputgrad.ops._checks import Dims, check_rows, parse_dims
from lightning_inputgrad.ops._forward.jets import Unsupported
from lightning_inputgrad.ops._forward.replay import propagate
from lightning_inputgrad.ops._forward.tape import Tape
from lightning_inputgrad.ops._reverse.autograd import ReversePass

_log = logging.getLogger("lightning_inputgrad.ops")

# Rows times passes. Below this, recording would add more than a tenth to a call that then falls back.
_LEAST_FORWARD_WORK = 6000

RowFunction = Callable[[Tensor], Tensor]


class Derivatives(NamedTuple):
    """``value`` is ``(N, C)``, ``jacobian`` is ``(N, C, D)`` and ``laplacian`` is ``(N, C)``."""

    value: Tensor
    jacobian: Tensor
    laplacian: Tensor


@torch.compiler.disable
def derivatives(fn: RowFunction, x: Tensor, dims: Dims = None) -> Derivatives:
    """``.value``, ``.jacobian`` and ``.laplacian`` from one pass. ``dims`` applies to the Laplacian only.

    Example:
        >>> u = derivatives(lambda p: p[:, :1] ** 3 * p[:, 1:], torch.tensor([[2.0, 5.0]]), dims=[0])
        >>> u.value.tolist(), u.jacobian.tolist(), u.laplacian.tolist()
        ([[40.0]], [[[60.0, 8.0]]], [[60.0]])
    """
    summed = parse_dims(dims, x)
    with _differentiating() as allow_graph:
        if tape := _try_tape(fn, x, allow_graph, x.shape[1]):
            directions = summed + [dim for dim in range(x.shape[1]) if dim not in summed]
            order = torch.tensor(directions, device=x.device).argsort() + 1
            parts = itemgetter(0), lambda stack: stack[order].permute(1, 2, 0), itemgetter(-1)
            return Derivatives(*propagate(tape, x, directions, len(summed), parts))
        reverse = ReversePass(fn, x, allow_graph)
        slopes = reverse.slopes(for_second_order=True)
        return Derivatives(reverse.value(), reverse.jacobian(slopes), reverse.laplacian(slopes, summed))


@torch.compiler.disable
def laplacian(fn: RowFunction, x: Tensor, dims: Dims = None) -> Tensor:
    """The second derivatives of each output, summed over the input columns ``dims`` (default: all). ``(N, C)``.

    Example:
        >>> laplacian(lambda p: p.square().sum(1, keepdim=True), torch.ones(1, 3)).tolist()
        [[6.0]]
    """
    summed = parse_dims(dims, x)
    with _differentiating() as allow_graph:
        if tape := _try_tape(fn, x, allow_graph, len(summed)):
            return propagate(tape, x, summed, len(summed), [itemgetter(-1)])[0]
        reverse = ReversePass(fn, x, allow_graph)
        return reverse.laplacian(reverse.slopes(for_second_order=True), summed)


def jacobian(fn: RowFunction, x: Tensor) -> Tensor:
    """The derivative of each output by each input. ``(N, C, D)``.

    Example:
        >>> jacobian(torch.square, torch.tensor([[1.0, 2.0]])).tolist()
        [[[2.0, 0.0], [0.0, 4.0]]]
    """
    return _from_jacobian(fn, x, lambda slopes: slopes)


def divergence(fn: RowFunction, x: Tensor) -> Tensor:
    """The trace of the Jacobian, for ``C == D``. ``(N,)``.

    Example:
        >>> divergence(torch.square, torch.tensor([[1.0, 2.0]])).tolist()
        [6.0]
    """
    return _from_jacobian(fn, x, _trace)


@torch.compiler.disable
def hessian(fn: RowFunction, x: Tensor) -> Tensor:
    """All second derivatives of each output. ``(N, C, D, D)``.

    Example:
        >>> hessian(lambda p: p[:, :1] * p[:, 1:], torch.ones(1, 2)).tolist()
        [[[[0.0, 1.0], [1.0, 0.0]]]]
    """
    check_rows(x)
    with _differentiating() as allow_graph:
        reverse = ReversePass(fn, x, allow_graph)
        return reverse.hessian(reverse.slopes(for_second_order=True))


@torch.compiler.disable
def _from_jacobian(fn: RowFunction, x: Tensor, reduce: RowFunction) -> Tensor:
    check_rows(x)
    with _differentiating() as allow_graph:
        tape = _try_tape(fn, x, allow_graph, x.shape[1])
        # Forward costs a pass for each input, autograd one for each output.
        if tape and x.shape[1] <= 2 * tape.columns:
            return propagate(tape, x, range(x.shape[1]), 0, [lambda stack: reduce(stack[1:].permute(1, 2, 0))])[0]
        if tape:
            _log.debug("Using autograd. It is quicker for a Jacobian with few outputs.")
        reverse = ReversePass(fn, x, allow_graph)
        return reduce(reverse.jacobian(reverse.slopes(for_second_order=False)))


def _trace(slopes: Tensor) -> Tensor:
    if slopes.shape[1] != slopes.shape[2]:
        raise ValueError(
            f"Expected `fn(x)` in the shape of `x`, with {slopes.shape[2]} columns, but got {slopes.shape[1]}. For a "
            "divergence over some of the columns, sum those entries of `ops.jacobian`."
        )
    return slopes.diagonal(dim1=1, dim2=2).sum(1)


@contextmanager
def _differentiating() -> Iterator[bool]:
    """Turn grad mode on, and yield whether the caller had it on and so may get a graph."""
    allow_graph = is_recording()
    # Compiled code has no second derivative. Torch can suspend it from 2.6 on.
    uncompiled = getattr(torch.compiler, "set_stance", nullcontext)("force_eager")
    with uncompiled, torch.inference_mode(False), torch.enable_grad():
        yield allow_graph


def _try_tape(fn: RowFunction, x: Tensor, allow_graph: bool, directions: int) -> Tape | None:
    try:
        if allow_graph and x.requires_grad:
            raise Unsupported("`x` requires grad, so the result needs a graph")
        if len(x) * (1 + directions) < _LEAST_FORWARD_WORK:
            raise Unsupported("There are too few rows to repay recording `fn`")
        if type(x) not in (Tensor, nn.Parameter):
            raise Unsupported("`x` is a tensor subclass")
        if isinstance(fn, DistributedDataParallel):
            raise Unsupported("Each call of a DDP wrapper is a collective")
        return Tape(fn, x, allow_graph)
    except Unsupported as reason:
        _log.debug("Using autograd. %s.", str(reason))
        return None
