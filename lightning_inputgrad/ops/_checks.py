"""Checks of what the operators are given."""

import operator
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from torch import Tensor

from lightning_inputgrad.ops._protocol import Index

Dims = int | Sequence[int] | None
Indices = tuple[Index, ...]


def check_floating(name: str, value: object, may_be_complex: bool = False) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"Expected `{name}` to be a floating-point tensor, but got {type(value).__name__}.")
    if value.is_complex() and not may_be_complex:
        raise TypeError(
            f"Expected `{name}` to be real, but got {value.dtype}. Pass the real and imaginary parts as columns of "
            "their own, and join them inside the function."
        )
    if not value.is_floating_point() and not value.is_complex():
        raise TypeError(
            f"Expected `{name}` to be a floating-point tensor, but got {value.dtype}. Convert it with `.float()`."
        )


def check_function(fn: object) -> None:
    if isinstance(fn, Tensor):
        raise TypeError(
            "Expected `fn` to be a function or a module, but got a tensor. Pass the function itself, or use "
            "`ops.grad(y, x)` for a result that is computed already."
        )
    if not callable(fn):
        raise TypeError(f"Expected `fn` to be a function or a module, but got {type(fn).__name__}.")


def check_square(outputs: int, dims: Sequence[int]) -> None:
    if outputs != len(dims):
        raise ValueError(
            f"Expected `fn(x)` with {len(dims)} columns, one for each of `x`, but got {outputs}. For a divergence over "
            "some columns of `x`, name them in `dims`."
        )


def check_flags(create_graph: object, fused: object = False) -> None:
    if create_graph is not None and not isinstance(create_graph, bool):
        raise TypeError(f"Expected `create_graph` to be None, True or False, but got {create_graph!r}.")
    if not isinstance(fused, bool):
        raise TypeError(f"Expected `fused` to be True or False, but got {fused!r}.")


def check_probes(probes: object) -> None:
    if isinstance(probes, bool) or not isinstance(probes, Integral) or int(probes) < 1:
        raise ValueError(
            f"Expected `probes` to be a positive number, a tensor of vectors, or None, but got {probes!r}."
        )


def parse_wanted(wanted: Iterable[Any], names: str | Sequence[str] | None, width: int) -> Indices:
    """Each entry as sorted columns."""
    entries = tuple(wanted) if hasattr(wanted, "__iter__") and not isinstance(wanted, str) else ()
    if not entries:
        raise ValueError(f"Expected `wanted` to be a list such as [(), (0, 0)] or ['', 'xx'], but got {wanted!r}.")
    if names is not None and (len(set(names)) != len(names) or list(map(len, names)) != [1] * width):
        raise ValueError(f"Expected `names` to be {width} distinct letters, one for each column, but got {names!r}.")
    return tuple([tuple(sorted(_parse_entry(entry, names, width))) for entry in entries])


def _parse_entry(entry: Any, names: str | Sequence[str] | None, width: int) -> list[int]:
    if isinstance(entry, str):
        if names is None:
            raise ValueError(
                f"`wanted` holds the string {entry!r}. Pass `names`, such as names='xt', to spell columns."
            )
        for letter in entry:
            if letter not in names:
                raise ValueError(f"`wanted` holds {entry!r}, but {letter!r} is not among the names {names!r}.")
        return list(map(names.index, entry))
    message = (
        f"Expected each entry of `wanted` to be a tuple of columns of `x`, from 0 to {width - 1}, but got {entry!r}. "
        "A first derivative is written (0,)."
    )
    try:
        columns = list(map(operator.index, entry))
    except TypeError:
        raise TypeError(message) from None
    if not all(-width <= column < width for column in columns):
        raise ValueError(message)
    return [column % width for column in columns]


def parse_dims(dims: Dims, width: int) -> list[int]:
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
