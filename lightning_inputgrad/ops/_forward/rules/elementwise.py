"""Forward rules for elementwise functions, by ATen name.

Each overwrites its argument with the function's value and returns the slopes there.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_inputgrad.ops._forward.jets import Slopes

_NORMAL_DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)


def _scalar(like: Tensor, value: float) -> Tensor:
    return _cached_scalar(value, like.dtype, like.device)


@cache
def _cached_scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(value, dtype=dtype, device=device)


def _tanh(v: Tensor) -> Slopes:
    v.tanh_()
    return Slopes(torch.addcmul(_scalar(v, 1), v, v, value=-1), v, -2, relative=True)


def _sigmoid(v: Tensor) -> Slopes:
    v.sigmoid_()
    return Slopes(torch.addcmul(v, v, v, value=-1), torch.sub(_scalar(v, 1), v, alpha=2), relative=True)


def _sin(v: Tensor) -> Slopes:
    return Slopes(v.cos(), v.sin_(), -1)


def _cos(v: Tensor) -> Slopes:
    return Slopes(v.sin().neg_(), v.cos_(), -1)


def _sinh(v: Tensor) -> Slopes:
    return Slopes(v.cosh(), v.sinh_())


def _cosh(v: Tensor) -> Slopes:
    return Slopes(v.sinh(), v.cosh_())


def _exp(v: Tensor) -> Slopes:
    return Slopes(v.exp_(), v)


def _log(v: Tensor) -> Slopes:
    first = v.reciprocal()
    v.log_()
    return Slopes(first, first.square(), -1, singular=True)


def _erf(v: Tensor) -> Slopes:
    slopes = Slopes(v.square().neg_().exp_().mul_(2 / math.sqrt(math.pi)), v.clone(), -2, relative=True)
    v.erf_()
    return slopes


def _silu(v: Tensor) -> Slopes:
    gate = v.sigmoid()
    rest = _scalar(v, 1) - gate
    first = torch.addcmul(gate, v.mul_(gate), rest)
    # f'' = (1 - s) (f' + s) - s f (1 - s)
    return Slopes(first, torch.add(first, gate).addcmul_(gate, v, value=-1).mul_(rest))


def _gelu(v: Tensor, approximate: str = "none") -> Slopes:
    if approximate == "tanh":
        return _gelu_tanh(v)
    exponent = torch.addcmul(_scalar(v, 0), v, v, value=-0.5)
    bell = exponent.exp()
    gate = torch.mul(v, math.sqrt(0.5)).erf_().lerp_(_scalar(v, 1), 0.5)
    first = torch.addcmul(gate, v, bell, value=_NORMAL_DENSITY_AT_ZERO)
    v.mul_(gate)
    return Slopes(first, bell.addcmul_(bell, exponent), 2 * _NORMAL_DENSITY_AT_ZERO)


def _gelu_tanh(v: Tensor) -> Slopes:
    # f = v s(u), with u = a v + b v^3
    a = 2 * math.sqrt(2 / math.pi)
    b, square = 0.044715 * a, v.square()
    gate, du = ((a + b * square) * v).sigmoid_(), a + 3 * b * square
    dgate = gate * (1 - gate)
    slopes = Slopes(gate + v * dgate * du, dgate * (2 * du + v * (1 - 2 * gate) * du * du + 6 * b * square))
    v.mul_(gate)
    return slopes


def _softplus(v: Tensor, beta: float = 1, threshold: float = 20) -> Slopes:
    # Torch's own slope, which is exactly 1 above the threshold.
    first = torch.ops.aten.softplus_backward(_scalar(v, 1).expand_as(v), v, beta, threshold)
    v.copy_(F.softplus(v, beta, threshold))
    return Slopes(first, _scalar(v, 1) - first, beta, relative=True)


def _leaky_relu(v: Tensor, negative_slope: float = 0.01) -> Slopes:
    first = torch.full_like(v, negative_slope).masked_fill_(v > 0, 1)
    v.mul_(first)
    return Slopes(first)


def _relu(v: Tensor) -> Slopes:
    return Slopes(v.relu_().sign())


def _abs(v: Tensor) -> Slopes:
    first = v.sign()
    v.abs_()
    return Slopes(first)


def power(v: Tensor, exponent: float) -> Slopes:
    if exponent in (0, 1):
        slopes = Slopes(torch.full_like(v, exponent))
    else:
        first = v.pow(exponent - 1).mul_(exponent)
        slopes = Slopes(first, v.pow(exponent - 2), exponent * (exponent - 1), singular=exponent < 2)
    v.pow_(exponent)
    return slopes


ELEMENTWISE: dict[str, Callable[..., Slopes]] = {
    "abs": _abs,
    "cos": _cos,
    "cosh": _cosh,
    "erf": _erf,
    "exp": _exp,
    "gelu": _gelu,
    "leaky_relu": _leaky_relu,
    "log": _log,
    "reciprocal": lambda v: power(v, -1),
    "relu": _relu,
    "rsqrt": lambda v: power(v, -0.5),
    "sigmoid": _sigmoid,
    "silu": _silu,
    "sin": _sin,
    "sinh": _sinh,
    "softplus": _softplus,
    "sqrt": lambda v: power(v, 0.5),
    "tanh": _tanh,
}
