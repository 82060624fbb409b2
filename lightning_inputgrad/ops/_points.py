"""Converts between the shapes that users write and the matrices that the engines take, ``(N, D)`` and ``(N, C)``."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, compress
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad.ops._arguments import check_floating
from lightning_inputgrad.ops._protocol import Shape

Inputs = Tensor | Sequence[Tensor]

# The forward engine cuts its chunks along one leading axis. The first one serves if they can be this fine.
_FEWEST_ROWS = 16
_MOST_POINTS_IN_A_ROW = 2048


class Points:
    """The layout of one call. That of the result is known once ``fn`` has run.

    Attributes:
        tensors: The arguments of ``fn``.
        leading: The axes that count the points.
        point_shape: The axes in which a Jacobian ends.
        widths: How many columns each of the ``tensors`` has.
        input_shapes: The axes of each after the leading ones.
        axis: The leading axis that comes first in the matrix.
        rows: Its length.
        output_shapes: For each tensor that ``fn`` returns, the axes after the leading ones.
        output_shape: The axes of outputs in a result. The tensors of a container count as columns.
    """

    def __init__(self, x: Inputs, point_dims: int) -> None:
        self.is_tuple = isinstance(x, (tuple, list))
        self.tensors: list[Any] = list(x) if self.is_tuple else [x]
        self._check_kinds(point_dims)
        shapes = tuple([tensor.shape for tensor in self.tensors])
        self.leading, self.input_shapes, self.widths, self.point_shape = _layout_of(shapes, point_dims, self.is_tuple)
        self.count = math.prod(self.leading)
        self.width = sum(self.widths)
        self.axis = _axis_of_rows(self.leading)
        self.rows = self.leading[self.axis] if self.leading else 1
        self.output_shapes: list[Shape] = []
        self.output_shape: Shape = ()

    def only(self, is_chosen: Sequence[bool]) -> "Points":
        """The same points, with some of the tensors."""
        if all(is_chosen):
            return self
        points = copy.copy(self)
        points.tensors = list(compress(self.tensors, is_chosen))
        points.widths = tuple(compress(self.widths, is_chosen))
        points.input_shapes = tuple(compress(self.input_shapes, is_chosen))
        points.width = sum(points.widths)
        return points

    def like(self, tensors: list[Tensor]) -> "Points":
        """Fewer or more rows of the same kind."""
        points = copy.copy(self)
        points.tensors = tensors
        points.leading = tuple(tensors[0].shape[: len(self.leading)])
        points.count = math.prod(points.leading)
        points.rows = points.leading[self.axis]
        return points

    def matrix(self, tensors: Sequence[Tensor]) -> Tensor:
        """Tensors that begin with the leading axes, side by side."""
        return self._flat(tensors[0]) if len(tensors) == 1 else torch.cat(list(map(self._flat, tensors)), 1)

    def shaped(self, result: Tensor, trailing: Shape) -> Tensor:
        """From one row for each point to the leading axes, followed by ``trailing``."""
        if self.axis == 0:
            shape = (*self.leading, *trailing)
            return result if result.shape == shape else result.reshape(shape)
        others = (length for axis, length in enumerate(self.leading) if axis != self.axis)
        return result.reshape(self.rows, *others, *trailing).movedim(0, self.axis).contiguous()

    def arguments(self, matrix: Tensor) -> list[Tensor]:
        """The inverse of ``matrix`` for the input."""
        is_whole = len(self.tensors) == 1
        ranges = column_ranges(self.widths)
        parts = [matrix] if is_whole else [matrix[:, columns.start : columns.stop].contiguous() for columns in ranges]
        triples = zip(parts, self.input_shapes, self.tensors, strict=True)
        return self.with_attributes(
            [_laid_out_like(self.shaped(part, shape), tensor) for part, shape, tensor in triples]
        )

    def with_attributes(self, arguments: list[Tensor]) -> list[Tensor]:
        """``fn`` may read what the user has attached to ``x``, such as its units."""
        for argument, tensor in zip(arguments, self.tensors, strict=True):
            if type(tensor) is Tensor and vars(tensor):
                vars(argument).update(vars(tensor) | vars(argument))
        return arguments

    def members(self, fn: Callable[..., Any], *arguments: Tensor) -> list[Tensor]:
        """The tensors that ``fn`` returns."""
        result = fn(*arguments)
        members = _unpacked(result)
        for member in members:
            check_floating("fn(x)", member, may_be_complex=True)
        self.output_shapes = shapes = [_after_leading("fn(x)", member.shape, self.leading) for member in members]
        self.output_shape = shapes[0] if members[0] is result else (sum(map(math.prod, shapes)),)
        return members

    def call(self, fn: Callable[..., Any], matrix: Tensor) -> Tensor:
        """``fn`` from a matrix to a matrix."""
        return self.matrix(self.members(fn, *self.arguments(matrix)))

    def _flat(self, tensor: Tensor) -> Tensor:
        if tensor.ndim == 2 and len(self.leading) == 1:
            return tensor
        width = math.prod(tensor.shape[len(self.leading) :])
        return (tensor.movedim(self.axis, 0) if self.axis else tensor).reshape(self.count, width)

    def _check_kinds(self, point_dims: object) -> None:
        if isinstance(point_dims, bool) or not isinstance(point_dims, int) or point_dims < 0:
            raise ValueError(f"Expected `point_dims` to be a number of axes, from 0 on, but got {point_dims!r}.")
        if not self.tensors:
            raise ValueError("Expected `x` to be a tensor or a tuple of tensors, but got an empty one.")
        for tensor in self.tensors:
            check_floating("x", tensor)
        if len(self.tensors) > 1 and len(kinds := {(tensor.dtype, tensor.device) for tensor in self.tensors}) > 1:
            found = " and ".join(sorted(f"{dtype} on {device}" for dtype, device in kinds))
            raise TypeError(f"Expected the tensors of `x` to share one dtype and device, but got {found}.")


@lru_cache(256)
def _layout_of(
    shapes: tuple[Shape, ...], point_dims: int, is_tuple: bool
) -> tuple[Shape, tuple[Shape, ...], tuple[int, ...], Shape]:
    """The attributes ``leading``, ``input_shapes``, ``widths`` and ``point_shape``."""
    fullest = max(shapes, key=len)
    is_column = len(fullest) <= 1 and point_dims == 1
    if len(fullest) < point_dims and not is_column:
        raise ValueError(
            f"Expected `x` with at least `point_dims` = {point_dims} axes, but got shape {tuple(fullest)}."
        )
    leading = tuple(fullest if is_column else fullest[: len(fullest) - point_dims])
    input_shapes = tuple(_after_leading("x", shape, leading) for shape in shapes)
    widths = tuple(map(math.prod, input_shapes))
    return leading, input_shapes, widths, (sum(widths),) if is_tuple or is_column else input_shapes[0]


def _after_leading(name: str, shape: Shape, leading: Shape) -> Shape:
    shape = tuple(shape)
    trailing = shape[len(leading) :]
    if shape[: len(leading)] != leading or 0 in trailing:
        expected = ", ".join([*map(str, leading), "..."])
        raise ValueError(
            f"Expected `{name}` of shape ({expected}), with at least one number for each point, but got {shape}. If "
            "one point of `x` has several axes or none, say so with `point_dims`."
        )
    return trailing


def column_ranges(widths: Sequence[int]) -> list[range]:
    """Where tensors of these widths lie when they stand side by side."""
    return [range(end - width, end) for width, end in zip(widths, accumulate(widths), strict=True)]


def _axis_of_rows(leading: Shape) -> int:
    if len(leading) < 2 or (leading[0] >= _FEWEST_ROWS and math.prod(leading[1:]) <= _MOST_POINTS_IN_A_ROW):
        return 0
    return leading.index(max(leading))


def _unpacked(result: Any) -> list[Any]:
    if not isinstance(result, (tuple, list, dict)) or not result:
        return [result]
    return [member for item in (result.values() if isinstance(result, dict) else result) for member in _unpacked(item)]


def _laid_out_like(argument: Tensor, original: Tensor) -> Tensor:
    """With its axes in the same order in memory, which decides what ``randn_like`` or dropout draws for each entry."""
    if original.is_contiguous() or argument.stride() == original.stride() or max(original.shape) == original.numel():
        return argument
    strides = torch.empty_like(torch.empty_strided(original.shape, original.stride(), device="meta")).stride()
    order = sorted(range(original.ndim), key=lambda axis: -strides[axis])
    return argument.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
