"""``taylor``: answering nested ``autograd.grad`` calls from one forward pass.

The forward engine fills a table of derivatives for each tensor that ``fn`` returns. The caller gets the value through
an autograd node that, when asked for a gradient by ``x`` alone, returns the table's next entries, each through such a
node again. Every other backward pass goes on into the table's own graph, which reaches the weights and ``x``.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import combinations_with_replacement, compress, product
from typing import Any

import torch
from torch import Tensor, nn

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import map_tensors, tensors_in
from lightning_inputgrad._utils.graph import is_recording
from lightning_inputgrad.ops._arguments import Indices, Names, parse_wanted_or_order
from lightning_inputgrad.ops._costs import HIGHEST_FORWARD_ORDER, Cost, cost_of
from lightning_inputgrad.ops._dispatch import Call, Function
from lightning_inputgrad.ops._forward.coefficients import closure
from lightning_inputgrad.ops._forward.engine import ForwardPass
from lightning_inputgrad.ops._forward.recorder import PLAIN_TYPES
from lightning_inputgrad.ops._forward.replay import reads_values_for_free
from lightning_inputgrad.ops._points import Inputs, Points, column_ranges
from lightning_inputgrad.ops._protocol import Index, Unsupported
from lightning_inputgrad.ops._surroundings import public_operator

# Nobody asks autograd for this many derivatives, so a larger table would be mostly waste.
_MOST_ENTRIES = 200


@public_operator
def taylor(
    fn: Function,
    x: Inputs,
    wanted: int | Iterable[Sequence[int | str]],
    names: Names = None,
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
        names: A letter or a word for each column of ``x``.
        point_dims: How many trailing axes of ``x`` make one point.
        fused: Wait for a compiler. The kernel then runs from the first call, and a replay compiles its activations.

    Returns:
        What ``fn`` returns: a tensor, or tensors in tuples, dictionaries and other containers.

    Examples:
        >>> x = torch.full((10_000, 1), 2.0, requires_grad=True)
        >>> u = taylor(lambda x: x**3, x, 2)
        >>> (u_x,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        >>> torch.autograd.grad(u_x.sum(), x)[0][0].item()
        12.0
    """
    given = Points(x, point_dims)
    is_marked = tuple([tensor.requires_grad for tensor in given.tensors])
    named = parse_wanted_or_order(wanted, names, given.width)
    indices, cost = _plan(named, given.widths, is_marked, reads_values_for_free(given.tensors[0].device))
    points = given.only(is_marked)
    call = Call(fn, points, cost, None, fused)
    if not is_recording() or not any(is_marked):
        return fn(*given.tensors)
    if call.tries_forward(_without_subclass(points.tensors[0])):
        # Copies have nodes of their own, which a later write to `x` leaves alone. The running backward pass can be
        # asked whether it needs them.
        copies = [_without_subclass(tensor).clone() for tensor in points.tensors]
        members = _Members(fn, given.tensors)
        operator = partial(_result, call, members, points, copies, indices)
        if (result := call.forward(members, points.matrix(copies), operator)) is not None:
            return result
    return call.plain(given.tensors)


@lru_cache(64)
def _plan(
    named: int | Indices, widths: tuple[int, ...], is_marked: tuple[bool, ...], sees_zeros: bool
) -> tuple[Indices, Cost]:
    """The entries of a table, by the columns of the marked tensors, and their cost."""
    groups = column_ranges(list(compress(widths, is_marked)))
    columns = [column for group in compress(column_ranges(widths), is_marked) for column in group]
    order = named if isinstance(named, int) else max(map(len, named))
    too_many = (), Cost(order, 0, 0, obstacle="The table of derivatives would be too large")
    if isinstance(named, int):
        if named > HIGHEST_FORWARD_ORDER or math.comb(len(columns) + named, named) > _MOST_ENTRIES:
            return too_many
        named = tuple(combinations_with_replacement(columns, named))
    renumbered = {column: position for position, column in enumerate(columns)}
    named = tuple(tuple(renumbered[column] for column in index if column in renumbered) for index in named) or ((),)
    # A gradient by a tensor has all its columns, and the next backward pass visits them all, if only with zeros. So
    # "xx" needs "xt" too, and "tt" unless the table can tell that it is visited with zeros.
    siblings = {column: group for group in groups for column in group}
    if sees_zeros:
        choices = {
            tuple(siblings[column] if position == last else (column,) for position, column in enumerate(index))
            for index in named
            for last in range(max(len(index), 1))
        }
    else:
        choices = {tuple(siblings[column] for column in index) for index in named}
    if any(math.prod(map(len, choice)) > _MOST_ENTRIES**2 for choice in choices):
        return too_many
    completed = {tuple(sorted(index)) for choice in choices for index in product(*choice)}
    if len(completed) > _MOST_ENTRIES:
        return too_many
    indices = closure(tuple(sorted(completed)))
    return indices, cost_of(named)._replace(coeffs=len(indices), joins_members=False)


def _without_subclass(tensor: Tensor) -> Tensor:
    if type(tensor) in PLAIN_TYPES:
        return tensor
    with torch_private.without_function_modes():
        return tensor.as_subclass(Tensor)


class _Members:
    """``fn`` as a function of its marked arguments, which returns a list of the tensors that it has computed."""

    def __init__(self, fn: Function, tensors: list[Tensor]) -> None:
        self.fn = fn
        self.tensors = tensors
        self._constants = [None if tensor.requires_grad else _without_subclass(tensor) for tensor in tensors]

    def __call__(self, *marked: Tensor) -> list[Tensor]:
        remaining = iter(marked)
        arguments = [next(remaining) if constant is None else constant for constant in self._constants]
        originals = dict(zip(map(id, arguments), self.tensors, strict=True))
        members: list[Tensor] = []

        def take_out(tensor: Tensor) -> Tensor:
            if id(tensor) in originals or isinstance(tensor, nn.Parameter) or not tensor.requires_grad:
                return originals.get(id(tensor), tensor)
            members.append(tensor)
            return _blank(len(members) - 1)

        self._container = map_tensors(self.fn(*arguments), take_out)
        return members

    def put_back(self, members: list[Tensor]) -> Any:
        """What ``fn`` returned, with these in place of its members."""
        filling = {id(_blank(position)): member for position, member in enumerate(members)}
        return map_tensors(self._container, lambda tensor: filling.get(id(tensor), tensor))


@cache
def _blank(position: int) -> Tensor:
    return torch.empty(0, device="cpu")


def _result(
    call: Call, members: _Members, points: Points, copies: list[Tensor], indices: Indices, engine: ForwardPass
) -> Any:
    if engine.program.has_nested_members:
        raise Unsupported("One result of `fn` is computed from another, and autograd could be asked how")
    for position in engine.program.ignored_arguments:
        base = torch_private.base_of(points.tensors[position])
        if isinstance(base, nn.Parameter) or not base.is_leaf:
            raise Unsupported("A result of `fn` ignores a trainable argument, which would get a gradient of zeros")
    tables = [_Table(points, copies, entries, engine.trainable_nodes) for entries in engine.tables(indices)]
    pairs = zip(tables, points.output_shapes, strict=True)
    result = members.put_back([points.shaped(table.entry(()), shape) for table, shape in pairs])
    if all(type(tensor) in PLAIN_TYPES for tensor in members.tensors):
        return result
    call.undo_recording()
    return _like_the_real_result(members, result)


def _like_the_real_result(members: _Members, result: Any) -> Any:
    """A subclass such as PINA's carries labels, and ``fn`` has seen a plain tensor. So it runs once more, for real."""
    with torch.no_grad():
        expected = members.fn(*members.tensors)
    labelled = {}
    for part, template in zip(tensors_in(result), tensors_in(expected), strict=False):
        plain = template.as_subclass(Tensor)
        if part.requires_grad and part is not template:
            if plain.shape != part.shape or not (part.detach() - plain).abs().max() <= 1e-5 * plain.abs().max():
                raise Unsupported("`fn` gives another result for a tensor subclass")
            labelled[id(template)] = part.as_subclass(type(template))
            vars(labelled[id(template)]).update(vars(template))
    return map_tensors(expected, lambda template: labelled.get(id(template), template))


@dataclass
class _Table:
    """Nodes refer to the table, and it refers to none of them, so no garbage collector is needed to free it."""

    points: Points
    copies: list[Tensor]
    entries: dict[Index, Tensor]
    trainable_nodes: list[Any]

    def entry(self, index: Index) -> Tensor:
        if not torch.is_grad_enabled():
            return self.entries[index]
        return _TableLookup.apply(self, index, self.entries[index], *self.copies)

    def gradients(self, index: Index, gradient: Tensor) -> list[Tensor | None] | None:
        """Those of the inputs, or ``None`` if the table cannot answer the backward pass that is running."""
        if any(map(torch_private.is_still_to_run, self.trainable_nodes)):
            return None
        if torch_private.is_in_torch_func() and torch.is_grad_enabled():  # which takes no plain custom function
            return None
        gradients: list[Tensor | None] = [None] * len(self.copies)
        for position, following in enumerate(_following(index, self.points.widths)):
            if torch_private.is_still_to_run(self.copies[position].grad_fn):
                if not all(map(self.entries.__contains__, following)):
                    if not _is_constant_zero(gradient):
                        return None
                    following = [index] * len(following)  # any entry gives zeros with a graph
                parts = [_row_products(gradient, self.entry(derivative)) for derivative in following]
                matrix = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
                gradients[position] = self.points.shaped(matrix, self.points.input_shapes[position])
        return gradients


@lru_cache(1024)
def _following(index: Index, widths: tuple[int, ...]) -> list[list[Index]]:
    """For each argument, the derivatives of ``index`` by its columns."""
    return [[tuple(sorted((*index, column))) for column in columns] for columns in column_ranges(widths)]


def _is_constant_zero(gradient: Tensor) -> bool:
    if gradient.requires_grad or torch_private.is_batched(gradient) or torch_private.is_in_torch_func():
        return False
    return reads_values_for_free(gradient.device) and not gradient.any()


def _row_products(gradient: Tensor, derivative: Tensor) -> Tensor:
    terms = (gradient.conj() * derivative).real if derivative.is_complex() else gradient * derivative
    return terms if terms.shape[1] == 1 else terms.sum(1, keepdim=True)


class _TableLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: _Table, index: Index, entry: Tensor, *copies: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.table = table
        ctx.index = index
        return entry.detach() if index else entry.clone()  # the caller may write to the value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        answers = None if gradient is None else ctx.table.gradients(ctx.index, gradient)
        if answers is None:
            return None, None, gradient, *[None] * len(ctx.table.copies)
        return None, None, None, *answers
