"""Follows in-place writes on the tape, such as ``u[:, 0] = v``.

A program has no writes. So the tape notes where each tensor would lie in memory, and a write through one view becomes a
new value that all other views read from then on.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward.program import Program, Value
from lightning_inputgrad.ops._forward.rules import rearranging
from lightning_inputgrad.ops._protocol import Shape, Unsupported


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


class Memory:
    """What a tensor shares with its views. A write through one of them shows in all."""

    __slots__ = ("content", "has_gradient", "layout", "writes")

    def __init__(self, content: Value, layout: Layout) -> None:
        self.content: Value | None = content
        self.layout = layout
        self.writes = 0
        self.has_gradient = content.has_gradient

    def read(self, program: Program, layout: Layout) -> Value:
        if self.content is None:
            raise Unsupported("it reads what was written through a view that does not keep the rows first")
        if layout == self.layout:
            return self.content
        whole = rearranging.as_matrix(program, self.content)
        return rearranging.gather(program, whole, self._positions(program, layout))

    def write(self, program: Program, layout: Layout, value: Value) -> None:
        if any(length > 1 and not step for length, step in zip(layout.shape, layout.strides, strict=True)):
            raise Unsupported("it writes to an expanded tensor")
        try:
            self.content = value if layout == self.layout else self._with_part(program, layout, value)
        except Unsupported:
            self.content = None  # no loss, as long as `fn` goes on with that view only
        self.writes += 1
        self.has_gradient = self.has_gradient or value.has_gradient

    def _with_part(self, program: Program, view: Layout, value: Value) -> Value:
        old, new = (rearranging.as_matrix(program, part) for part in (self.read(program, self.layout), value))
        order = torch.arange(old.shape[1], device=program.device)
        sources = torch.arange(new.shape[1], device=program.device) + old.shape[1]
        order = order.scatter(0, self._positions(program, view).flatten(), sources)
        return rearranging.gather(program, rearranging.join(program, [old, new], 1), order.view(self.layout.shape[1:]))

    def _positions(self, program: Program, view: Layout) -> Tensor:
        """Where the entries of one row of a view lie among those of the whole tensor."""
        whole = self.layout
        width = torch.Size(whole.shape[1:]).numel()
        reach = view.offset + sum(
            (length - 1) * step for length, step in zip(view.shape[1:], view.strides[1:], strict=True)
        )
        has_same_rows = view.shape[:1] == whole.shape[:1] and view.strides[0] == whole.strides[0] == width
        if not has_same_rows or reach >= width or whole.offset or view.dtype != whole.dtype:
            raise Unsupported("it writes through a view that does not keep the rows")
        order = torch.empty(width, dtype=torch.int64, device=program.device)
        order.as_strided(whole.shape[1:], whole.strides[1:]).copy_(
            torch.arange(width, device=program.device).view(whole.shape[1:])
        )
        return order.as_strided(view.shape[1:], view.strides[1:], view.offset)
