"""Rules that pick entries by indices, which may depend on the input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward import steps
from lightning_inputgrad.ops._forward.program import Program, Value
from lightning_inputgrad.ops._forward.rules.operands import aligned, inner_axis, plain
from lightning_inputgrad.ops._forward.rules.rearranging import moving
from lightning_inputgrad.ops._forward.rules.registry import primitive, register
from lightning_inputgrad.ops._forward.steps import Flags, Gradients, Saved, Setting
from lightning_inputgrad.ops._protocol import Unsupported

_ATEN = torch.ops.aten


@dataclass
class Lookup(steps.Step):
    """Indexes a constant table, after its first ``skipped`` axes. Its operands are the indices and the table."""

    skipped: int

    def keeps(self, wanted: Flags) -> Sequence[int]:
        return range(len(wanted) - 1)

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        *indices, table = operands
        return _ATEN.index(table, self._indices(indices))

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        indices = self._indices(list(saved.kept.values()))
        of_table = _ATEN.index_put_(gradient.new_zeros(saved.shapes[-1]), indices, gradient, True)
        return *[None] * len(saved.kept), of_table

    def _indices(self, jets: list[Tensor]) -> list[Tensor | None]:
        return [*[None] * (1 + self.skipped), *(jet[0] for jet in jets)]


def take(program: Program, source: Any, dim: int, index: Any, sparse_grad: bool = False) -> Value:
    traced = source if isinstance(source, Value) else index
    dim = inner_axis(traced, dim)
    axis = traced.axis or 0
    operands = [
        operand if isinstance(operand, Value) else program.constant(operand, operand.ndim, axis, traced.batch_repeats)
        for operand in (index, source)
    ]
    if sparse_grad or any((operand.axis, operand.shape[axis]) != (axis, traced.shape[axis]) for operand in operands):
        raise Unsupported("it picks rows, or has a sparse gradient")
    return program.add(steps.Take(dim + 1), operands, tuple(index.shape), axis)


_index_by_constants = moving(
    _ATEN.index.Tensor, lambda indices: [dim for dim, index in enumerate(indices) if index is not None]
)
_select_by_constants = moving(_ATEN.index_select, lambda dim, index: [dim])


def _index(program: Program, source: Value | Tensor, indices: list[Any]) -> Value:
    if isinstance(source, Value):
        return _index_by_constants(program, source, indices)
    skipped = next(dim for dim, index in enumerate(indices) if index is not None)
    if any(index is None or index.dtype == torch.bool for index in indices[skipped:]):
        raise Unsupported("it has a mask or a slice among its indices")
    values, shape, axis = aligned(program, indices[skipped:])
    table = program.constant(source, source.ndim, None)
    shape = (*source.shape[:skipped], *shape, *source.shape[len(indices) :])
    return program.add(Lookup(skipped), [*values, table], shape, skipped + axis)


def _index_select(program: Program, source: Value | Tensor, dim: int, index: Any) -> Value:
    if isinstance(source, Value):
        return _select_by_constants(program, source, dim, index)
    return _index(program, source, [*[None] * (dim % source.ndim), index])


def _embedding(program: Program, table: Any, index: Any, padding: int = -1, *options: bool) -> Value:
    if isinstance(table, Value) or (table.requires_grad and (padding != -1 or any(options))):
        raise Unsupported("its table depends on the input, or has a gradient of a special kind")
    return _index(program, table, [index])


def _bucketize(program: Program, value: Any, boundaries: Any, **options: Any) -> Value:
    if isinstance(boundaries, Value) or boundaries.ndim != 1 or options.get("sorter") is not None:
        raise Unsupported("its boundaries are not one sorted, constant vector")
    fixed = boundaries.detach().clone()
    dtype = torch.int32 if options.get("out_int32") else torch.int64
    return plain(program, lambda tensor: torch.searchsorted(fixed, tensor.contiguous(), **options), dtype, value)


register(
    {
        "bucketize": primitive(_bucketize, reads_constants=True),
        "embedding": primitive(_embedding),
        "gather": primitive(take),
        "index": primitive(_index, takes_complex=True, reads_constants=True),
        "index_select": primitive(_index_select, takes_complex=True, reads_constants=True),
        "searchsorted": primitive(
            lambda program, boundaries, value, **options: _bucketize(program, value, boundaries, **options),
            reads_constants=True,
        ),
    }
)
