"""Derivatives by nested autograd: for training, and for functions that the forward rules do not cover."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from lightning_inputgrad._utils.graph import leaves_behind, nodes_behind, tied
from lightning_inputgrad.ops._checks import check_output
from lightning_inputgrad.ops._reverse.opaque import refusing_opaque
from lightning_inputgrad.ops._reverse.safe_kernels import safe_kernels


class ReversePass:
    """One call of ``fn``, differentiated as often as asked. Needs grad mode on."""

    def __init__(self, fn: Callable[[Tensor], Tensor], x: Tensor, allow_graph: bool) -> None:
        self._keep_graph = allow_graph and x.requires_grad
        # A tensor of our own, so that `x` stays unmarked and counts as a constant where `fn` closes over it.
        if self._keep_graph:
            self._x = x.view_as(x)
        else:
            self._x = (x.clone() if x.is_inference() else x).detach().requires_grad_(True)
        with safe_kernels():
            self._y = fn(self._x)
        check_output(self._y, x)
        if allow_graph and not self._keep_graph:
            self._keep_graph = any(leaf is not self._x for leaf in leaves_behind(self._y))

    def value(self) -> Tensor:
        return self._y if self._keep_graph else self._y.detach()

    def slopes(self, for_second_order: bool) -> list[Tensor]:
        """The gradient of each output column."""
        create_graph = self._keep_graph or for_second_order
        with refusing_opaque(nodes_behind(self._y) if create_graph else (), self._y, self._x):
            return [self._pull(self._y, column, create_graph) for column in range(self._y.shape[1])]

    def jacobian(self, slopes: list[Tensor]) -> Tensor:
        return self._finish(torch.stack(slopes, 1))

    def laplacian(self, slopes: list[Tensor], dims: Sequence[int]) -> Tensor:
        sums = []
        for slope in slopes:
            columns = (self._pull(slope, dim, self._keep_graph)[:, dim] for dim in dims)
            sums.append(reduce(torch.add, columns))
        return self._finish(torch.stack(sums, 1))

    def hessian(self, slopes: list[Tensor]) -> Tensor:
        dims = range(self._x.shape[1])
        blocks = [torch.stack([self._pull(slope, dim, self._keep_graph) for dim in dims], 1) for slope in slopes]
        return self._finish(torch.stack(blocks, 1))

    def _pull(self, matrix: Tensor, column: int, create_graph: bool) -> Tensor:
        gradient = None
        if matrix.requires_grad:
            seed = torch.zeros_like(matrix)
            seed.select(1, column).fill_(1)
            (gradient,) = torch.autograd.grad(
                matrix, self._x, seed, retain_graph=True, create_graph=create_graph, allow_unused=True
            )
        return torch.zeros_like(self._x) if gradient is None else gradient

    def _finish(self, derivative: Tensor) -> Tensor:
        return tied(derivative, self._y, self._x) if self._keep_graph else derivative.detach()
