"""Derivatives by nested autograd: for few rows, and for functions that the forward rules do not cover."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache, partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.graph import attach_unused_parameters, nodes_behind
from lightning_inputgrad.ops._arguments import HIGHEST_ORDER, check_square
from lightning_inputgrad.ops._protocol import Directions, Engine, columns_of
from lightning_inputgrad.ops._reverse.coupling import COUPLED, couples_points
from lightning_inputgrad.ops._reverse.inspection import Inspection
from lightning_inputgrad.ops._reverse.opaque import refusing_opaque, stored_slopes
from lightning_inputgrad.ops._reverse.safe_kernels import SafeKernels

# A column of `x`, or a vector for each row.
Direction = int | Tensor
# Calls a function with the arguments that a matrix stands for, and gives its result as a matrix.
AsMatrices = Callable[[Callable[..., Any], Tensor], Tensor]


# Small backward passes spend their time in overhead, which they share if they run as one batch. That makes the
# Hessian of a molecule four times as fast.
_FEWEST_BATCHED = 8
_MOST_BATCHED = 128
# With more points or entries than these, a pass is bound by its arithmetic, and a batch gains nothing.
_MOST_BATCHED_POINTS = 64
_BATCHED_ENTRIES = 2**15


class ReversePass(Engine):
    """One call of ``fn``, and one operator on it. Needs grad mode on.

    The ``order`` of the operator matters only for speed. ``stored_slopes`` are the kinds of custom node that are known
    to leave their slope out of the graph. Unless it ``inspects``, it refuses nothing, and gives what autograd would.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        layout: AsMatrices,
        x: Tensor,
        allow_graph: bool,
        order: int = HIGHEST_ORDER,
        stored_slopes: Container[type] = (),
        inspects: bool = True,
    ) -> None:
        self._fn = partial(layout, fn)
        self._stored_slopes = stored_slopes
        self._inspects = inspects
        # A tensor of our own, so that `x` stays unmarked and counts as a constant where `fn` closes over it.
        if allow_graph and x.requires_grad:
            self._x = x.view_as(x)
        else:
            self._x = (x.clone() if x.is_inference() else x).detach().requires_grad_(True)
        mode = Inspection(self._x, order, allow_graph) if inspects else SafeKernels()
        self._value = layout(partial(_call_inside, mode, fn), self._x)
        if isinstance(mode, Inspection):
            mode.check_result(self._value)
        # Each complex column becomes two real ones.
        self._y = torch.view_as_real(self._value.resolve_conj()).flatten(1) if self._value.is_complex() else self._value
        self._nodes = list(nodes_behind(self._y, self._x))
        self._custom_nodes = [node for node in self._nodes if isinstance(node, BackwardCFunction)]
        self._can_batch = not self._custom_nodes and 0 < x.shape[0] <= _MOST_BATCHED_POINTS and type(self._x) is Tensor
        # Those that a result must lead to.
        self._leaves: list[Tensor] = []
        if allow_graph:
            leaves = [self._y] if self._y.is_leaf else []
            leaves += [node.variable for node in self._nodes if type(node) is torch_private.LeafNode]
            self._leaves = [leaf for leaf in leaves if leaf.requires_grad and leaf is not self._x]
        self._keep_graph = bool(self._leaves)

    def check_independence(self) -> None:
        with suppress(RuntimeError):  # a custom function may allow only one backward pass
            if couples_points(self._x, self._y):
                raise ValueError(COUPLED)

    def find_stored_slopes(self) -> set[type]:
        with suppress(RuntimeError):
            return stored_slopes(self._fn, self._x, self._value) if self._custom_nodes else set()
        return set()

    def derivatives(self, dims: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        slopes = list(self._slopes(again=True))
        traces = [self._trace(slope, dims) for slope in slopes]
        return self._plain_value(), *self._finish(_stacked(slopes), _stacked(traces))  # type: ignore[return-value]

    def laplacian(self, along: Directions) -> Tensor:
        return self._finish(_stacked([self._trace(slope, along) for slope in self._slopes(again=True)]))[0]

    def divergence(self, along: Directions, dims: Sequence[int]) -> Tensor:
        check_square(self._value.shape[1], dims)
        parts = (self._y[:, 0::2], self._y[:, 1::2]) if self._value.is_complex() else (self._y,)
        with self._guarded(self._keep_graph):
            return self._finish(_stacked([self._trace(part, along, dims) for part in parts]))[0].squeeze(1)

    def jacobian(self, dims: Sequence[int]) -> Tensor:
        with self._guarded(self._keep_graph):
            return self._finish(self._jacobian_of(self._y, range(self._y.shape[1]), dims))[0]

    def hessian(self, dims: Sequence[int]) -> Tensor:
        return self._finish(_stacked([self._jacobian_of(slope, dims, dims) for slope in self._slopes(again=True)]))[0]

    def partials(self, wanted: Sequence[tuple[int, ...]]) -> tuple[Tensor, ...]:
        passes = backward_passes(tuple(wanted))
        by_output = []
        for slope in self._slopes(again=len(passes) > 1) if passes else ():
            gradients: dict[tuple[int, ...], Tensor] = {(): slope}
            for prefix, again in passes[1:]:
                gradients[prefix] = self._pull(gradients[prefix[:-1]], prefix[-1], again)
            by_output.append([gradients[index[:-1]].narrow(1, index[-1], 1) for index in wanted if index])
        joined = (
            by_output[0] if len(by_output) == 1 else [torch.cat(columns, 1) for columns in zip(*by_output, strict=True)]
        )
        results = iter(self._finish(*joined))
        return tuple([next(results) if index else self._plain_value() for index in wanted])

    def _plain_value(self) -> Tensor:
        return self._value if self._keep_graph else self._value.detach()

    def _guarded(self, is_differentiated_again: bool) -> AbstractContextManager:
        is_needed = is_differentiated_again and self._custom_nodes and self._inspects
        return (
            refusing_opaque(self._custom_nodes, self._y, self._x, self._stored_slopes) if is_needed else nullcontext()
        )

    def _slopes(self, again: bool) -> Iterator[Tensor]:
        """The gradient of each output column. ``again`` if it will be differentiated."""
        for column in range(self._y.shape[1]):
            with self._guarded(self._keep_graph or again):
                slope = self._pull(self._y, column, again)
            yield slope

    def _jacobian_of(self, matrix: Tensor, columns: Sequence[int], dims: Sequence[int]) -> Tensor:
        blocks = [columns_of(block, dims) for _, block in self._rows_of_jacobian(matrix, columns)]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)

    def _trace(self, matrix: Tensor, along: Directions, dims: Sequence[int] | None = None) -> Tensor:
        """The sum of ``v[dims] . J v`` over the directions, for the Jacobian ``J`` of ``matrix``."""
        if isinstance(along, Tensor):
            seeds = along if dims is None else columns_of(along, dims)
            pairs = zip(seeds, along, strict=True)
            return reduce(torch.add, ((self._pull(matrix, seed) * vector).sum(1) for seed, vector in pairs))
        blocks = self._rows_of_jacobian(matrix, along if dims is None else range(len(dims)))
        diagonals = (
            columns_of(block, along[start : start + block.shape[1]]).diagonal(dim1=1, dim2=2).sum(1)
            if block.shape[1] > 1
            else block[:, 0, along[start]]
            for start, block in blocks
        )
        return reduce(torch.add, diagonals)

    def _rows_of_jacobian(self, matrix: Tensor, columns: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """The gradients of those columns in ``(N, k, D)`` blocks, each with its position among them."""
        size = min(_MOST_BATCHED, _BATCHED_ENTRIES // max(self._x.numel(), 1)) if self._can_batch else 1
        start = 0
        while start < len(columns):
            batch = columns[start : start + size]
            block = self._pull_batch(matrix, batch) if self._can_batch and len(batch) >= _FEWEST_BATCHED else None
            if block is None:
                block = self._pull(matrix, columns[start]).unsqueeze(1)
            yield start, block
            start += block.shape[1]

    def _pull_batch(self, matrix: Tensor, columns: Sequence[int]) -> Tensor | None:
        everyone = torch.arange(matrix.shape[1], device=matrix.device)
        seeds = (columns_of(everyone, columns)[:, None, None] == everyone).to(matrix.dtype).expand(-1, *matrix.shape)
        try:
            (gradients,) = torch.autograd.grad(
                matrix, self._x, seeds, retain_graph=True, create_graph=self._keep_graph, is_grads_batched=True
            )
        except RuntimeError:  # an operation or a hook that cannot be batched, or a constant matrix
            self._can_batch = False
            return None
        return gradients.transpose(0, 1)

    def _pull(self, matrix: Tensor, direction: Direction, again: bool = False) -> Tensor:
        gradient = None
        if matrix.requires_grad:
            if isinstance(direction, Tensor):
                seed = direction.to(matrix.dtype)
            elif matrix.shape[1] == 1:
                seed = torch.ones_like(matrix)
            else:
                seed = torch.zeros_like(matrix)
                seed.select(1, direction).fill_(1)
            (gradient,) = torch.autograd.grad(
                matrix, self._x, seed, retain_graph=True, create_graph=again or self._keep_graph, allow_unused=True
            )
        return torch.zeros_like(self._x) if gradient is None else gradient

    def _finish(self, *derivatives: Tensor) -> Sequence[Tensor]:
        """Results with memory of their own, from tensors with an entry for each column of ``_y`` on axis 1."""
        if self._value.is_complex():
            derivatives = tuple(torch.complex(derivative[:, 0::2], derivative[:, 1::2]) for derivative in derivatives)
        if self._keep_graph and derivatives:
            return attach_unused_parameters(derivatives, self._leaves, self._nodes)
        return [derivative.detach().clone(memory_format=torch.contiguous_format) for derivative in derivatives]


@lru_cache(256)
def backward_passes(wanted: tuple[tuple[int, ...], ...]) -> list[tuple[tuple[int, ...], bool]]:
    """The derivatives whose gradients hold the ``wanted`` ones, each with whether that is differentiated again."""
    # One backward pass gives a derivative by all columns, so the last column of an index comes free.
    prefixes = sorted({index[:length] for index in wanted for length in range(len(index))}, key=len)
    continued = {prefix[:-1] for prefix in prefixes if prefix}
    return [(prefix, prefix in continued) for prefix in prefixes]


def _call_inside(mode: AbstractContextManager, fn: Callable[..., Any], *arguments: Tensor) -> Any:
    """A mode slows down each operation and each look at a shape, so it gets no more than ``fn``."""
    with mode:
        return fn(*arguments)


def _stacked(columns: list[Tensor]) -> Tensor:
    return columns[0].unsqueeze(1) if len(columns) == 1 else torch.stack(columns, 1)
