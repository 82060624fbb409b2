"""Torch's fused kernels, written in operations that have right derivatives of any order.

The fused normalisations treat their saved statistics as constants from the third derivative on, and so in the parameter
gradient of a Laplacian.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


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
