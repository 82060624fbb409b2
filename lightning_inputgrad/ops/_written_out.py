"""Torch's fused kernels, written in operations that have right derivatives of any order.

The fused normalisations treat their saved statistics as constants from the third derivative on, and so in the parameter
gradient of a Laplacian.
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
    return affine(standardized(input, range(-len(normalized_shape), 0), eps), weight, bias).to(dtype)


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
    normalized = standardized(input, range(2, input.ndim), eps)
    return affine(normalized, per_channel(weight, input), per_channel(bias, input)).to(input.dtype)


def per_channel(parameter: Tensor | None, input: Tensor) -> Tensor | None:
    return None if parameter is None else parameter.view(-1, *[1] * (input.ndim - 2))


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def standardized(tensor: Tensor, dims: Sequence[int], eps: Tensor | float) -> Tensor:
    tensor, dims = widened(tensor), tuple(dims)
    centred = tensor - tensor.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()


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
    return _lengths(x1.unsqueeze(-2) - x2.unsqueeze(-3), p)


def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return _lengths(input[first] - input[second], p)


def _lengths(vectors: Tensor, p: float) -> Tensor:
    if p == 0:
        return torch.linalg.vector_norm(vectors, p, -1)
    if p == math.inf:  # in torch's kernel, each entry that ties for the largest has the whole derivative
        sizes = vectors.abs()
        largest = sizes.detach().amax(-1, keepdim=True)
        return ((sizes - sizes.detach()) * (sizes == largest)).sum(-1) + largest.squeeze(-1)
    return _root((vectors.square() if p == 2 else _root(vectors.abs(), 1 / p)).sum(-1), p)


def _root(total: Tensor, p: float) -> Tensor:
    """As in torch's kernels, a distance of zero has derivatives of zero."""
    is_zero = total <= 0
    return torch.where(is_zero, 0, torch.where(is_zero, 1, total) ** (1 / p))


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """Torch's second derivative overflows to NaN where the two are far apart."""
    largest = torch.where((input >= other) | (input != input), input, other)
    is_finite = largest.abs() < math.inf
    shift = torch.where(is_finite, largest, 0)
    first, second = (torch.where(is_finite, term - shift, 0) for term in (input, other))
    return torch.where(is_finite, (first.exp() + second.exp()).log() + shift, largest)


def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """Torch's derivative has the wrong sign where ``abs`` is negative."""
    return abs * (1j * angle).exp()
