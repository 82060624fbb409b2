"""The few steps that every rule is made of, each with its adjoint.

A step's tensors are jets: they have the coefficients as their first axis. One with a single coefficient is constant in
the input. ``backward`` may overwrite its gradient, and returns tensors that share no memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_inputgrad.ops._forward import jets, pointwise
from lightning_inputgrad.ops._forward.coefficients import VALUE_ONLY, Coefficients
from lightning_inputgrad.ops._forward.derivatives import DerivativeRule, Quadratic

Flags = tuple[bool, ...]
Gradients = Sequence[Tensor | None]
RESULT = -1


class Setting(NamedTuple):
    coeffs: Coefficients
    fused: bool = False
    # The slopes of the input in this chunk, `(k, 1, D)` or `(k, n, D)`.
    directions: Tensor | None = None


class Saved(NamedTuple):
    """What a step left for its adjoint: its operands' shapes, and the tensors that it ``keeps``, by position."""

    shapes: list[torch.Size]
    kept: dict[int, Tensor]


class Step:
    has_adjoint = True
    is_view = False
    # Whether some entries of an operand may not reach the result.
    drops_entries = False
    # `None` for that of the last operand.
    dtype: torch.dtype | None = None

    def degree(self, degrees: Sequence[float]) -> float:
        return max(degrees)

    def keeps(self, wanted: Flags) -> Sequence[int]:
        """The operands, or ``RESULT``, that ``backward`` needs for the ``wanted`` gradients."""
        return ()

    def mixes_orders(self, position: int, degrees: Sequence[float]) -> bool:
        """Whether the value of that operand enters the derivatives of the result."""
        return False

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        raise NotImplementedError

    def spread(self, operands: list[Tensor]) -> Tensor:
        """From values that are NaN in places, a result that is NaN wherever it could depend on those."""
        return self.forward(Setting(VALUE_ONLY), operands)


@dataclass
class Plain(Step):
    """Any function of the operands' values that autograd does not follow."""

    function: Callable[..., Tensor]
    dtype: torch.dtype
    has_adjoint = False

    def degree(self, degrees: Sequence[float]) -> float:
        return 0

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        return self.function(*(operand[:1].detach() for operand in operands))


class Extreme(Plain):
    """``amax``, ``amin``, ``argmax`` or ``argmin`` along those axes of a jet."""

    def __init__(self, name: str, dtype: torch.dtype, axes: list[int]) -> None:
        dim = axes[0] if name.startswith("arg") else axes
        super().__init__(partial(getattr(torch, name), dim=dim, keepdim=True), dtype)
        self.name = name
        self.axes = axes


# --- Linear steps ---


@dataclass
class LinearMap(Step):
    """A fixed linear function of one jet. ``adjoint`` takes the gradient of its result, and the shape of the jet."""

    function: Callable[[Tensor], Tensor]
    adjoint: Callable[[Tensor, torch.Size], Tensor]
    is_view: bool = False
    drops_entries: bool = False
    dtype: torch.dtype | None = None

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        return self.function(operands[0])

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        return [self.adjoint(gradient, saved.shapes[0])]


class Rearrange(LinearMap):
    """Each entry of its result is an entry of its operand."""


class Sum(LinearMap):
    def __init__(self, axes: list[int]) -> None:
        super().__init__(
            lambda jet: jet.sum(axes, keepdim=True), lambda gradient, shape: gradient.expand(shape).contiguous()
        )
        self.axes = axes


class Lift(Step):
    """Gives a constant derivatives of zero, for the one step that then joins it with a jet."""

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        (value,) = operands
        return torch.cat([value, value.new_zeros(len(setting.coeffs) - 1, *value.shape[1:])])

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        return [gradient[:1]]


@dataclass
class Join(Step):
    axis: int

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        return torch.cat(operands, self.axis)

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        return gradient.split([shape[self.axis] for shape in saved.shapes], self.axis)


@dataclass
class Add(Step):
    """``a + alpha * b``. If only one of them has derivatives, it is ``a``."""

    alpha: float = 1

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        a, b = operands
        if len(a) == len(b):
            return torch.add(a, b, alpha=self.alpha)
        result = torch.broadcast_tensors(a, b)[0].clone()
        result[:1].add_(b, alpha=self.alpha)
        return result

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        first, second = saved.shapes
        of_a = gradient.sum_to_size(first) if wanted[0] else None
        of_b = gradient[: second[0]].sum_to_size(second) * self.alpha if wanted[1] else None
        return of_a, of_b


class Divide(Step):
    """By a tensor that has neither derivatives nor a gradient."""

    def keeps(self, wanted: Flags) -> Sequence[int]:
        return [1]

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        return operands[0] / operands[1]

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        return gradient.div_(saved.kept[1]).sum_to_size(saved.shapes[0]), None


class Where(Step):
    drops_entries = True

    def keeps(self, wanted: Flags) -> Sequence[int]:
        return [0]

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        mask, a, b = operands
        return torch.where(mask, a, b)

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        mask = saved.kept[0]
        _, first, second = saved.shapes
        of_first = torch.where(mask, gradient, 0).sum_to_size(first) if wanted[1] else None
        return None, of_first, torch.where(mask, 0, gradient).sum_to_size(second) if wanted[2] else None

    def spread(self, operands: list[Tensor]) -> Tensor:
        mask, a, b = operands
        return mask + a + b


@dataclass
class Take(Step):
    """``torch.gather``. Its operands are the index and the source."""

    axis: int
    drops_entries = True

    def keeps(self, wanted: Flags) -> Sequence[int]:
        return [0]

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        index, source = operands
        return source.gather(self.axis, index.expand(len(source), *index.shape[1:]))

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        return None, gradient.new_zeros(saved.shapes[1]).scatter_add_(
            self.axis, saved.kept[0].expand_as(gradient), gradient
        )

    def spread(self, operands: list[Tensor]) -> Tensor:
        index, source = operands
        return source.sum(self.axis, keepdim=True).gather(self.axis, index)


# --- Products ---


class Product(Step):
    """Linear in each of its first two operands."""

    def degree(self, degrees: Sequence[float]) -> float:
        return sum(degrees)

    def keeps(self, wanted: Flags) -> Sequence[int]:
        return [1 - position for position in (0, 1) if wanted[position]]

    def mixes_orders(self, position: int, degrees: Sequence[float]) -> bool:
        return position < 2 and degrees[1 - position] > 0

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        def of(position: int) -> Tensor:
            multiply = self.adjoint(position)
            other = saved.kept[1 - position]
            shape = saved.shapes[position]
            if shape[0] == 1:
                return multiply(gradient, other).sum_to_size(shape)
            return jets.product_adjoint(setting.coeffs, multiply, gradient, other).sum_to_size(shape)

        return [of(position) if wanted[position] else None for position in (0, 1)]

    def adjoint(self, position: int) -> jets.Bilinear:
        raise NotImplementedError


class Multiply(Product):
    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        return jets.product(setting.coeffs, torch.mul, *operands)

    def adjoint(self, position: int) -> jets.Bilinear:
        return torch.mul


class MatrixProduct(Product):
    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        return jets.product(setting.coeffs, torch.matmul, *operands)

    def adjoint(self, position: int) -> jets.Bilinear:
        if position == 0:
            return lambda gradient, right: gradient @ right.mT
        return lambda gradient, left: left.mT @ gradient


@dataclass
class Linear(Product):
    """Rows times a constant matrix, plus a constant row if there is a third operand."""

    is_transposed: bool = False

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        rows, matrix, *bias = operands
        result = F.linear(rows, matrix[0]) if self.is_transposed else rows @ matrix[0]
        if bias:
            result[:1].add_(bias[0])
        return result

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        of_rows = of_matrix = None
        if wanted[0]:
            of_rows = gradient @ (saved.kept[1][0] if self.is_transposed else saved.kept[1][0].T)
        if wanted[1]:
            of_matrix = self._matrix_gradient(saved.kept[0], gradient)
        return of_rows, of_matrix, *(gradient[:1].sum(1, keepdim=True) if flag else None for flag in wanted[2:])

    def spread(self, operands: list[Tensor]) -> Tensor:
        return operands[0].sum(2, keepdim=True).expand(-1, -1, operands[1].shape[1 if self.is_transposed else 2])

    def _matrix_gradient(self, rows: Tensor, gradient: Tensor) -> Tensor:
        left, right = (gradient, rows) if self.is_transposed else (rows, gradient)
        return (left.flatten(0, 1).T @ right.flatten(0, 1))[None]


class InputLayer(Linear):
    """``Linear`` on the input's value alone. The slopes of all points are the directions times the matrix.

    Multiplying them out for each point would make a Laplacian grow as the square of the number of inputs.
    """

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        assert setting.directions is not None
        value = super().forward(setting, operands)
        slopes = super().forward(setting, [setting.directions, operands[1]]).expand(-1, *value.shape[1:])
        higher = value.new_zeros(len(setting.coeffs) - 1 - len(slopes), *value.shape[1:])
        return torch.cat([value, slopes, higher])

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        assert setting.directions is not None
        of_input, of_matrix, *of_bias = super().backward(setting, gradient[:1], saved, wanted)
        if of_matrix is not None:
            count, points, _ = setting.directions.shape
            of_slopes = gradient[1 : 1 + count].sum_to_size(count, points, gradient.shape[2])
            of_matrix += self._matrix_gradient(setting.directions, of_slopes)
        return of_input, of_matrix, *of_bias


# --- Functions that are no polynomials ---


class Nonlinear(Step):
    def degree(self, degrees: Sequence[float]) -> float:
        return math.inf if degrees[0] else 0

    def mixes_orders(self, position: int, degrees: Sequence[float]) -> bool:
        return True


@dataclass
class Pointwise(Nonlinear):
    derivatives: DerivativeRule
    can_fuse: bool = False
    # A quicker form that drops tiny values. It serves if only linear layers read the result.
    before_layers: DerivativeRule | None = None

    def keeps(self, wanted: Flags) -> Sequence[int]:
        return [RESULT if isinstance(self.derivatives, Quadratic) else 0]

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        return pointwise.apply(self.derivatives, *self._mode(setting, operands[0]), operands[0])

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        (kept,) = saved.kept.values()
        return [pointwise.pull_back(self.derivatives, *self._mode(setting, gradient), kept, gradient)]

    def spread(self, operands: list[Tensor]) -> Tensor:
        return operands[0]

    def _mode(self, setting: Setting, jet: Tensor) -> tuple[Coefficients, bool]:
        return (setting.coeffs, setting.fused and self.can_fuse) if jet.shape[0] > 1 else (VALUE_ONLY, False)
