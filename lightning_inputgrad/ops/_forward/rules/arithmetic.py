"""Rules for arithmetic, pointwise functions, matrix products and sums.

Quotients, powers and logarithms work on ``x / x0``, where ``x0`` is the value of ``x`` as a constant. That is exact,
and no power of ``x0`` can leave the range of the dtype while the result is still inside it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward import derivatives, steps
from lightning_inputgrad.ops._forward.derivatives import TENSOR, Elementwise
from lightning_inputgrad.ops._forward.program import Program, Value
from lightning_inputgrad.ops._forward.rules.operands import (
    Operand,
    aligned,
    as_float,
    batch_repeats_of,
    detached,
    inner_axis,
    plain,
    promoted,
    reshaped,
    with_same_coeffs,
)
from lightning_inputgrad.ops._forward.rules.registry import Rule, primitive, register
from lightning_inputgrad.ops._protocol import Unsupported

_ATEN = torch.ops.aten
_EXTREME_FACTOR = 1e5


def pointwise(program: Program, value: Value, function: derivatives.DerivativeRule) -> Value:
    return program.add(steps.Pointwise(function), [value], value.shape, value.axis)


def written_out(
    function: Callable[..., list[Tensor]], program: Program, value: Value, *args: Any, **kwargs: Any
) -> Value:
    step = steps.Pointwise(derivatives.with_options(function, *args, **kwargs), can_fuse=not value.dtype.is_complex)
    if function is derivatives.softplus:
        step.before_layers = derivatives.with_options(derivatives.softplus_without_denormals, *args, **kwargs)
    return program.add(step, [value], value.shape, value.axis)


def _magnitude(z: Tensor) -> Any:
    return (z.real.square() + z.imag.square()).sqrt() if z.is_complex() else NotImplemented


def _binary(program: Program, step: steps.Step, a: Operand, b: Operand) -> Value:
    if isinstance(b, float) and b and not isinstance(step, steps.Add):
        program.has_extreme_factor |= not 1 / _EXTREME_FACTOR < abs(b) < _EXTREME_FACTOR
    values, shape, axis = aligned(program, (a, b))
    return program.add(step, promoted(program, values), shape, axis)


def _comes_first(a: Operand, b: Operand) -> bool:
    """Steps want the operand with derivatives on the left, and otherwise a ``Value``."""
    return isinstance(a, Value) and (a.degree > 0 or not isinstance(b, Value) or not b.degree)


def add(program: Program, a: Operand, b: Operand, alpha: float = 1) -> Value:
    if _comes_first(a, b):
        return _binary(program, steps.Add(alpha), a, b)
    return _binary(program, steps.Add(), b if alpha == 1 else multiply(program, b, alpha), a)


def multiply(program: Program, a: Operand, b: Operand) -> Value:
    return _binary(program, steps.Multiply(), *((a, b) if _comes_first(a, b) else (b, a)))


def divide(program: Program, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise Unsupported("it rounds")
    if isinstance(b, Tensor) and b.requires_grad:
        (a, b), _, _ = aligned(program, (a, b))
    if not isinstance(b, Value) or not b.has_gradient:
        return _binary(program, steps.Divide(), a, b)
    scale, ratio = _relative(program, b)
    inverse = pointwise(program, ratio, derivatives.with_options(derivatives.power, -1))
    return multiply(program, _binary(program, steps.Divide(), a, scale), inverse)


def _relative(program: Program, value: Value) -> tuple[Value, Value]:
    program.has_poles = True
    scale = detached(program, value)
    return scale, program.add(steps.Divide(), [value, scale], value.shape, value.axis)


def _power(program: Program, base: Operand, exponent: Operand) -> Value:
    if isinstance(base, Value) and isinstance(exponent, (int, float)):
        function = derivatives.with_options(derivatives.power, exponent)
        if exponent == 0:
            return add(program, multiply(program, base, 0), 1)
        if exponent > 0 and exponent == int(exponent):
            return pointwise(program, base, function)
        scale, ratio = _relative(program, base)
        factor = plain(program, Elementwise(_ATEN.pow.Tensor_Scalar, (TENSOR, exponent)), base.dtype, scale)
        return multiply(program, pointwise(program, ratio, function), factor)
    if isinstance(base, (int, float)):
        if base <= 0:
            raise Unsupported("its base is not positive")
        return pointwise(program, multiply(program, exponent, math.log(base)), derivatives.EXP)
    (base, exponent), _, _ = aligned(program, (base, exponent))
    if base.dtype.is_complex or exponent.dtype.is_complex:
        raise Unsupported("it is a complex power")
    base = as_float(program, base)
    exponent = as_float(program, exponent)
    if exponent.has_gradient:
        return pointwise(program, multiply(program, exponent, _log(program, base)), derivatives.EXP)
    # A negative base is fine in this form.
    scale, ratio = _relative(program, base)
    growth = pointwise(
        program, multiply(program, pointwise(program, ratio, derivatives.log), exponent), derivatives.EXP
    )
    return multiply(program, growth, plain(program, Elementwise(_ATEN.pow.Tensor_Tensor), base.dtype, scale, exponent))


def _log(program: Program, value: Value, shift: float = 0) -> Value:
    exact = steps.Plain(Elementwise(_ATEN.log1p.default if shift else _ATEN.log.default), value.dtype)
    logarithm = program.add(exact, [value], value.shape, value.axis)
    _, ratio = _relative(program, add(program, value, shift) if shift else value)
    return program.add(steps.Add(), [pointwise(program, ratio, derivatives.log), logarithm], value.shape, value.axis)


def _where(program: Program, mask: Operand, a: Operand, b: Operand) -> Value:
    (condition, *choices), shape, axis = aligned(program, (mask, a, b))
    program.has_poles = True
    return program.add(steps.Where(), [condition, *with_same_coeffs(program, promoted(program, choices))], shape, axis)


def _matmul(program: Program, a: Value | Tensor, b: Value | Tensor) -> Value:
    """For two matrices, or two batches of them."""
    ndim = len(a.shape)
    shape = (*a.shape[:-1], b.shape[-1])
    if a.dtype != b.dtype:
        raise Unsupported("its factors differ in dtype")
    axes = {factor.axis for factor in (a, b) if isinstance(factor, Value)}
    axis, *others = axes
    is_pair = isinstance(a, Value) and isinstance(b, Value)
    is_batched = ndim == 3 and axis == 0
    if others or not (is_batched or (not is_pair and axis == ndim - (2 if isinstance(a, Value) else 1))):
        raise Unsupported("it works across rows")
    if ndim == 2 and axis == 0:
        return _layer(program, a, b)
    factors = [
        factor
        if isinstance(factor, Value)
        else program.constant(factor, ndim, 0 if is_batched else None, batch_repeats_of((a, b)))
        for factor in (a, b)
    ]
    return program.add(steps.MatrixProduct(), factors, shape, axis)


def _layer(program: Program, rows: Any, matrix: Any, *bias: Tensor) -> Value:
    # Taking the weight itself, and not its transpose, saves autograd a node and a copy in each call.
    weight, _ = program.transposes.get(id(matrix), (matrix, None))
    operands = [rows, *(program.constant(tensor, 2, None) for tensor in (weight, *bias))]
    return program.add(steps.Linear(weight is not matrix), operands, (rows.shape[0], matrix.shape[1]), 0)


def _addmm(program: Program, bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Value:
    if not isinstance(a, Value) and not isinstance(b, Value):
        raise Unsupported("neither factor depends on the input")
    is_layer = isinstance(a, Value) and a.axis == 0 and isinstance(b, Tensor) and isinstance(bias, Tensor)
    if is_layer and alpha == beta == 1 and b.ndim == 2 and bias.shape == b.shape[1:] and a.dtype == b.dtype:
        return _layer(program, a, b, bias)
    product = _matmul(program, a, b)
    product = product if alpha == 1 else multiply(program, product, alpha)
    return add(program, product, bias, beta) if beta else product


def _reduce(
    program: Program, step: Callable[[list[int]], steps.Step], value: Value, dims: Sequence[int] | None, keepdim: bool
) -> Value:
    axes = [inner_axis(value, dim) for dim in dims or range(len(value.shape))]
    shape = tuple(1 if dim in axes else length for dim, length in enumerate(value.shape))
    result = program.add(step([dim + 1 for dim in axes]), [value], shape, value.axis)
    if keepdim:
        return result
    remaining = [dim for dim in range(len(shape)) if dim not in axes]
    return reshaped(program, result, [shape[dim] for dim in remaining], remaining.index(value.axis))  # type: ignore[arg-type]


def total(program: Program, value: Value, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return _reduce(program, steps.Sum, value if dtype is None else as_float(program, value), dims, keepdim)


def _extreme(name: str, program: Program, value: Value, dims: Sequence[int] = (), keepdim: bool = False) -> Value:
    step = partial(steps.Extreme, name, value.dtype)
    if not value.has_gradient:
        return _reduce(program, step, value, dims, keepdim)
    # Entries that tie share the derivative, as in autograd.
    extreme = _reduce(program, step, value, dims, keepdim=True)
    is_chosen = plain(program, Elementwise(_ATEN.eq.Tensor), torch.bool, value, extreme)
    chosen_sum = total(program, _where(program, is_chosen, value, 0), dims, keepdim)
    return divide(program, chosen_sum, total(program, as_float(program, is_chosen), dims, keepdim))


def _position(name: str, program: Program, value: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _reduce(program, partial(steps.Extreme, name, torch.int64), value, None if dim is None else [dim], keepdim)


_arithmetic = partial(primitive, takes_complex=True, takes_any_number=True)
register(
    {
        **{
            name: primitive(partial(written_out, function), takes_complex=name in derivatives.HOLOMORPHIC)
            for name, function in derivatives.WRITTEN_OUT.items()
        },
        "abs": Rule(_magnitude, partial(written_out, derivatives.WRITTEN_OUT["abs"]), takes_complex=True),
        "add": _arithmetic(add),
        "addmm": primitive(_addmm, takes_complex=True),
        "amax": primitive(partial(_extreme, "amax")),
        "amin": primitive(partial(_extreme, "amin")),
        "argmax": primitive(partial(_position, "argmax")),
        "argmin": primitive(partial(_position, "argmin")),
        "baddbmm": primitive(_addmm, takes_complex=True),
        "bmm": primitive(_matmul, takes_complex=True),
        "div": _arithmetic(divide),
        "log": primitive(_log, takes_complex=True),
        "log1p": primitive(partial(_log, shift=1)),
        "mm": primitive(_matmul, takes_complex=True),
        "mul": _arithmetic(multiply),
        "neg": primitive(lambda program, value: multiply(program, value, -1), takes_complex=True),
        "pow": primitive(_power, takes_complex=True),
        "reciprocal": primitive(lambda program, value: _power(program, value, -1), takes_complex=True),
        "rsqrt": primitive(lambda program, value: _power(program, value, -0.5), takes_complex=True),
        "rsub": _arithmetic(lambda program, a, b, alpha=1: add(program, b, a, -alpha)),
        "sqrt": primitive(lambda program, value: _power(program, value, 0.5), takes_complex=True),
        "sub": _arithmetic(lambda program, a, b, alpha=1: add(program, a, b, -alpha)),
        "sum": primitive(total, takes_complex=True),
        "where": primitive(_where),
    }
)
