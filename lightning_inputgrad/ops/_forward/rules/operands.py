"""Helpers for rules. They give the operands of a step the same number of axes, with their rows on the same one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward import steps
from lightning_inputgrad.ops._forward.derivatives import TENSOR, Elementwise
from lightning_inputgrad.ops._forward.program import COMPLEX, Program, Value
from lightning_inputgrad.ops._protocol import Shape, Unsupported

_ATEN = torch.ops.aten
Operand = Value | Tensor | complex


class OperandNumber(float):
    """A number that ``fn`` has passed to an operation. It may change from call to call without a new recording."""


def inner_axis(value: Value, dim: int) -> int:
    dim %= len(value.shape)
    if dim == value.axis:
        raise Unsupported("it works across rows")
    return dim


def with_rows_open(shape: Sequence[int], axis: int | None) -> Shape:
    return tuple(-1 if dim == axis else length for dim, length in enumerate(shape))


def reshaped(
    program: Program, value: Value, shape: Sequence[int], axis: int | None, batch_repeats: int | None = None
) -> Value:
    if tuple(shape) == value.shape and axis == value.axis:
        return value
    open_shape = with_rows_open(shape, axis)
    step = steps.Rearrange(lambda jet: jet.reshape(len(jet), *open_shape), Tensor.reshape, is_view=True)
    return program.add(step, [value], tuple(shape), axis, batch_repeats)


def batch_repeats_of(operands: Sequence[Any]) -> int:
    return next(
        operand.batch_repeats for operand in operands if isinstance(operand, Value) and operand.axis is not None
    )


def aligned(program: Program, operands: Sequence[Operand]) -> tuple[list[Value], Shape, int]:
    """The operands as values, the shape that they broadcast to, and its axis of rows."""
    shapes = [tuple(getattr(operand, "shape", ())) for operand in operands]
    ndim = max(map(len, shapes))
    shapes = [(1,) * (ndim - len(shape)) + shape for shape in shapes]
    shape = tuple(map(max, zip(*shapes, strict=True)))
    axes = {
        operand.axis + ndim - len(operand.shape)
        for operand in operands
        if isinstance(operand, Value) and operand.axis is not None
    }
    axis = axes.pop()
    values = []
    for operand, padded in zip(operands, shapes, strict=True):
        if not isinstance(operand, Value):
            values.append(
                as_constant(program, operand, ndim, axis if padded[axis] > 1 else None, batch_repeats_of(operands))
            )
        elif axes or (operand.axis is not None and padded[axis] != shape[axis]):
            raise Unsupported("it broadcasts across rows")
        else:
            values.append(reshaped(program, operand, padded, None if operand.axis is None else axis))
    return values, shape, axis


def as_constant(program: Program, operand: Any, ndim: int, axis: int | None, batch_repeats: int) -> Value:
    if isinstance(operand, Tensor):
        return program.constant(operand, ndim, axis, batch_repeats)
    dtype = COMPLEX[program.dtype] if isinstance(operand, complex) else program.dtype
    value = program.constant(torch.full((), operand, dtype=dtype, device=program.device), ndim, axis, batch_repeats)
    if type(operand) is OperandNumber:
        program.operand_numbers[value.slot] = operand
    return value


def plain(program: Program, function: Callable[..., Tensor], dtype: torch.dtype, *operands: Operand) -> Value:
    """A pointwise function of the operands' values, which autograd does not follow."""
    return program.add(steps.Plain(function, dtype), *aligned(program, operands))


def detached(program: Program, value: Value) -> Value:
    if not value.has_gradient:
        return value
    return program.add(steps.Plain(Elementwise(_ATEN.clone.default), value.dtype), [value], value.shape, value.axis)


def as_float(program: Program, value: Value) -> Value:
    if value.dtype == program.dtype or value.dtype.is_complex:
        return value
    return cast(program, value, program.dtype)


def cast(program: Program, value: Value, dtype: torch.dtype) -> Value:
    function = Elementwise(_ATEN.to.dtype, (TENSOR, dtype))
    return program.add(steps.Plain(function, dtype), [value], value.shape, value.axis)


def as_complex(program: Program, value: Value) -> Value:
    if value.dtype.is_complex:
        return value
    dtype = COMPLEX[program.dtype]
    step = steps.LinearMap(lambda jet: jet.to(dtype), lambda gradient, _: gradient.real.contiguous(), dtype=dtype)
    return program.add(step, [as_float(program, value)], value.shape, value.axis)


def promoted(program: Program, values: Sequence[Value]) -> list[Value]:
    """In the program's dtype, or in its complex one if any of them is complex."""
    convert = as_complex if any(value.dtype.is_complex for value in values) else as_float
    return [convert(program, value) for value in values]


def with_same_coeffs(program: Program, values: list[Value]) -> list[Value]:
    if not any(value.degree for value in values):
        return values
    return [value if value.degree else program.add(steps.Lift(), [value], value.shape, value.axis) for value in values]
