"""The matrix products of a linear layer, by the library and in the layout that are quickest."""

from enum import Enum, auto

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private

# On narrower layers oneDNN gains nothing.
LEAST_ONEDNN_COLUMNS = 32
_MKL_TILE_COLUMNS = 16


class Method(Enum):
    PLAIN = auto()
    # Lays the rows out last in memory. Narrow layers are then much quicker, but the gradients of weights far slower.
    ROWS_LAST = auto()
    ONEDNN = auto()


def prefers_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    is_served = device.type == "cpu" and dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)
    return is_served and torch_private.onednn_outruns_mkl()


def prefers_rows_last(device: torch.device, dtype: torch.dtype, columns: int) -> bool:
    """In float32, MKL's generic code is quicker with the rows first, if the columns fill its tiles."""
    fills_tiles = device.type == "cpu" and dtype == torch.float32 and columns % _MKL_TILE_COLUMNS == 0
    return not (fills_tiles and torch_private.is_mkl_untuned())


def times_matrix(rows: Tensor, matrix: Tensor, method: Method) -> Tensor:
    """``(streams, N, I) @ (I, O)``."""
    if method is Method.ROWS_LAST:
        return torch.bmm(matrix.T.expand(rows.shape[0], -1, -1), rows.mT).mT
    if matrix.shape[0] == 1:  # on the way back from a single output
        return rows * matrix
    is_dense = method is Method.ONEDNN and (matrix.is_contiguous() or matrix.T.is_contiguous())
    if is_dense and matrix.shape[1] >= LEAST_ONEDNN_COLUMNS:
        return torch_private.onednn_product(rows, matrix)
    return rows @ matrix


def matrix_gradient(rows: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of the matrix in ``times_matrix``."""
    rows, gradient = rows.flatten(0, 1), gradient.flatten(0, 1)
    # With the thinner factor on the left, a first or last layer is several times as fast.
    return rows.T @ gradient if rows.shape[1] <= gradient.shape[1] else (gradient.T @ rows).T
