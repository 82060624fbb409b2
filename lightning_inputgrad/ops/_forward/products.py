"""The matrix products of a linear layer."""

import torch
from torch import Tensor

_WIDEST_NARROW_LAYER = 31
_FEWEST_ROWS_LAST = 256


def prefers_rows_last(rows: int, columns: int) -> bool:
    """Whether an evaluation should lay the rows out last in memory. The gradients of weights would be far slower.

    That makes a network with 20 columns 1.1 times as fast.
    """
    return rows >= _FEWEST_ROWS_LAST and columns <= _WIDEST_NARROW_LAYER


def times_matrix(rows: Tensor, matrix: Tensor, rows_last: bool = False) -> Tensor:
    """``(streams, N, I) @ (I, O)``."""
    if rows_last:
        return torch.bmm(matrix.T.expand(rows.shape[0], -1, -1), rows.mT).mT
    if matrix.shape[0] == 1:  # on the way back from a single output
        return rows * matrix
    return rows @ matrix


def matrix_gradient(rows: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of the matrix in ``times_matrix``."""
    rows, gradient = rows.flatten(0, 1), gradient.flatten(0, 1)
    # With the thinner factor on the left, a first or last layer is several times as fast.
    return rows.T @ gradient if rows.shape[1] <= gradient.shape[1] else (gradient.T @ rows).T


def right_gradient(gradient: Tensor, left: Tensor) -> Tensor:
    """The gradient of ``right`` in ``left @ right``."""
    if left.shape[-2] == 1:  # an operator network's dot product, whose `right` is a transposed layer
        return (gradient.mT * left).mT
    return left.mT @ gradient
