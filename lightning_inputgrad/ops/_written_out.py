"""Torch's fused kernels, written in operations that have right derivatives of any order.

The fused normalisations treat their saved statistics as constants from the third derivative on, and so in the parameter
gradient of a Laplacian: https://github.com/pytorch/pytorch/issues/175754 for layer norm, and
https://github.com/pytorch/pytorch/issues/186256 for batch norm.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# With more columns, the differences of all pairs take too much memory, and a matrix product gives the distances.
_MOST_SUBTRACTED_COLUMNS = 16
_MOST_ROWS_THAT_TORCH_SUBTRACTS = 25


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    with torch.no_grad():  # torch's own checks of the arguments, and its choice of dtype under autocast
        dtype = F.layer_norm(input[:0] if input.ndim > len(normalized_shape) else input, normalized_shape, weight).dtype
    return affine(standardized(input, range(-len(normalized_shape), 0), eps)[0], weight, bias).to(dtype)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    with torch.no_grad():  # as in `layer_norm`
        dtype = F.rms_norm(input[:0] if input.ndim > len(normalized_shape) else input, normalized_shape, weight).dtype
    return affine(input * inverse_rms(input, normalized_shape, eps), weight, None).to(dtype)


def inverse_rms(tensor: Tensor, normalized_shape: Sequence[int], eps: float | None) -> Tensor:
    mean_square = widened(tensor).square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    return (mean_square + (torch.finfo(mean_square.dtype).eps if eps is None else eps)).rsqrt()


def instance_norm(
    input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, **_: Any
) -> Tensor:
    return affine_by_channel(standardized(input, range(2, input.ndim), eps)[0], weight, bias).to(input.dtype)


def affine_by_channel(tensor: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = -1, *[1] * (tensor.ndim - 2)
    return affine(tensor, *(None if parameter is None else parameter.reshape(shape) for parameter in (weight, bias)))


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def standardized(tensor: Tensor, dims: Sequence[int], eps: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    """The tensor with a mean of 0 and a variance of 1 along ``dims``, the mean, and the inverse deviation."""
    mean = widened(tensor).mean(tuple(dims), keepdim=True)
    centred = widened(tensor) - mean
    scale = (centred.square().mean(tuple(dims), keepdim=True) + eps).rsqrt()
    return centred * scale, mean, scale


def affine(tensor: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = tensor if weight is None else tensor * weight
    return scaled if bias is None else scaled + bias


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    """A matrix product loses small distances, so it serves only where torch takes one too."""
    has_many_rows = max(x1.shape[-2], x2.shape[-2]) > _MOST_ROWS_THAT_TORCH_SUBTRACTS
    torch_multiplies = compute_mode == "use_mm_for_euclid_dist" or (
        compute_mode.endswith("necessary") and has_many_rows
    )
    if p == 2 and torch_multiplies and x1.shape[-1] > _MOST_SUBTRACTED_COLUMNS:
        return _root(x1.square().sum(-1, keepdim=True) - 2 * x1 @ x2.mT + x2.square().sum(-1).unsqueeze(-2), 2)
    # With the columns outermost, the loops run along the points. That is twice as fast for two or three columns.
    return _lengths(x1.mT.contiguous().unsqueeze(-1) - x2.mT.contiguous().unsqueeze(-2), p, -3)


def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return _lengths(input[first] - input[second], p, -1)


def _lengths(vectors: Tensor, p: float, dim: int) -> Tensor:
    if p == 0:
        return torch.linalg.vector_norm(vectors, p, dim)
    if p == 1:
        return vectors.abs().sum(dim)
    if p == math.inf:  # in torch's kernel, each entry that ties for the largest has the whole derivative
        sizes = vectors.abs()
        largest = sizes.detach().amax(dim, keepdim=True)
        return ((sizes - sizes.detach()) * (sizes == largest)).sum(dim) + largest.squeeze(dim)
    return _root((vectors.square() if p == 2 else _root(vectors.abs(), 1 / p)).sum(dim), p)


def _root(total: Tensor, p: float) -> Tensor:
    """As in torch's kernels, a distance of zero has derivatives of zero."""
    # Zeros are replaced by ones, which are taken off again. `threshold` is vectorised on a CPU, and `where` is not.
    positive = F.threshold(total, 0, 1)
    return (positive.sqrt() if p == 2 else positive ** (1 / p)) - (total <= 0).to(total.dtype)


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """Torch's second derivative overflows to NaN where the two are far apart."""
    is_same_infinity = (input == other) & input.isinf()
    return torch.where(is_same_infinity, input, finite_logaddexp(input, torch.where(is_same_infinity, 0, other)))


def finite_logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """NaN where both are the same infinity. Unlike ``maximum`` and ``abs``, either choice is smooth at a tie."""
    is_larger = input >= other
    sign = 1 - 2 * is_larger.to(input.dtype)
    return torch.where(is_larger, input, other) + F.softplus(sign * (input - other))


def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """Torch's derivative has the wrong sign where ``abs`` is negative."""
    return torch.complex(abs * angle.cos(), abs * angle.sin())
