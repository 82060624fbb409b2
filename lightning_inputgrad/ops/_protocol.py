"""What each engine offers to the operators, and the errors with which the forward path hands a call to autograd."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

Shape = tuple[int, ...]
# A derivative, as the sorted columns of `x` that it is taken by. `()` is the value.
Index = tuple[int, ...]
# Columns of `x`, or `(k, N, D)` vectors for each point.
Directions = Sequence[int] | Tensor


class Unsupported(RuntimeError):
    """The forward engine cannot follow ``fn``. The message says why."""


class Singular(Unsupported):
    """It cannot follow ``fn`` at these points, which says nothing about the next call."""

    def __str__(self) -> str:
        return "Something is infinite or NaN, or would underflow, and autograd decides what follows"


class Engine(Protocol):
    """One call of a function from ``(N, D)`` to ``(N, C)``, ready for one of these methods."""

    def derivatives(self, dims: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """The value ``(N, C)``, the Jacobian ``(N, C, D)`` and the Laplacian over ``dims``, ``(N, C)``."""

    def laplacian(self, along: Directions) -> Tensor:
        """The sum of the second derivatives along each direction, ``(N, C)``."""

    def divergence(self, along: Directions, dims: Sequence[int]) -> Tensor:
        """The sum of ``v[dims] . J v`` over the directions ``v``, ``(N,)``."""

    def jacobian(self, dims: Sequence[int]) -> Tensor:
        """``(N, C, len(dims))``."""

    def hessian(self, dims: Sequence[int]) -> Tensor:
        """``(N, C, len(dims), len(dims))``."""

    def partials(self, wanted: Sequence[Index]) -> tuple[Tensor, ...]:
        """``(N, C)`` for each entry of ``wanted``."""


def columns_of(vectors: Tensor, dims: Sequence[int]) -> Tensor:
    """``vectors[..., dims]``, without the wait of copying a list to a GPU."""
    if list(dims) == list(range(vectors.shape[-1])):
        return vectors
    if list(dims) == list(range(dims[0], dims[0] + len(dims))):
        return vectors[..., dims[0] : dims[0] + len(dims)]
    return torch.stack([vectors[..., dim] for dim in dims], -1)
