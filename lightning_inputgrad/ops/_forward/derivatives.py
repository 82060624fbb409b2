"""Pointwise functions with their derivatives of any order.

``derivatives(v, order)`` returns the value at ``v`` and the derivatives up to ``order``. It may stop where all further
ones are zero. The formulas call methods and no function of torch, so that the kernel's symbols can stand in for ``v``.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import methodcaller
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_inputgrad.ops._forward import coefficients, jets
from lightning_inputgrad.ops._protocol import Unsupported

DerivativeRule = Callable[[Tensor, int], list[Tensor]]
# Marks the places of the tensors among the arguments of an `Elementwise`.
TENSOR = object()


@dataclass(frozen=True)
class Elementwise:
    """An ATen operation as a function of its tensors. Without a ``pattern`` of arguments, it takes only tensors."""

    func: Any
    pattern: tuple = ()
    options: tuple[tuple[str, Any], ...] = ()

    def arguments(self, tensors: Sequence[Any]) -> list[Any]:
        remaining = iter(tensors)
        return [*(next(remaining) if item is TENSOR else item for item in self.pattern), *remaining]

    def __call__(self, *tensors: Tensor) -> Tensor:
        return self.func(*self.arguments(tensors), **dict(self.options))


@dataclass(frozen=True)
class ByAutograd:
    """The derivatives of any pointwise function. The kernel's symbols need its ``formula``, which takes its options."""

    function: Elementwise
    formula: Callable[..., Callable[..., list[Tensor]]] | None

    def __call__(self, v: Tensor, order: int) -> list[Tensor]:
        if isinstance(v, Tensor):
            return by_autograd(self.function, v, order)
        assert self.formula is not None
        return self.formula(*self.function.pattern[1:], **dict(self.function.options))(v, order, self.function)


@dataclass(frozen=True, eq=False)
class Quadratic:
    """A function with ``f' = constant + linear * f + square * f**2``. Its adjoint needs only its result."""

    function: Callable[..., Tensor]
    constant: float
    linear: float
    square: float

    def __call__(self, v: Tensor, order: int) -> list[Tensor]:
        return self.from_value(self.function(v), order)

    def from_value(self, value: Tensor, order: int) -> list[Tensor]:
        if not self.square:
            return [value] * (order + 1)
        start = value if self.linear else scalar(value, self.constant)
        derivatives = [value, start.addcmul(value, value, value=self.square)]
        for k in range(1, order):
            total = derivatives[k] if self.linear else scalar(value, 0)
            for j in range(k // 2 + 1):
                weight = self.square * math.comb(k, j) * (1 if 2 * j == k else 2)
                total = total.addcmul(derivatives[j], derivatives[k - j], value=weight)
            derivatives.append(total)
        return derivatives


TANH = Quadratic(methodcaller("tanh"), 1, 0, -1)
SIGMOID = Quadratic(methodcaller("sigmoid"), 0, 1, -1)
EXP = Quadratic(methodcaller("exp"), 0, 1, 0)


def scalar(like: Tensor, value: float) -> Tensor:
    is_traced = type(like) is not Tensor
    return like.new_full((), value) if is_traced else _shared_scalar(value, like.dtype, like.device)


@lru_cache(64)
def _shared_scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((), value, dtype=dtype, device=device)


def _periodic(function: Callable, derivative: Callable, sign: int, v: Tensor, order: int) -> list[Tensor]:
    derivatives = [function(v), derivative(v)]
    for _ in range(1, order):
        derivatives.append(derivatives[-2] if sign > 0 else -derivatives[-2])
    return derivatives


def times_argument(v: Tensor, gate: list[Tensor]) -> list[Tensor]:
    """The derivatives of ``v * gate(v)``."""
    higher = ((v * gate[k]).add_(gate[k - 1], alpha=k) for k in range(2, len(gate)))
    return [v * gate[0], gate[0].addcmul(v, gate[1]), *higher]


def gaussian(v: Tensor, order: int, width: float, height: float) -> list[Tensor]:
    """The derivatives of ``height * exp(-v**2 / width)``, by Hermite's recurrence."""
    zero = scalar(v, 0)
    derivatives = [scalar(v, math.log(height)).addcmul(v, v, value=-1 / width).exp_()]
    for k in range(order):
        lower = derivatives[k - 1] * (-2 * k / width) if k else zero
        derivatives.append(lower.addcmul(v, derivatives[k], value=-2 / width))
    return derivatives


def _erf(v: Tensor, order: int) -> list[Tensor]:
    return [v.erf(), *gaussian(v, order - 1, 1, 2 / math.sqrt(math.pi))]


def _silu(v: Tensor, order: int) -> list[Tensor]:
    return times_argument(v, SIGMOID(v, order))


def _gelu(v: Tensor, order: int, approximate: str = "none") -> list[Tensor]:
    if approximate == "tanh":
        return _gelu_tanh(v, order)
    gate = scalar(v, 0.5).add((v * math.sqrt(0.5)).erf_(), alpha=0.5)
    # With the density p, f' = gate + v p and f'' = 2 p - v^2 p. From there on, f^(k) = p^(k-2) - p^(k).
    density = gaussian(v, order if order > 2 else 0, 2, 1 / math.sqrt(2 * math.pi))
    derivatives = [v * gate, gate.addcmul(v, density[0])]
    if order == 2:
        return [*derivatives, scalar(v, 2).addcmul(v, v, value=-1).mul_(density[0])]
    return [*derivatives, *(density[k - 2] - density[k] for k in range(2, order + 1))]


def _gelu_tanh(v: Tensor, order: int) -> list[Tensor]:
    # The gate is sigmoid(a v + b v^3), so the chain rule gives its derivatives.
    a = 2 * math.sqrt(2 / math.pi)
    b = 0.044715 * a
    square = v * v
    inner = [(a * v).addcmul(v, square, value=b), scalar(v, a).add(square, alpha=3 * b), 6 * b * v]
    inner = [*inner, scalar(v, 6 * b), *[scalar(v, 0)] * order][: order + 1]
    return times_argument(v, composed(SIGMOID, inner))


def composed(outer: DerivativeRule, inner: list[Tensor]) -> list[Tensor]:
    """The derivatives of ``outer(inner(v))``, from all those of ``inner``."""
    order = len(inner) - 1
    values = outer(inner[0], order)
    result = [values[0], *(inner[0].clone() for _ in range(order))]
    line = coefficients.mixed(coefficients.closure(((0,) * order,)))
    jets.chain(line, values, [part.expand_as(inner[0]) for part in inner], result)
    return result


def softplus(v: Tensor, order: int, beta: float = 1, threshold: float = 20) -> list[Tensor]:
    if isinstance(v, Tensor):  # torch's own slope is exactly 1 above the threshold
        value = F.softplus(v, beta, threshold)
        first = torch.ops.aten.softplus_backward(scalar(v, 1).expand_as(v), v, beta, threshold)
    else:
        value, first = v.softplus_and_slope(beta, threshold)
    gate = SIGMOID.from_value(first, order - 1)[:order]
    return [value, *(slope if beta**k == 1 else slope * beta**k for k, slope in enumerate(gate))]


def softplus_without_denormals(v: Tensor, order: int, beta: float = 1, threshold: float = 20) -> list[Tensor]:
    """Nothing falls below 1e-13. With a steep ``beta``, denormal numbers make an Intel CPU three times as slow."""
    return softplus(v.clamp_min(-30 / beta) if beta > 0 and isinstance(v, Tensor) else v, order, beta, threshold)


def _relu(v: Tensor, order: int) -> list[Tensor]:
    value = v.relu()
    return [value, value.sign()]


def _leaky_relu(v: Tensor, order: int, negative_slope: float = 0.01) -> list[Tensor]:
    first = scalar(v, 1).where(v.gt(0), scalar(v, negative_slope))
    return [v * first, first]


def _abs(v: Tensor, order: int) -> list[Tensor]:
    return [v.abs(), v.sign()]


def _exp2(v: Tensor, order: int) -> list[Tensor]:
    value = v.exp2()
    return [value * math.log(2) ** k for k in range(order + 1)]


def power(v: Tensor, order: int, exponent: float) -> list[Tensor]:
    derivatives = [v**exponent]
    factor = 1.0
    for k in range(1, order + 1):
        factor *= exponent - k + 1
        if not factor:
            break
        derivatives.append(factor * (v if exponent - k == 1 else v ** (exponent - k)))
    return derivatives


def log(v: Tensor, order: int) -> list[Tensor]:
    return [v.log(), *power(v, order - 1, -1)]


def by_autograd(function: Callable[[Tensor], Tensor], v: Tensor, order: int) -> list[Tensor]:
    """For any pointwise function. At a kink it gives what autograd gives."""
    keeps_graph = torch.is_grad_enabled() and v.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        point = v if keeps_graph else v.detach().clone().requires_grad_()
        derivatives = [function(point)]
        ones = torch.ones_like(point)
        if not derivatives[0].requires_grad:
            raise Unsupported("Torch has no derivative for a function")
        while len(derivatives) <= order and derivatives[-1].requires_grad:
            create_graph = keeps_graph or len(derivatives) < order
            try:
                (slope,) = torch.autograd.grad(
                    derivatives[-1], point, ones, create_graph=create_graph, allow_unused=True
                )
            except RuntimeError as error:
                if "not implemented" not in str(error):
                    raise
                raise Unsupported(f"Torch lacks a derivative: {error}") from None
            if slope is None:
                break
            derivatives.append(slope)
    if len(derivatives) == 1:
        derivatives.append(torch.zeros_like(v))
    return derivatives if keeps_graph else [slope.detach() for slope in derivatives]


# By ATen name. These are written out because they are quicker than `by_autograd`, and can be compiled.
WRITTEN_OUT: dict[str, Callable[..., list[Tensor]]] = {
    "abs": _abs,
    "cos": partial(_periodic, methodcaller("cos"), lambda v: -v.sin(), -1),
    "cosh": partial(_periodic, methodcaller("cosh"), methodcaller("sinh"), 1),
    "erf": _erf,
    "exp": EXP,
    "exp2": _exp2,
    "gelu": _gelu,
    "leaky_relu": _leaky_relu,
    "relu": _relu,
    "sigmoid": SIGMOID,
    "silu": _silu,
    "sin": partial(_periodic, methodcaller("sin"), methodcaller("cos"), -1),
    "sinh": partial(_periodic, methodcaller("sinh"), methodcaller("cosh"), 1),
    "softplus": softplus,
    "tanh": TANH,
}
HOLOMORPHIC = {"cos", "cosh", "exp", "sin", "sinh", "tanh"}


@lru_cache(256)
def with_options(derivatives: Callable[..., list[Tensor]], *args: Any, **kwargs: Any) -> DerivativeRule:
    """The same object for the same options, so that it finds its compiled kernels again."""
    return (lambda v, order: derivatives(v, order, *args, **kwargs)) if args or kwargs else derivatives
