"""What ``fn`` does to its input, as a list of steps that can be replayed on any chunk of rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward.steps import Step
from lightning_inputgrad.ops._forward.values import COMPLEX, Shape, Unsupported, Value

# Constants up to this size are copied, which also lays a weight out for the quickest product.
_LARGEST_COPY = 2**18


@dataclass(slots=True)
class Constant:
    value: Value
    original: Tensor
    # What `fn` saw, which assigning to `.data` does not change. A copy if NumPy could rewrite it unnoticed.
    seen: Tensor
    is_snapshot: bool

    def snapshot(self, device: torch.device, with_graph: bool) -> Tensor:
        """As a replay takes it. With a graph it is always a copy, so that the backward pass uses what ``fn`` saw."""
        dtype, is_async = self.value.dtype, device.type != "cpu"
        if with_graph and self.value.has_gradient:
            data = self.original.to(device, dtype, is_async, copy=True, memory_format=torch.contiguous_format)
        elif self.seen.numel() <= _LARGEST_COPY:
            data = self.seen.to(device, dtype, is_async, copy=True, memory_format=torch.contiguous_format)
        else:
            # What is only expanded must not be written out.
            stored = self.seen[tuple(slice(None if step else 1) for step in self.seen.stride())]
            data = stored.to(device, dtype, is_async, copy=with_graph or stored.is_inference()).expand(self.seen.shape)
        return data.view(1, *self.value.shape)

    def has_changed(self) -> bool:
        """Whether ``fn`` has given a weight other data since it used it."""
        if not self.value.has_gradient:
            return False
        if self.is_snapshot:
            return not torch.equal(self.original, self.seen)
        return self.original.data_ptr() != self.seen.data_ptr()


class Instruction(NamedTuple):
    step: Step
    reads: tuple[int, ...]
    writes: int


class Program:
    """``x`` holds the points. They form ``rows`` of equally many, and a replay never parts those of one row."""

    def __init__(self, x: Tensor, rows: int) -> None:
        self.points, self.rows, self.dtype, self.device = len(x), rows, x.dtype, x.device
        self.values = [Value(0, tuple(x.shape), 0, x.dtype, degree=1, has_gradient=True)]
        self.constants: list[Constant] = []
        self.instructions: list[Instruction] = []
        self.output = self.values[0]
        # Whether infinities are likely: a slope can be one, or a mask may hide one. Forward and reverse mode spread
        # them in different ways.
        self.has_poles = False
        # Whether the first step takes the input's value alone, and its slopes from the directions.
        self.takes_plain_input = False

    @property
    def widest_point(self) -> int:
        """The most entries that a jet of the replay has for each point and stream."""
        return max(self._widths())

    @property
    def mean_point(self) -> int:
        widths = self._widths()
        return sum(widths) // len(widths)

    def _widths(self) -> list[int]:
        results = [self.values[instruction.writes] for instruction in self.instructions]
        jets = results if self.takes_plain_input else [self.values[0], *results]
        return [math.ceil(math.prod(jet.shape) / self.points) for jet in jets if jet.axis is not None]

    @property
    def has_trainable_constants(self) -> bool:
        return any(constant.value.has_gradient for constant in self.constants)

    def constant(self, tensor: Tensor, ndim: int, axis: int | None, laps: int = 1) -> Value:
        """Add a tensor that does not depend on the input, with leading axes of length 1 up to ``ndim``."""
        if tensor.ndim and tensor.device != self.device:
            raise Unsupported("it uses a tensor on another device")
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        if tensor.is_complex():
            dtype = COMPLEX[self.dtype]
        shape = (1,) * (ndim - tensor.ndim) + tuple(tensor.shape)
        value = Value(len(self.values), shape, axis, dtype, 0, tensor.requires_grad, laps)
        self.values.append(value)
        seen, is_exported = tensor.detach(), _is_exported(tensor)
        self.constants.append(Constant(value, tensor, seen.clone() if is_exported else seen, is_exported))
        return value

    def add(
        self, step: Step, operands: Sequence[Value], shape: Shape, axis: int | None, laps: int | None = None
    ) -> Value:
        """Add a step. Its result has the ``laps`` of its operands, unless they are given."""
        slots, _, _, _, degrees, gradients, _ = zip(*operands, strict=True)
        found = {operand.laps for operand in operands if operand.axis is not None} or {1}
        if len(found) > 1:
            raise Unsupported("its operands have their rows in different orders")
        has_gradient = step.has_adjoint and any(gradients)
        dtype, degree = step.dtype(operands), step.degree(degrees)
        value = Value(len(self.values), shape, axis, dtype, degree, has_gradient, laps or found.pop())
        self.values.append(value)
        self.instructions.append(Instruction(step, slots, value.slot))
        return value

    def finish(self, output: Value) -> None:
        """Drop all that ``output`` does not depend on."""
        needed = {0, output.slot}
        for instruction in reversed(self.instructions):
            if instruction.writes in needed:
                needed.update(instruction.reads)
        self.instructions = [instruction for instruction in self.instructions if instruction.writes in needed]
        self.constants = [constant for constant in self.constants if constant.value.slot in needed]
        self.output = output
        if any(not constant.is_snapshot and _is_exported(constant.seen) for constant in self.constants):
            raise Unsupported("`fn` hands a constant to NumPy after using it")
        if any(constant.has_changed() for constant in self.constants):
            raise Unsupported("`fn` gives a weight other data after using it")


def _is_exported(tensor: Tensor) -> bool:
    # Torch pins the size of memory that it shares with NumPy.
    return not tensor.untyped_storage().resizable()
