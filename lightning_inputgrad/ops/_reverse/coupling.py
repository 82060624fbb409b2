"""Finds out whether the points of a call depend on each other, as they do after a mean over the batch.

The operators differentiate all points in one backward pass, which is right only if they do not. No test here draws a
random number, so none changes what the program draws.
"""

import math

import torch
from torch import Tensor

from lightning_inputgrad.ops._reverse.differences import precision_of

COUPLED = (
    "The points of `fn(x)` depend on each other, as after a mean over the batch or a Fourier layer, so a point has no "
    "derivative of its own. Use fixed statistics, or make each group of dependent points one point with `point_dims`. "
    "For the derivative of the sum over all points, use `ops.grad(fn(x), x)`."
)
INTERACTING = (
    "The structures of `fn(x)` depend on each other, so none has a Hessian of its own. Check that `batch` is the index "
    "that `fn` uses, that its neighbour search keeps the structures apart, and that it takes no statistics of the "
    "batch. For the Hessian of the whole, pass `point_dims=2` in place of `batch`."
)


def scattered(like: Tensor) -> Tensor:
    """Numbers from 0 to 1 in the shape of ``like``. They follow the golden ratio, so they split any regular group."""
    numbers = torch.arange(1, like.numel() + 1, device=like.device) * 40503 % 65536 / 65536
    return numbers.view(like.shape).to(like.dtype)


def halves(x: Tensor) -> list[Tensor]:
    """Two ``(N, 1)`` masks, each of which chooses half of the points: the first half, and a scattered one."""
    positions = torch.arange(len(x), device=x.device, dtype=torch.float32)[:, None]
    return [positions < len(x) // 2, scattered(positions) < 0.5]


def tolerance_of(*tensors: Tensor) -> float:
    """A shift by the largest entry of all points cancels, but leaves rounding errors up to this share."""
    return math.sqrt(max(precision_of(tensor.dtype, tensor.device) for tensor in tensors))


def uneven_weights(matrix: Tensor) -> Tensor:
    """One for each column. Equal ones would cancel in a softmax or a difference."""
    return torch.arange(2, 2 + matrix.shape[1], dtype=matrix.dtype, device=matrix.device).sqrt()


def couples_points(x: Tensor, y: Tensor) -> bool:
    """Whether a row of the matrix ``y`` depends on another row of ``x``: that is, half of them on the other half."""
    if len(x) < 2 or not y.requires_grad or x.is_meta:
        return False
    tolerance = tolerance_of(x)
    for is_chosen in halves(x):
        (gradient,) = torch.autograd.grad(y, x, is_chosen * uneven_weights(y), retain_graph=True, allow_unused=True)
        if gradient is not None:
            sizes = gradient.abs().nan_to_num(0, 0, 0)  # a zero may meet an infinity
            if ((sizes * ~is_chosen).amax(0) > tolerance * sizes.mean(0)).any():
                return True
    return False
