"""What ``fn`` does to its input, as a list of steps that can be replayed on any chunk of rows."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from lightning_inputgrad.ops._forward.steps import Step

Shape = tuple[int, ...]

# Constants up to this size are copied, which also lays a weight out for the quickest product.
_LARGEST_COPY = 2**18


class Unsupported(RuntimeError):
    """The forward rules cannot follow ``fn``. The message says why."""


class Value(NamedTuple):
    """A tensor of the program. In a replay it has the streams as a new first axis, and only a chunk of its rows.

    Attributes:
        slot: Its number. Slot 0 is the input.
        shape: The shape that ``fn`` sees.
        axis: Where its rows are. That axis may be a multiple of their number, with each row's entries together.
        degree: Its degree as a polynomial in the input. At 0 it has only one stream.
        has_gradient: Whether autograd would follow it.
    """

    slot: int
    shape: Shape
    axis: int | None
    dtype: torch.dtype
    degree: float
    has_gradient: bool


class Constant(NamedTuple):
    value: Value
    original: Tensor
    # What `fn` saw. NumPy can rewrite the original unnoticed.
    data: Tensor
    is_copy: bool


class Instruction(NamedTuple):
    step: "Step"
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

    def constant(self, tensor: Tensor, ndim: int, axis: int | None) -> Value:
        """Add a tensor that does not depend on the input, with leading axes of length 1 up to ``ndim``."""
        if tensor.ndim and tensor.device != self.device:
            raise Unsupported("it uses a tensor on another device")
        dtype = torch.bool if tensor.dtype == torch.bool else self.dtype
        is_copy = tensor.numel() <= _LARGEST_COPY or tensor.is_inference() or not tensor.untyped_storage().resizable()
        layout = torch.contiguous_format if is_copy else torch.preserve_format
        data = tensor.detach().to(self.device, dtype, self.device.type != "cpu", is_copy, memory_format=layout)
        shape = (1,) * (ndim - tensor.ndim) + tuple(tensor.shape)
        value = Value(len(self.values), shape, axis, dtype, 0, tensor.requires_grad)
        self.values.append(value)
        self.constants.append(Constant(value, tensor, data.view(1, *shape), is_copy))
        return value

    def add(self, step: "Step", operands: Sequence[Value], shape: Shape, axis: int | None) -> Value:
        has_gradient = step.has_adjoint and any(operand.has_gradient for operand in operands)
        degree = step.degree([operand.degree for operand in operands])
        value = Value(len(self.values), shape, axis, step.dtype(operands), degree, has_gradient)
        self.values.append(value)
        self.instructions.append(Instruction(step, tuple(operand.slot for operand in operands), value.slot))
        return value

    def finish(self, output: Value) -> None:
        """Drop all that ``output`` does not depend on."""
        needed = {0, output.slot}
        for instruction in reversed(self.instructions):
            if instruction.writes in needed:
                needed.update(instruction.reads)
        self.instructions = [own for own in self.instructions if own.writes in needed]
        self.constants = [own for own in self.constants if own.value.slot in needed]
        self.output = output
