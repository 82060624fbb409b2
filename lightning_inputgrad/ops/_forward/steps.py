"""The few steps that every rule is made of, each with its adjoint.

A step's tensors have the streams as their first axis. One with a single stream is constant in the input. ``forward``
may overwrite the operands that are ``spare``. ``backward`` may overwrite its gradient, and returns tensors that share
no memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward import jets, pointwise, products
from lightning_inputgrad.ops._forward.slopes import Quadratic, Slopes
from lightning_inputgrad.ops._forward.streams import VALUE_ONLY, Streams
from lightning_inputgrad.ops._forward.values import COMPLEX, REAL, Shape, Value

Flags = tuple[bool, ...]
Gradients = Sequence[Tensor | None]
RESULT = -1


class Setting(NamedTuple):
    streams: Streams
    fused: bool
    rows_last: bool = False
    # The slopes of the input in this chunk, `(k, 1, D)` or `(k, n, D)`.
    directions: Tensor | None = None


class Trace(NamedTuple):
    """What a step left for its adjoint: its operands' shapes, and the tensors that it ``keeps``, by position."""

    shapes: list[torch.Size]
    kept: dict[int, Tensor]


class Step:
    has_adjoint: ClassVar[bool] = True
    is_view: ClassVar[bool] = False
    # Whether some entries of an operand may not reach the result.
    hides: ClassVar[bool] = False

    def degree(self, degrees: Sequence[float]) -> float:
        return max(degrees)

    def dtype(self, operands: Sequence[Value]) -> torch.dtype:
        return operands[-1].dtype

    def keeps(self, wanted: Flags) -> Sequence[int]:
        """The operands, or ``RESULT``, that ``backward`` needs for the ``wanted`` gradients."""
        return ()

    def mixes_orders(self, position: int, degrees: Sequence[float]) -> bool:
        """Whether the value of that operand enters the derivatives of the result."""
        return False

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        raise NotImplementedError

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        raise NotImplementedError


def _summed_to(gradient: Tensor, shape: Sequence[int], is_shared: bool = False) -> Tensor:
    return gradient.clone() if is_shared and gradient.shape == shape else gradient.sum_to_size(shape)


def _can_hold(target: Tensor, other: Tensor) -> bool:
    return all(needed in (1, length) for length, needed in zip(target.shape, other.shape, strict=True))


# --- Without derivatives ---


@dataclass
class Plain(Step):
    """Any function of the operands' values that autograd does not follow."""

    function: Callable[..., Tensor]
    result_dtype: torch.dtype
    has_adjoint = False

    def degree(self, degrees: Sequence[float]) -> float:
        return 0

    def dtype(self, operands: Sequence[Value]) -> torch.dtype:
        return self.result_dtype

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        return self.function(*(operand[:1].detach() for operand in operands))


class Lift(Step):
    """Gives a constant derivatives of zero, for the one step that then joins it with a jet."""

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        (value,) = operands
        return torch.cat([value, value.new_zeros(len(setting.streams) - 1, *value.shape[1:])])

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        return [gradient[:1]]


# --- Arithmetic ---


@dataclass
class Add(Step):
    """``a + alpha * b``. If only one of them has derivatives, it is ``a``."""

    alpha: float = 1

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        a, b = operands
        fits = spare[0] and _can_hold(a, b)
        if len(a) == len(b):
            return a.add_(b, alpha=self.alpha) if fits else torch.add(a, b, alpha=self.alpha)
        a = a if fits else torch.broadcast_tensors(a, b)[0].clone()
        a[:1].add_(b, alpha=self.alpha)
        return a

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        first, second = trace.shapes
        of_b = _summed_to(gradient[: second[0]], second, is_shared=wanted[0]) if wanted[1] else None
        of_a = _summed_to(gradient, first) if wanted[0] else None
        return of_a, of_b if of_b is None or self.alpha == 1 else of_b.mul_(self.alpha)


class Product(Step):
    """Linear in each of its first two operands."""

    def degree(self, degrees: Sequence[float]) -> float:
        return sum(degrees)

    def keeps(self, wanted: Flags) -> Sequence[int]:
        return [1 - position for position in (0, 1) if wanted[position]]

    def mixes_orders(self, position: int, degrees: Sequence[float]) -> bool:
        return degrees[1 - position] > 0

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        def of(position: int) -> Tensor:
            multiply, other, shape = self.adjoint(position), trace.kept[1 - position], trace.shapes[position]
            if shape[0] == 1:
                return multiply(gradient, other).sum_to_size(shape)
            return jets.product_adjoint(setting.streams, multiply, gradient, other).sum_to_size(shape)

        return [of(position) if wanted[position] else None for position in (0, 1)]

    def adjoint(self, position: int) -> jets.Bilinear:
        raise NotImplementedError


class Multiply(Product):
    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        a, b = operands
        if spare[0] and len(b) == 1 and _can_hold(a, b):
            return a.mul_(b)
        return jets.product(setting.streams, torch.mul, a, b)

    def adjoint(self, position: int) -> jets.Bilinear:
        return torch.mul


class MatrixProduct(Product):
    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        return jets.product(setting.streams, torch.matmul, *operands)

    def adjoint(self, position: int) -> jets.Bilinear:
        return products.right_gradient if position else (lambda gradient, b: gradient @ b.mT)


class Linear(Product):
    """Rows times a constant matrix, plus a constant row if there is a third operand."""

    def mixes_orders(self, position: int, degrees: Sequence[float]) -> bool:
        return position == 1 and degrees[0] > 0

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        rows, matrix, *bias = operands
        result = products.times_matrix(rows, matrix[0], setting.rows_last)
        if bias:
            result[:1].add_(bias[0])
        return result

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        of_rows = products.times_matrix(gradient, trace.kept[1][0].T) if wanted[0] else None
        of_matrix = products.matrix_gradient(trace.kept[0], gradient)[None] if wanted[1] else None
        return of_rows, of_matrix, *(gradient[:1].sum(1, keepdim=True) if flag else None for flag in wanted[2:])


class InputLayer(Linear):
    """``Linear`` on the input's value alone. The slopes of all points are the directions times the matrix.

    Multiplying them out for each point would make a Laplacian grow as the square of the number of inputs.
    """

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        assert setting.directions is not None
        value = super().forward(setting._replace(rows_last=False), operands, spare)
        slopes = (setting.directions @ operands[1][0]).expand(-1, *value.shape[1:])
        higher = value.new_zeros(len(setting.streams) - 1 - len(slopes), *value.shape[1:])
        return torch.cat([value, slopes, higher])

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        assert setting.directions is not None
        of_input, of_matrix, *of_bias = super().backward(setting, gradient[:1], trace, wanted)
        if of_matrix is not None:
            count, points, _ = setting.directions.shape
            of_slopes = gradient[1 : 1 + count].sum_to_size(count, points, gradient.shape[2])
            of_matrix += products.matrix_gradient(setting.directions, of_slopes)
        return of_input, of_matrix, *of_bias


class Divide(Step):
    """By a tensor that has neither derivatives nor a gradient."""

    def keeps(self, wanted: Flags) -> Sequence[int]:
        return [1]

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        a, b = operands
        return a.div_(b) if spare[0] and _can_hold(a, b) else a / b

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        return gradient.div_(trace.kept[1]).sum_to_size(trace.shapes[0]), None


class Where(Step):
    hides = True

    def keeps(self, wanted: Flags) -> Sequence[int]:
        return [0]

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        mask, a, b = operands
        return torch.where(mask, a, b)

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        mask, (_, first, second) = trace.kept[0], trace.shapes
        of_first = torch.where(mask, gradient, 0).sum_to_size(first) if wanted[1] else None
        return None, of_first, torch.where(mask, 0, gradient).sum_to_size(second) if wanted[2] else None


class Nonlinear(Step):
    """A function of one operand that is no polynomial."""

    def degree(self, degrees: Sequence[float]) -> float:
        return math.inf if degrees[0] else 0

    def mixes_orders(self, position: int, degrees: Sequence[float]) -> bool:
        return True


@dataclass
class Pointwise(Nonlinear):
    slopes: Slopes
    can_fuse: bool = False
    # A quicker form, which differs by less than a linear layer after it would round away.
    before_sums: Slopes | None = None

    def keeps(self, wanted: Flags) -> Sequence[int]:
        return [RESULT if isinstance(self.slopes, Quadratic) else 0]

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        return pointwise.apply(self.slopes, *self._mode(setting, operands[0]), operands[0], spare[0])

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        (kept,) = trace.kept.values()
        return [pointwise.pull_back(self.slopes, *self._mode(setting, gradient), kept, gradient)]

    def _mode(self, setting: Setting, jet: Tensor) -> tuple[Streams, bool]:
        return (setting.streams, setting.fused and self.can_fuse) if jet.shape[0] > 1 else (VALUE_ONLY, False)


@dataclass
class Sum(Step):
    """Keeps the ``axes``, with length 1."""

    axes: list[int]

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        return operands[0].sum(self.axes, keepdim=True)

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        return [gradient.expand(trace.shapes[0]).contiguous()]


# --- Complex numbers ---
# A backward pass carries the conjugates of torch's gradients, so that the adjoints above hold as they are written.


class ToComplex(Step):
    def dtype(self, operands: Sequence[Value]) -> torch.dtype:
        return COMPLEX[operands[0].dtype]

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        return operands[0].to(COMPLEX[operands[0].dtype])

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        return [gradient.real.contiguous()]


class ToParts(Step):
    """The real and the imaginary part, on a new last axis."""

    def dtype(self, operands: Sequence[Value]) -> torch.dtype:
        return REAL[operands[0].dtype]

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        return torch.view_as_real(operands[0]).clone()

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        return [torch.complex(gradient[..., 0], -gradient[..., 1])]


class Conjugate(Step):
    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        return operands[0].conj_physical()

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        return [gradient.conj_physical()]


# --- Moving values around ---


@dataclass
class Reshape(Step):
    """``shape`` has -1 where the rows are."""

    shape: Shape
    is_view = True

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        return operands[0].reshape(len(operands[0]), *self.shape)

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        return [gradient.reshape(trace.shapes[0])]


@dataclass
class Permute(Step):
    axes: list[int]
    is_view = True

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        return operands[0].permute(self.axes)

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        return [gradient.permute([self.axes.index(axis) for axis in range(len(self.axes))])]


@dataclass
class Expand(Step):
    shape: Shape

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        return operands[0].expand(-1, *self.shape).clone(memory_format=torch.contiguous_format)

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        return [gradient.sum_to_size(trace.shapes[0])]


@dataclass
class Slice(Step):
    index: tuple[slice, ...]
    hides = True

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        return operands[0][self.index].clone()

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        whole = gradient.new_zeros(trace.shapes[0])
        whole[self.index] = gradient
        return [whole]


@dataclass
class Gather(Step):
    """Picks entries of the last axis."""

    index: Tensor
    hides = True

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        (source,) = operands
        return source.gather(-1, self.index.expand(*source.shape[:-1], -1))

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        return [gradient.new_zeros(trace.shapes[0]).scatter_add_(-1, self.index.expand_as(gradient), gradient)]


@dataclass
class Join(Step):
    axis: int

    def forward(self, setting: Setting, operands: list[Tensor], spare: Flags) -> Tensor:
        return torch.cat(operands, self.axis)

    def backward(self, setting: Setting, gradient: Tensor, trace: Trace, wanted: Flags) -> Gradients:
        return gradient.split([shape[self.axis] for shape in trace.shapes], self.axis)
