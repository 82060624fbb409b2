"""What ``fn`` does to its input, as a list of steps that can be replayed on any chunk of rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward.steps import Step
from lightning_inputgrad.ops._forward.values import Shape, Unsupported, Value

# Constants up to this size are copied, which also lays a weight out for the quickest product.
_LARGEST_COPY = 2**18


@dataclass(slots=True)
class Constant:
    value: Value
    original: Tensor
    # What `fn` saw, which assigning to `.data` does not change. A copy if NumPy could rewrite it unnoticed.
    seen: Tensor
    is_snapshot: bool

    @property
    def is_copied(self) -> bool:
        return self.is_snapshot or self.seen.numel() <= _LARGEST_COPY or self.seen.is_inference()

    def data(self, device: torch.device) -> Tensor:
        """As a replay takes it."""
        layout = torch.contiguous_format if self.is_copied else torch.preserve_format
        data = self.seen.to(device, self.value.dtype, device.type != "cpu", self.is_copied, memory_format=layout)
        return data.view(1, *self.value.shape)


class Instruction(NamedTuple):
    step: Step
    reads: tuple[int, ...]
    writes: int


class Program:
    def __init__(self, x: Tensor) -> None:
        self.rows, self.dtype, self.device = len(x), x.dtype, x.device
        self.values = [Value(0, tuple(x.shape), 0, x.dtype, degree=1, has_gradient=True)]
        self.constants: list[Constant] = []
        self.instructions: list[Instruction] = []
        self.output = self.values[0]
        # Whether a slope can be infinite. Forward and reverse mode then spread NaN in different ways.
        self.has_poles = False
        # Puts back what `fn` drew, so that dropout has the same mask if autograd takes over.
        self.rewind_generator: Callable[[], object] = lambda: None

    @property
    def widest_row(self) -> int:
        return max(math.prod(value.shape) // self.rows for value in self.values if value.axis is not None)

    @property
    def has_trainable_constants(self) -> bool:
        return any(constant.value.has_gradient for constant in self.constants)

    def constant(self, tensor: Tensor, ndim: int, axis: int | None) -> Value:
        """Add a tensor that does not depend on the input, with leading axes of length 1 up to ``ndim``."""
        if tensor.ndim and tensor.device != self.device:
            raise Unsupported("it uses a tensor on another device")
        dtype = torch.bool if tensor.dtype == torch.bool else self.dtype
        shape = (1,) * (ndim - tensor.ndim) + tuple(tensor.shape)
        value = Value(len(self.values), shape, axis, dtype, 0, tensor.requires_grad)
        self.values.append(value)
        seen, is_exported = tensor.detach(), _is_exported(tensor)
        self.constants.append(Constant(value, tensor, seen.clone() if is_exported else seen, is_exported))
        return value

    def add(self, step: Step, operands: Sequence[Value], shape: Shape, axis: int | None) -> Value:
        slots, _, _, _, degrees, gradients = zip(*operands, strict=True)
        has_gradient = step.has_adjoint and any(gradients)
        value = Value(len(self.values), shape, axis, step.dtype(operands), step.degree(degrees), has_gradient)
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


def _is_exported(tensor: Tensor) -> bool:
    # Torch pins the size of memory that it shares with NumPy.
    return not tensor.untyped_storage().resizable()
