"""The shape, strides and dtype that torch would give a result."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward.values import Shape


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def empty(self, device: torch.device | str) -> Tensor:
        size = (
            self.offset
            + 1
            + sum(max(length - 1, 0) * step for length, step in zip(self.shape, self.strides, strict=True))
        )
        return torch.empty(size, dtype=self.dtype, device=device).as_strided(self.shape, self.strides, self.offset)


def layouts_of_result(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Layout]:
    """What torch would return. It also checks the arguments."""
    options = tuple((name, _describe(arg)) for name, arg in kwargs.items() if name != "device") if kwargs else ()
    return _run_on_meta(func, tuple(map(_describe, args)), options)


def _describe(arg: Any) -> Any:
    if isinstance(arg, Tensor):
        return Layout.of(arg)
    # With its type, because `1 == 1.0 == True`.
    return (list, tuple(map(_describe, arg))) if isinstance(arg, (list, tuple)) else (type(arg), arg)


def _rebuild(description: Any) -> Any:
    if isinstance(description, Layout):
        return description.empty("meta")
    kind, content = description
    return list(map(_rebuild, content)) if kind is list else content


@lru_cache(4096)
def _run_on_meta(func: Any, args: tuple, kwargs: tuple) -> list[Layout]:
    result = func(*map(_rebuild, args), **{name: _rebuild(arg) for name, arg in kwargs})
    return list(map(Layout.of, result if isinstance(result, (list, tuple)) else [result]))
