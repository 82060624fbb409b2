"""The functions that autograd does not follow, such as masks and detached arithmetic, on the kernel's symbols.

A truth value is 1 or 0. All operands are checked to be finite, so a choice can be a sum of products.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad.ops._forward.derivatives import WRITTEN_OUT, Elementwise
from lightning_inputgrad.ops._forward.kernel.operations import Code, View
from lightning_inputgrad.ops._forward.kernel.symbols import Symbol, Writer
from lightning_inputgrad.ops._forward.rules.registry import RULES


def _angle(y: Symbol, x: Symbol) -> Symbol:
    """``atan2``. On its cut, the sign of a zero decides. That gives NaN here, and so leaves the call to torch."""
    side = y / (y.abs() + x.gt(0))
    is_left = x.lt(0)
    return (y / x.abs()).atan() * (x.like(1) - 2 * is_left) + math.pi * is_left * side


# By ATen name, those that are no method of a symbol, or take their arguments in another order.
_OTHERS: dict[str, Callable[..., Symbol]] = {
    "where": lambda mask, first, second: mask.like(first).where(mask, second),
    "atan2": _angle,
    "to": lambda value, dtype: value,
    "zeros_like": lambda value: value.like(0),
    "rsub": lambda value, other, alpha=1: value.like(other) - value * alpha,
    "sub": lambda value, other, alpha=1: value.add(other, -alpha),
    "ne": lambda value, other: value.eq(other).eq(0),
    "ge": lambda value, other: value.gt(other) + value.eq(other),
    "le": lambda value, other: value.lt(other) + value.eq(other),
    "maximum": lambda value, other: value.where(value.gt(other), other),
    "minimum": lambda value, other: value.where(value.lt(other), other),
    **{f"{kind}_not": lambda value: value.eq(0) for kind in ("logical", "bitwise")},
    **{f"{kind}_and": lambda value, other: value.sign() * other.sign() for kind in ("logical", "bitwise")},
    **{f"{kind}_or": lambda value, other: value.abs() + other.abs() for kind in ("logical", "bitwise")},
}


def name_of(function: Any) -> str:
    return torch_private.describe(function.func).name


def value_of(function: Elementwise, is_mask: bool, *operands: Symbol) -> Symbol:
    name = name_of(function)
    first, *rest = function.arguments(operands)
    first = operands[0].like(first)
    options = dict(function.options)
    result: Any
    if name in _OTHERS:
        result = _OTHERS[name](first, *rest, **options)
    elif hasattr(first, name) or len(operands) > 1:
        result = getattr(first, name)(*rest, **options)
    elif name in WRITTEN_OUT:
        result = WRITTEN_OUT[name](first, 1, *rest, **options)[0]
    else:
        result = RULES[name].formula(*rest, **options)(first, 1, function)[0]  # type: ignore[misc]
    return result.eq(0).eq(0) if is_mask else result


def is_equal(number: int, value: Symbol) -> Symbol:
    return value.eq(number)


def extreme(name: str, best: Symbol, *others: Symbol) -> Symbol:
    """``amax``, ``amin``, ``argmax`` or ``argmin``. Of equal ones, the first counts."""
    position = best.like(0)
    for number, other in enumerate(others, 1):
        is_better = other.gt(best) if name.endswith("max") else other.lt(best)
        best = other.where(is_better, best)
        position = best.like(number).where(is_better, position)
    return position if name.startswith("arg") else best


@lru_cache(256)
def has_derivatives(derivatives: Any) -> bool:
    return _can_write(lambda symbol: derivatives(symbol, 2))


@lru_cache(256)
def has_value(option: tuple, operands: int) -> bool:
    return _can_write(lambda symbol: option[0](*option[1:], *[symbol] * operands))


def _can_write(formula: Callable[[Symbol], object]) -> bool:
    try:
        formula(Writer().symbol(Code.LOAD, 1, view=View(0)))
    except (AssertionError, AttributeError, KeyError, TypeError):
        return False
    return True
