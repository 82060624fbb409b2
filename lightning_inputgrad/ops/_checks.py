"""Checks of what the operators are given."""

import operator
from collections.abc import Sequence

from torch import Tensor

Dims = int | Sequence[int] | None


def check_floating(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"Expected `{name}` to be a floating-point tensor, but got {type(value).__name__}.")
    if not value.is_floating_point():
        raise TypeError(
            f"Expected `{name}` to be a floating-point tensor, but got {value.dtype}. Convert it with `.float()`."
        )


def check_rows(x: Tensor) -> None:
    check_floating("x", x)
    if x.ndim != 2 or not x.shape[1]:
        raise ValueError(
            f"Expected `x` of shape (N, D), but got {tuple(x.shape)}. Use `x.reshape(len(x), -1)`, or `ops.grad`, "
            "which takes any shape."
        )


def check_output(value: Tensor, x: Tensor) -> None:
    check_floating("fn(x)", value)
    if value.ndim != 2 or len(value) != len(x) or not value.shape[1]:
        raise ValueError(
            f"Expected `fn(x)` of shape (N, C) with N = {len(x)}, but got {tuple(value.shape)}. Return one row for "
            "each row of `x`; a single column needs `.unsqueeze(1)`."
        )


def parse_dims(dims: Dims, x: Tensor) -> list[int]:
    check_rows(x)
    width = x.shape[1]
    if dims is None:
        return list(range(width))
    message = f"Expected `dims` to be distinct columns of `x`, from 0 to {width - 1}, but got {dims!r}."
    try:
        columns = [operator.index(dim) for dim in ([dims] if isinstance(dims, int) else dims)]
    except TypeError:
        raise TypeError(message) from None
    parsed = [column % width for column in columns if -width <= column < width]
    if not columns or len(set(parsed)) != len(columns):
        raise ValueError(message)
    return parsed
