"""Checks and parses what the operators are given. Each error names the argument, and says what to pass instead."""

import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

from torch import Tensor

from lightning_inputgrad.ops._protocol import Index

Dims = int | Sequence[int] | None
Indices = tuple[Index, ...]
Names = str | Sequence[str] | None

# Each order doubles the time and the memory, at the least.
HIGHEST_ORDER = 12
MOST_PROBES = 10_000


def check_floating(name: str, value: object, may_be_complex: bool = False) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"Expected `{name}` to be a floating-point tensor, but got {type(value).__name__}.")
    if value.is_floating_point():
        return
    if value.is_complex() and not may_be_complex:
        raise TypeError(
            f"Expected `{name}` to be real, but got {value.dtype}. Pass the real and imaginary parts as columns of "
            "their own, and join them inside the function."
        )
    if not value.is_complex():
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
    if int(probes) > MOST_PROBES:
        raise ValueError(
            f"Expected at most {MOST_PROBES} `probes`, but got {probes}. Leave `probes` out for the exact result, "
            "which takes one pass for each column."
        )


def parse_wanted_or_order(wanted: int | Iterable[Any], names: Names, width: int) -> int | Indices:
    if not isinstance(wanted, int):
        return parse_wanted(wanted, names, width)
    if isinstance(wanted, bool) or wanted < 0:
        raise ValueError(f"Expected `wanted` to be an order from 0 on, or a list of derivatives, but got {wanted}.")
    _check_order(wanted)
    if names is not None:
        _check_names(names, width)
    return wanted


def parse_wanted(wanted: Iterable[Any], names: Names, width: int) -> Indices:
    """Each entry as sorted columns."""
    entries = tuple(wanted) if hasattr(wanted, "__iter__") and not isinstance(wanted, str) else ()
    if not entries:
        raise ValueError(f"Expected `wanted` to be a list such as [(), (0, 0)] or ['', 'xx'], but got {wanted!r}.")
    is_spelled = type(names) is str and set(map(type, entries)) == {str}
    return (_parse_spelled if is_spelled else _parse_entries)(entries, names, width)


def _parse_entries(entries: tuple, names: Names, width: int) -> Indices:
    if names is not None:
        _check_names(names, width)
    indices = tuple([tuple(sorted(_parse_entry(entry, names, width))) for entry in entries])
    _check_order(max(map(len, indices)))
    return indices


# Numbers are not cached, since 1.0 would pass for 1.
_parse_spelled = lru_cache(256)(_parse_entries)


def _check_order(order: int) -> None:
    if order > HIGHEST_ORDER:
        raise ValueError(f"Expected derivatives of an order of at most {HIGHEST_ORDER}, but got one of order {order}.")


def _check_names(names: Any, width: int) -> None:
    are_words = isinstance(names, (list, tuple)) and all(isinstance(name, str) and name for name in names)
    if not (are_words or isinstance(names, str)) or not len(set(names)) == len(names) == width:
        raise ValueError(
            f"Expected `names` to be {width} distinct letters or words, one for each column, but got {names!r}."
        )


def _parse_entry(entry: Any, names: Names, width: int) -> list[int]:
    if isinstance(entry, str) and names is not None and not isinstance(names, str) and entry in names:
        entry = (entry,)  # a single word, and not its letters
    try:
        return [_parse_column(column, entry, names, width) for column in entry]
    except TypeError:
        raise TypeError(_expected_columns(entry, width)) from None


def _parse_column(column: Any, entry: Any, names: Names, width: int) -> int:
    if not isinstance(column, str):
        if not -width <= operator.index(column) < width:
            raise ValueError(_expected_columns(entry, width))
        return operator.index(column) % width
    if names is None:
        raise ValueError(f"`wanted` holds {entry!r}. Pass `names`, such as names='xt', to spell columns.")
    if column not in list(names):
        advice = " Words go in a tuple, such as ('spot', 'vol')." if max(map(len, names)) > 1 else ""
        raise ValueError(f"`wanted` holds {entry!r}, but {column!r} is not among the names {names!r}.{advice}")
    return names.index(column)


def _expected_columns(entry: Any, width: int) -> str:
    return (
        f"Expected each entry of `wanted` to be a tuple of columns of `x`, from 0 to {width - 1}, but got {entry!r}. "
        "A first derivative is written (0,)."
    )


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
