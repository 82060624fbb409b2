"""The operators on functions of rows, and the choice between forward propagation and autograd."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad.ops._checks import Dims, check_rows, parse_dims
from lightning_inputgrad.ops._forward import propagate
from lightning_inputgrad.ops._jet import Unsupported
from lightning_inputgrad.ops._reverse import ReversePass
from lightning_inputgrad.ops._tape import Tape

_log = logging.getLogger("lightning_inputgrad.ops")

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
        if tape := _try_tape(fn, x, allow_graph):
            directions = summed + [dim for dim in range(x.shape[1]) if dim not in summed]
            stack = _propagate(tape, x, directions, len(summed))
            slopes = [stack[1 + directions.index(dim)] for dim in range(x.shape[1])]
            return Derivatives(stack[0].clone(), torch.stack(slopes, -1), stack[-1].clone())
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
        if tape := _try_tape(fn, x, allow_graph):
            return _propagate(tape, x, summed, len(summed))[-1].clone()
        reverse = ReversePass(fn, x, allow_graph)
        return reverse.laplacian(reverse.slopes(for_second_order=True), summed)


@torch.compiler.disable
def jacobian(fn: RowFunction, x: Tensor) -> Tensor:
    """The derivative of each output by each input. ``(N, C, D)``.

    Example:
        >>> jacobian(torch.square, torch.tensor([[1.0, 2.0]])).tolist()
        [[[2.0, 0.0], [0.0, 4.0]]]
    """
    check_rows(x)
    with _differentiating() as allow_graph:
        tape = _try_tape(fn, x, allow_graph)
        # Forward costs a pass for each input, autograd one for each output.
        if tape and x.shape[1] <= 2 * tape.samples[tape.output].shape[1]:
            return _propagate(tape, x, range(x.shape[1]), 0)[1:].permute(1, 2, 0).contiguous()
        reverse = ReversePass(fn, x, allow_graph)
        return reverse.jacobian(reverse.slopes(for_second_order=False))


def divergence(fn: RowFunction, x: Tensor) -> Tensor:
    """The trace of the Jacobian, for ``C == D``. ``(N,)``.

    Example:
        >>> divergence(torch.square, torch.tensor([[1.0, 2.0]])).tolist()
        [6.0]
    """
    slopes = jacobian(fn, x)
    if slopes.shape[1] != slopes.shape[2]:
        raise ValueError(
            f"Expected `fn(x)` in the shape of `x`, {tuple(x.shape)}, but got {tuple(slopes.shape[:2])}. For a "
            "divergence over some of the columns, sum those entries of `ops.jacobian`."
        )
    return slopes.diagonal(dim1=1, dim2=2).sum(1)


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


@contextmanager
def _differentiating() -> Iterator[bool]:
    """Turn grad mode on, and yield whether the caller had it on and so may get a graph."""
    allow_graph = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    # Compiled code has no second derivative. Torch can suspend it from 2.6 on.
    uncompiled = getattr(torch.compiler, "set_stance", nullcontext)("force_eager")
    with uncompiled, torch.inference_mode(False), torch.enable_grad():
        yield allow_graph


def _try_tape(fn: RowFunction, x: Tensor, allow_graph: bool) -> Tape | None:
    try:
        if allow_graph and x.requires_grad:
            raise Unsupported("`x` requires grad, so the result needs a graph")
        if type(x) not in (Tensor, nn.Parameter) or not len(x):
            raise Unsupported("`x` is empty or a tensor subclass")
        if isinstance(fn, DistributedDataParallel):
            raise Unsupported("each call of a DDP wrapper is a collective")
        return Tape(fn, x, allow_graph)
    except Unsupported as reason:
        _log.debug("Using autograd. %s.", str(reason))
        return None


def _propagate(tape: Tape, x: Tensor, directions: Sequence[int], summed: int) -> Tensor:
    # Also skips the bookkeeping for views and versions, which is a tenth of the time on narrow layers.
    with torch.inference_mode():
        return propagate(tape, x, directions, summed)
