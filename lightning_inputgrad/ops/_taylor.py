"""``taylor``: answering nested ``autograd.grad`` calls from one forward pass.

The forward engine fills a table of derivatives. The caller gets the value through an autograd node that, when asked for
a gradient by ``x`` alone, returns the table's next entries, each through such a node again. Every other backward pass
goes on into the table's own graph, which reaches the weights and ``x``.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import combinations_with_replacement, product
from typing import Any

import torch
from torch import Tensor, nn

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import tensors_in
from lightning_inputgrad._utils.graph import is_recording, without_autocast
from lightning_inputgrad.ops._checks import Indices, parse_wanted
from lightning_inputgrad.ops._engines import Call, Cost, Function
from lightning_inputgrad.ops._forward.engine import ForwardPass
from lightning_inputgrad.ops._forward.streams import closure
from lightning_inputgrad.ops._forward.values import Unsupported
from lightning_inputgrad.ops._operators import HIGHEST_FORWARD_ORDER, cost_of
from lightning_inputgrad.ops._points import Inputs, Points, column_ranges
from lightning_inputgrad.ops._protocol import Index
from lightning_inputgrad.ops._reverse.safe_kernels import SafeKernels
from lightning_inputgrad.ops._settings import TWICE_DIFFERENTIABLE

# Nobody asks autograd for this many derivatives, so a larger table would be mostly waste.
_MOST_ENTRIES = 200


@torch.compiler.disable
def taylor(
    fn: Function,
    x: Inputs,
    wanted: int | Iterable[Sequence[int] | str],
    names: str | Sequence[str] | None = None,
    *,
    point_dims: int = 1,
    fused: bool = False,
) -> Any:
    """``fn(x)``, prepared so that ``torch.autograd.grad`` reads its derivatives by ``x`` from one forward pass.

    Every value and gradient is what it is for ``fn(x)``. A derivative that is not ``wanted`` is right too, but slow.

    Args:
        fn: A function or module.
        x: The points, ``(..., D)``, or a tuple of such tensors for ``fn(*x)``. Separate columns are quicker, because a
            gradient by one tensor needs the derivatives by all its columns.
        wanted: The highest derivatives that will be taken, as for ``partials``, or an int for all up to that order.
        names: One letter for each column of ``x``.
        point_dims: How many trailing axes of ``x`` make one point.
        fused: Compile the activations of the forward path.

    Returns:
        What ``fn`` returns: a tensor or a tuple of them.

    Example:
        >>> x = torch.full((10_000, 1), 2.0, requires_grad=True)
        >>> u = taylor(lambda x: x**3, x, 2)
        >>> (u_x,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        >>> torch.autograd.grad(u_x.sum(), x)[0][0].item()
        12.0
    """
    points = Points(x, point_dims)
    call = Call(fn, points, None, fused)
    if isinstance(wanted, int) and (isinstance(wanted, bool) or wanted < 0):
        raise ValueError(f"Expected `wanted` to be an order from 0 on, or a list of derivatives, but got {wanted}.")
    named: int | Indices = wanted if isinstance(wanted, int) else parse_wanted(wanted, names, points.width)
    marked = tuple(tensor.requires_grad for tensor in points.tensors)
    if is_recording() and any(marked):
        indices, cost = _plan(named, tuple(points.widths), marked)
        with call.recording():
            # Nodes of our own, of which the running backward pass can be asked whether it needs them.
            aliases = [_plain_alias(tensor) for tensor in points.tensors]
            result = call.forward(points.matrix(aliases), partial(_result, call, fn, points, aliases, indices), cost)
        if result is not None:
            return result
    with TWICE_DIFFERENTIABLE, SafeKernels(None):
        return fn(*points.tensors)


@lru_cache(64)
def _plan(named: int | Indices, widths: tuple[int, ...], marked: tuple[bool, ...]) -> tuple[Indices, Cost]:
    """The entries of the table, and their cost."""
    groups = [group for group, flag in zip(column_ranges(widths), marked, strict=True) if flag]
    columns = [column for group in groups for column in group]
    too_many = (), Cost(0, 0, 0, obstacle="The table of derivatives would be too large")
    if isinstance(named, int):
        if named > HIGHEST_FORWARD_ORDER or math.comb(len(columns) + named, named) > _MOST_ENTRIES:
            return too_many
        named = tuple(combinations_with_replacement(columns, named))
    # A gradient by a tensor has all its columns, and the next backward pass visits them all, if only with zeros.
    siblings = {column: group for group in groups for column in group}
    choices = {tuple(siblings.get(column, (column,)) for column in index) for index in named}
    if any(math.prod(map(len, choice)) > _MOST_ENTRIES**2 for choice in choices):
        return too_many
    completed = {tuple(sorted(index)) for choice in choices for index in product(*choice)}
    if len(completed) > _MOST_ENTRIES:
        return too_many
    indices = closure(tuple(sorted(completed)))
    return indices, cost_of(named)._replace(directions=len(indices) - 1, streams=len(indices))


def _next(index: Index, column: int) -> Index:
    return tuple(sorted((*index, column)))


def _plain_alias(tensor: Tensor) -> Tensor:
    with torch_private.without_function_modes():
        return tensor.as_subclass(Tensor).view_as(tensor)


def _result(
    call: Call, fn: Function, points: Points, aliases: list[Tensor], indices: Indices, engine: ForwardPass
) -> Any:
    entries = dict(zip(indices, engine.partials(indices), strict=True))
    table = _Table(points, aliases, entries, engine.trainable_nodes())
    result = points.outputs(table.entry(()))
    if all(type(tensor) in (Tensor, nn.Parameter) for tensor in points.tensors):
        return result
    call.rewind_generators()
    return _like_the_real_result(fn, points, result)


def _like_the_real_result(fn: Function, points: Points, result: Any) -> Any:
    """A subclass such as PINA's carries labels, and ``fn`` has seen a plain tensor. So it runs once more, for real."""
    with torch.no_grad():
        expected = fn(*points.tensors)
    parts = []
    for part, template in zip(tensors_in(result), tensors_in(expected), strict=False):
        plain = template.as_subclass(Tensor)
        if plain.shape != part.shape or not (part.detach() - plain).abs().max() <= 1e-5 * plain.abs().max():
            raise Unsupported("`fn` gives another result for a tensor subclass")
        parts.append(part.as_subclass(type(template)))
        vars(parts[-1]).update(vars(template))
    return points.container(parts) if points.returns_tuple else parts[0]


@dataclass
class _Table:
    """Nodes refer to the table, and it refers to none of them, so no garbage collector is needed to free it."""

    points: Points
    aliases: list[Tensor]
    entries: dict[Index, Tensor]
    trainable_nodes: list[Any]

    def entry(self, index: Index) -> Tensor:
        return _Entry.apply(self, index, self.entries[index], *self.aliases)

    def gradients(self, index: Index, gradient: Tensor) -> list[Tensor | None] | None:
        """Those of the inputs, or ``None`` if the table cannot answer the backward pass that is running."""
        if any(map(torch_private.is_still_to_run, self.trainable_nodes)):
            return None
        is_asked = [alias.requires_grad and torch_private.is_still_to_run(alias.grad_fn) for alias in self.aliases]
        groups = column_ranges(self.points.widths)
        needed = [
            _next(index, column) for group, flag in zip(groups, is_asked, strict=True) if flag for column in group
        ]
        if not self.entries.keys() >= set(needed):
            return None
        return [
            self._gradient(index, gradient, group, alias) if flag else None
            for group, alias, flag in zip(groups, self.aliases, is_asked, strict=True)
        ]

    def _gradient(self, index: Index, gradient: Tensor, columns: range, alias: Tensor) -> Tensor:
        parts = []
        for column in columns:
            terms = gradient.conj() * self.entry(_next(index, column))
            parts.append((terms if terms.shape[1] == 1 else terms.sum(1, keepdim=True)).real)
        matrix = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return self.points.shaped(matrix, tuple(alias.shape[len(self.points.leading) :]))


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: _Table, index: Index, entry: Tensor, *aliases: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.table, ctx.index = table, index
        return entry.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        answers = None
        if gradient is not None:
            with without_autocast(gradient.device):
                answers = ctx.table.gradients(ctx.index, gradient)
        if answers is None:
            return None, None, gradient, *[None] * len(ctx.table.aliases)
        return None, None, None, *answers
