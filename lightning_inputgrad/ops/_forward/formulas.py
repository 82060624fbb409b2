"""The derivatives of further pointwise functions, in the arithmetic that the kernel has.

On tensors autograd supplies them, so a function that is missing here is still right, but stays off the kernel. A
formula takes the options of its ATen operation, and returns ``derivatives(v, order, function)``. There ``v`` is a
symbol, and ``function`` is the operation itself on tensors.
"""

import math
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import torch

from lightning_inputgrad.ops._forward import derivatives
from lightning_inputgrad.ops._forward.derivatives import scalar

Formula = Callable[..., list[Any]]
Piece = Callable[[Any, int], list[Any]]


def _smooth(piece: Piece) -> Callable[[], Formula]:
    return lambda: lambda v, order, function: piece(v, order)


def _piecewise(*parts: Any) -> Formula:
    """From left to right: a piece, a kink, the next piece and so on. At a kink, autograd decides."""

    def formula(v: Any, order: int, function: Any) -> list[Any]:
        result = _padded(parts[0](v, order), v, order)
        for kink, piece in zip(parts[1::2], parts[2::2], strict=True):
            # Each order, and each version of torch, has its own rule for the kink.
            at_kink = derivatives.by_autograd(function, torch.tensor([kink], dtype=torch.float64, device="cpu"), order)
            is_right = v.gt(kink)
            is_left = v.lt(kink)
            is_at = scalar(v, 1) - is_right - is_left
            sides = zip(
                result, _padded(piece(v, order), v, order), [*map(float, at_kink), *[0.0] * order], strict=False
            )
            result = [is_left * left + is_right * right + is_at * middle for left, right, middle in sides]
        return result

    return formula


def _padded(found: list[Any], v: Any, order: int) -> list[Any]:
    return [*found, *(scalar(v, 0) for _ in range(order + 1 - len(found)))]


def _line(slope: float, offset: float = 0) -> Piece:
    return lambda v, order: [v * slope + scalar(v, offset), scalar(v, slope)]


def clamp(low: float | None = None, high: float | None = None) -> Formula:
    if low is not None and high is not None and low >= high:
        return _piecewise(_line(0, high))
    below = () if low is None or low == -math.inf else (_line(0, low), low)
    above = () if high is None or high == math.inf else (high, _line(0, high))
    return _piecewise(*below, _line(1), *above)


def _elu(alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Formula:
    def negative(v: Any, order: int) -> list[Any]:
        inner = v * v.lt(0) * input_scale  # it must not overflow where it is not used
        value = inner.expm1()
        growth = inner.exp()
        return [value * (alpha * scale), *(growth * (alpha * scale * input_scale**k) for k in range(1, order + 1))]

    return _piecewise(negative, 0, _line(scale))


def _hardswish() -> Formula:
    def middle(v: Any, order: int) -> list[Any]:
        return derivatives.times_argument(v, _padded(_line(1 / 6, 0.5)(v, order), v, max(order, 2)))[: order + 1]

    return _piecewise(_line(0), -3, middle, 3, _line(1))


def _shrink(is_soft: bool, width: float = 0.5) -> Formula:
    return _piecewise(_line(1, width * is_soft), -width, _line(0), width, _line(1, -width * is_soft))


def _mish(v: Any, order: int) -> list[Any]:
    return derivatives.times_argument(
        v, derivatives.composed(derivatives.TANH, derivatives.softplus(v, order, threshold=40))
    )


def _inverse(name: str, sign: int, a: int, b: int, p: float) -> Callable[[], Formula]:
    """An inverse trigonometric or hyperbolic function, whose derivative is ``sign * (a + b v**2) ** p``."""

    def piece(v: Any, order: int) -> list[Any]:
        base = scalar(v, a).addcmul(v, v, value=b)
        found = [base**p * sign]
        # From differentiating `base * g' = p * base' * g` k times.
        for k in range(order - 1):
            lower = found[k - 1] * (b * k * (2 * p - k + 1))
            found.append(lower.addcmul(v, found[k], value=2 * b * (p - k)) / base)
        return [getattr(v, name)(), *found]

    return _smooth(piece)


def _with_slope(name: str, slope: float) -> Callable[..., Formula]:
    """A function that is linear between its jumps."""
    return lambda *options: lambda v, order, _: [getattr(v, name)(*options), scalar(v, slope)]


def _erfc(v: Any, order: int) -> list[Any]:
    return [v.erfc(), *(-slope for slope in derivatives.gaussian(v, order - 1, 1, 2 / math.sqrt(math.pi)))]


# By ATen name. No slope of these is infinite.
BOUNDED: dict[str, Callable[..., Formula]] = {
    **{name: _with_slope(name, 0) for name in ("ceil", "floor", "round", "sgn", "sign", "trunc")},
    **{name: _with_slope(name, 1) for name in ("fmod", "frac", "remainder")},
    "asinh": _inverse("asinh", 1, 1, 1, -0.5),
    "atan": _inverse("atan", 1, 1, 1, -1),
    "celu": lambda alpha=1: _elu(alpha, 1, 1 / alpha),
    "elu": _elu,
    "erfc": _smooth(_erfc),
    "expm1": _smooth(lambda v, order: [v.expm1(), *[v.exp()] * order]),
    "hardshrink": partial(_shrink, False),
    "hardsigmoid": lambda: _piecewise(_line(0), -3, _line(1 / 6, 0.5), 3, _line(0, 1)),
    "hardswish": _hardswish,
    "hardtanh": lambda low=-1, high=1: clamp(low, high),
    "mish": _smooth(_mish),
    "softshrink": partial(_shrink, True),
    "threshold": lambda threshold, value: _piecewise(_line(0, value), threshold, _line(1)),
}
WITH_POLES: dict[str, Callable[..., Formula]] = {
    "acos": _inverse("acos", -1, 1, -1, -0.5),
    "acosh": _inverse("acosh", 1, -1, 1, -0.5),
    "asin": _inverse("asin", 1, 1, -1, -0.5),
    "atanh": _inverse("atanh", 1, 1, -1, -1),
    "tan": _smooth(derivatives.Quadratic(methodcaller("tan"), 1, 0, 1)),
}
