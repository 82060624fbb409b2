"""Derivatives by nested autograd: for few rows, and for functions that the forward rules do not cover."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, reduce

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_inputgrad._utils.graph import nodes_behind, tied, without_autocast
from lightning_inputgrad.ops._checks import check_output, check_square
from lightning_inputgrad.ops._protocol import Directions, Engine
from lightning_inputgrad.ops._reverse.opaque import refusing_opaque
from lightning_inputgrad.ops._reverse.safe_kernels import SafeKernels

# A column of `x`, or a vector for each row.
Direction = int | Tensor


class ReversePass(Engine):
    """One call of ``fn``, and one operator on it. Needs grad mode on."""

    def __init__(self, fn: Callable[[Tensor], Tensor], x: Tensor, allow_graph: bool) -> None:
        self._keep_graph = allow_graph and x.requires_grad
        # A tensor of our own, so that `x` stays unmarked and counts as a constant where `fn` closes over it.
        if self._keep_graph:
            self._x = x.view_as(x)
        else:
            self._x = (x.clone() if x.is_inference() else x).detach().requires_grad_(True)
        with SafeKernels(self._x):
            self._value = fn(self._x)
        check_output(self._value, x)
        # Each complex column becomes two real ones.
        self._y = torch.view_as_real(self._value.resolve_conj()).flatten(1) if self._value.is_complex() else self._value
        nodes = list(nodes_behind(self._y))
        self._custom_nodes = [node for node in nodes if isinstance(node, BackwardCFunction)]
        if allow_graph and not self._keep_graph:
            leaves = [self._y] if self._y.is_leaf else (node.variable for node in nodes if hasattr(node, "variable"))
            self._keep_graph = any(leaf.requires_grad and leaf is not self._x for leaf in leaves)

    def derivatives(self, dims: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        with without_autocast(self._x.device):
            slopes = list(self._slopes(again=True))
            traces = [self._trace(slope, dims) for slope in slopes]
            return self._plain_value(), *self._finish(_stacked(slopes), _stacked(traces))  # type: ignore[return-value]

    def laplacian(self, along: Directions) -> Tensor:
        with without_autocast(self._x.device):
            return self._finish(_stacked([self._trace(slope, along) for slope in self._slopes(again=True)]))[0]

    def divergence(self, along: Directions) -> Tensor:
        check_square(self._value.shape[1], self._x)
        parts = (self._y[:, 0::2], self._y[:, 1::2]) if self._value.is_complex() else (self._y,)
        with without_autocast(self._x.device), self._guarded(self._keep_graph):
            return self._finish(_stacked([self._trace(part, along) for part in parts]))[0].squeeze(1)

    def jacobian(self) -> Tensor:
        with without_autocast(self._x.device):
            return self._finish(_stacked(list(self._slopes(again=False))))[0]

    def hessian(self) -> Tensor:
        columns = range(self._x.shape[1])
        with without_autocast(self._x.device):
            slopes = self._slopes(again=True)
            return self._finish(_stacked([_stacked([self._pull(slope, dim) for dim in columns]) for slope in slopes]))[
                0
            ]

    def partials(self, wanted: Sequence[tuple[int, ...]]) -> tuple[Tensor, ...]:
        passes, by_output = backward_passes(tuple(wanted)), []
        with without_autocast(self._x.device):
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
        is_needed = is_differentiated_again and self._custom_nodes
        return refusing_opaque(self._custom_nodes, self._y, self._x) if is_needed else nullcontext()

    def _slopes(self, again: bool) -> Iterator[Tensor]:
        """The gradient of each output column. ``again`` if it will be differentiated."""
        for column in range(self._y.shape[1]):
            with self._guarded(self._keep_graph or again):
                slope = self._pull(self._y, column, again)
            yield slope

    def _trace(self, matrix: Tensor, along: Directions) -> Tensor:
        """The sum of ``v . J v`` over the directions, for the Jacobian ``J`` of ``matrix``."""
        if isinstance(along, Tensor):
            return reduce(torch.add, ((self._pull(matrix, vector) * vector).sum(1) for vector in along))
        return reduce(torch.add, (self._pull(matrix, dim)[:, dim] for dim in along))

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
            return tied(self._y, self._x, *derivatives)
        return [derivative.detach().clone(memory_format=torch.contiguous_format) for derivative in derivatives]


@lru_cache(256)
def backward_passes(wanted: tuple[tuple[int, ...], ...]) -> list[tuple[tuple[int, ...], bool]]:
    """The derivatives whose gradients hold the ``wanted`` ones, each with whether that is differentiated again."""
    # One backward pass gives a derivative by all columns, so the last column of an index comes free.
    prefixes = sorted({index[:length] for index in wanted for length in range(len(index))}, key=len)
    continued = {prefix[:-1] for prefix in prefixes if prefix}
    return [(prefix, prefix in continued) for prefix in prefixes]


def _stacked(columns: list[Tensor]) -> Tensor:
    return columns[0].unsqueeze(1) if len(columns) == 1 else torch.stack(columns, 1)
