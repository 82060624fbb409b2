"""Rules that move values around. Derivatives move with them, and each row's entries must stay together."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward import steps
from lightning_inputgrad.ops._forward.derivatives import Elementwise
from lightning_inputgrad.ops._forward.program import Program, Value
from lightning_inputgrad.ops._forward.rules.operands import (
    Operand,
    aligned,
    as_complex,
    as_float,
    cast,
    inner_axis,
    promoted,
    reshaped,
    with_rows_open,
    with_same_coeffs,
)
from lightning_inputgrad.ops._forward.rules.registry import primitive, register
from lightning_inputgrad.ops._protocol import Unsupported

_ATEN = torch.ops.aten


def _same(program: Program, value: Value, **_: Any) -> Value:
    return value


def _cast(program: Program, value: Value, dtype: torch.dtype | None = None, **_: Any) -> Value:
    if dtype is None or dtype == value.dtype:
        return value
    if value.dtype.is_complex:
        raise Unsupported("it casts complex numbers")
    if dtype.is_complex:
        return as_complex(program, value)
    return cast(program, value, dtype)


def view(program: Program, value: Value, shape: Sequence[int]) -> Value:
    shape = [math.prod(value.shape) // -math.prod(shape) if length == -1 else length for length in shape]
    # How often the flattened tensor runs through all rows. An axis may take some of that, but not split the rows.
    passes = math.prod(value.shape[: value.axis]) * value.batch_repeats
    for axis, length in sorted(enumerate(shape), key=lambda entry: math.prod(shape[: entry[0]]) != passes):
        batch_repeats, rest = divmod(passes, math.prod(shape[:axis]))
        if batch_repeats and not rest and length % (batch_repeats * program.rows) == 0:
            return reshaped(program, value, shape, axis, batch_repeats)
    raise Unsupported("it mixes the rows with another dimension")


def _unsqueeze(program: Program, value: Value, dim: int) -> Value:
    dim %= len(value.shape) + 1
    return reshaped(program, value, (*value.shape[:dim], 1, *value.shape[dim:]), _rows(value) + (dim <= _rows(value)))


def _squeeze(program: Program, value: Value, dims: int | Sequence[int] | None = None) -> Value:
    every = range(len(value.shape))
    chosen = every if dims is None else [every[dim] for dim in ([dims] if isinstance(dims, int) else dims)]
    return view(program, value, [length for dim, length in enumerate(value.shape) if length != 1 or dim not in chosen])


def _rows(value: Value) -> int:
    assert value.axis is not None
    return value.axis


def _permute(program: Program, value: Value, dims: Sequence[int]) -> Value:
    dims = [dim % len(dims) for dim in dims]
    shape = tuple(value.shape[dim] for dim in dims)
    axes = [0, *(dim + 1 for dim in dims)]
    inverse = [axes.index(axis) for axis in range(len(axes))]
    step = steps.Rearrange(lambda jet: jet.permute(axes), lambda gradient, _: gradient.permute(inverse), is_view=True)
    return program.add(step, [value], shape, dims.index(_rows(value)))


def _transpose(program: Program, value: Value, one: int = 0, other: int = -1) -> Value:
    dims = list(range(len(value.shape)))
    dims[one], dims[other] = dims[other], dims[one]
    return _permute(program, value, dims)


def expand(program: Program, value: Value, shape: Sequence[int], implicit: bool = False) -> Value:
    added = len(shape) - len(value.shape)
    value = reshaped(program, value, (1,) * added + value.shape, _rows(value) + added)
    shape = tuple(current if length == -1 else length for current, length in zip(value.shape, shape, strict=True))
    if shape[_rows(value)] != value.shape[_rows(value)]:
        raise Unsupported("it broadcasts across rows")
    if shape == value.shape:
        return value
    open_shape = with_rows_open(shape, value.axis)
    step = steps.Rearrange(
        lambda jet: jet.expand(-1, *open_shape).clone(memory_format=torch.contiguous_format), Tensor.sum_to_size
    )
    return program.add(step, [value], shape, value.axis)


def sliced(program: Program, value: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    kept = range(value.shape[dim])[start:end:step]
    if len(kept) == value.shape[dim]:
        return value
    dim = inner_axis(value, dim)
    index = (slice(None),) * (dim + 1) + (slice(kept.start, kept.stop, step),)

    def adjoint(gradient: Tensor, shape: torch.Size) -> Tensor:
        whole = gradient.new_zeros(shape)
        whole[index] = gradient
        return whole

    picking = steps.Rearrange(lambda jet: jet[index].clone(), adjoint, drops_entries=True)
    return program.add(picking, [value], (*value.shape[:dim], len(kept), *value.shape[dim + 1 :]), value.axis)


def _select(program: Program, value: Value, dim: int, index: int) -> Value:
    dim = inner_axis(value, dim)
    index %= value.shape[dim]
    shape = value.shape[:dim] + value.shape[dim + 1 :]
    return reshaped(program, sliced(program, value, dim, index, index + 1), shape, _rows(value) - (dim < _rows(value)))


def _split(program: Program, value: Value, sizes: int | Sequence[int], dim: int = 0) -> list[Value]:
    sizes = [sizes] * math.ceil(value.shape[dim] / sizes) if isinstance(sizes, int) else sizes
    return [sliced(program, value, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def join(program: Program, operands: Sequence[Value | Tensor], dim: int = 0) -> Value:
    first = next(operand for operand in operands if isinstance(operand, Value))
    dim = inner_axis(first, dim)
    ndim = len(first.shape)
    parts = [part for part in operands if math.prod(part.shape)]
    values = [
        part if isinstance(part, Value) else program.constant(part, ndim, first.axis, first.batch_repeats)
        for part in parts
    ]
    if any(value.axis != first.axis for value in values):
        raise Unsupported("it joins rows with another dimension")
    shape = (*first.shape[:dim], sum(value.shape[dim] for value in values), *first.shape[dim + 1 :])
    if any(value.dtype.is_floating_point or value.dtype.is_complex for value in values):
        values = promoted(program, values)
    return program.add(steps.Join(dim + 1), with_same_coeffs(program, values), shape, first.axis)


def _copy(program: Program, target: Value, source: Operand, non_blocking: bool = False) -> Value:
    (_, value), shape, axis = aligned(program, (target, source))
    if value.axis is None:  # the same for every row, so it takes its rows from a column of zeros
        zeros = program.add(steps.Plain(Elementwise(_ATEN.zeros_like.default), program.dtype), [target], shape, axis)
        return program.add(steps.Add(), [zeros, as_float(program, value)], shape, axis)
    return expand(program, as_float(program, value), shape)


def gather(program: Program, flat: Value, index: Tensor) -> Value:
    """The entries ``index``, of any shape, of each row of a matrix."""
    columns = index.flatten()
    step = steps.Rearrange(
        lambda jet: jet.gather(2, columns.to(jet.device).expand(*jet.shape[:2], -1)),
        lambda gradient, shape: gradient.new_zeros(shape).scatter_add_(2, columns.expand_as(gradient), gradient),
        drops_entries=True,
    )
    picked = program.add(step, [flat], (flat.shape[0], len(columns)), 0)
    return reshaped(program, picked, (flat.shape[0], *index.shape), 0)


def as_matrix(program: Program, value: Value) -> Value:
    if value.axis != 0:
        raise Unsupported("its rows are not on the first axis")
    return reshaped(program, value, (value.shape[0], math.prod(value.shape[1:])), 0)


def _moved(program: Program, value: Value, dims: Sequence[int], move: Callable, filler: float | None = None) -> Value:
    """Any ``move`` along ``dims``. It runs once on the positions within a row, with 0 for what it fills in."""
    for dim in dims:
        inner_axis(value, dim)
    flat = as_matrix(program, value)
    positions = torch.arange(flat.shape[1], device=program.device) + (filler is not None)
    index = move(positions.view(1, *value.shape[1:]))
    if len(index) != 1:
        raise Unsupported("it moves the rows to another axis")
    if filler is not None:
        column = torch.full((), filler, dtype=program.dtype, device=program.device).expand(flat.shape[0], 1)
        flat = join(program, [column, flat], 1)
    return gather(program, flat, index[0])


def moving(operation: Any, dims_of: Callable[..., Sequence[int]], filler: float | None = None) -> Callable[..., Value]:
    def rule(program: Program, value: Any, *args: Any) -> Value:
        flat = (item for arg in args for item in (arg if isinstance(arg, list) else [arg]))
        if not isinstance(value, Value) or any(isinstance(item, Value) for item in flat):
            raise Unsupported("its indices depend on the input")
        return _moved(program, value, dims_of(*args), lambda positions: operation(positions, *args), filler)

    return rule


def _padded_dims(padding: Sequence[int]) -> range:
    return range(-(len(padding) // 2), 0)


def _pad(program: Program, value: Value, padding: Sequence[int], filler: float = 0) -> Value:
    # Pairs of zeros leave their axis alone, which may be that of the rows.
    dims = [-1 - pair for pair in range(len(padding) // 2) if any(padding[2 * pair : 2 * pair + 2])]
    return _moved(program, value, dims, lambda positions: _ATEN.constant_pad_nd(positions, padding), filler)


def _pad_from_inside(operation: Any, positions: Tensor, padding: Sequence[int]) -> Tensor:
    return operation(positions.double(), padding).long()  # these have no kernels for integers


def _repeated_dims(counts: Sequence[int]) -> list[int]:
    return [dim - len(counts) for dim, count in enumerate(counts) if count != 1]


def _repeat(program: Program, value: Value, counts: Sequence[int]) -> Value:
    if len(counts) != len(value.shape):
        raise Unsupported("it moves the rows to another axis")
    return _moved(program, value, _repeated_dims(counts), lambda positions: positions.repeat(counts))


def _diag_embed_dims(offset: int = 0, *dims: int) -> list[int]:
    if dims:
        raise Unsupported("it chooses its own axes")
    return [-1]


register(
    {
        "_to_copy": primitive(_cast, takes_complex=True),
        "_unsafe_view": primitive(view, is_view=True, takes_complex=True),
        "alias": primitive(_same, takes_complex=True),
        "cat": primitive(join, takes_complex=True),
        "clone": primitive(_same, is_copy=True, takes_complex=True),
        "constant_pad_nd": primitive(_pad),
        "copy": primitive(_copy, is_copy=True),
        "diag_embed": primitive(moving(_ATEN.diag_embed, _diag_embed_dims, 0)),
        "diagonal": primitive(moving(_ATEN.diagonal, lambda offset=0, one=0, other=1: [one, other])),
        "expand": primitive(expand, takes_complex=True),
        "fill": primitive(_copy),
        "flip": primitive(moving(_ATEN.flip, list), takes_complex=True),
        "permute": primitive(_permute, takes_complex=True),
        "repeat": primitive(_repeat, takes_complex=True),
        "roll": primitive(moving(_ATEN.roll, lambda shifts, dims=(): dims or [0])),
        "select": primitive(_select, takes_complex=True),
        "slice": primitive(sliced, takes_complex=True),
        "split": primitive(_split, returns_list=True, takes_complex=True),
        "split_with_sizes": primitive(_split, returns_list=True, takes_complex=True),
        "squeeze": primitive(_squeeze, takes_complex=True),
        "t": primitive(_transpose, takes_complex=True),
        "transpose": primitive(_transpose, takes_complex=True),
        "tril": primitive(moving(_ATEN.tril, lambda diagonal=0: [-2, -1], 0)),
        "triu": primitive(moving(_ATEN.triu, lambda diagonal=0: [-2, -1], 0)),
        "unbind": primitive(
            lambda program, value, dim=0: [
                _select(program, value, dim, index) for index in range(value.shape[inner_axis(value, dim)])
            ],
            returns_list=True,
            takes_complex=True,
        ),
        "unsafe_split": primitive(_split, is_view=True, returns_list=True, takes_complex=True),
        "unsqueeze": primitive(_unsqueeze, takes_complex=True),
        "view": primitive(view, takes_complex=True),
        "zero": primitive(lambda program, value: _copy(program, value, 0)),
        **{
            name: primitive(moving(partial(_pad_from_inside, getattr(_ATEN, name)), _padded_dims))
            for name in (f"{kind}_pad{count}d" for kind in ("reflection", "replication") for count in (1, 2))
        },
    }
)
