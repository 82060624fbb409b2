"""A value together with its derivatives, and the calculus that all forward rules are built from."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Constant = Tensor | float


class Unsupported(RuntimeError):
    """The forward rules cannot follow ``fn``. The message says why."""


class Chunk(NamedTuple):
    """Which rows and which derivatives are being carried."""

    start: int
    stop: int
    total_rows: int
    # The Laplacian sums over this many of the first directions. With 0, none is carried.
    summed: int


class Slopes(NamedTuple):
    """The derivatives of an elementwise function. The second is ``factor * second``, times ``first`` if ``relative``.

    That form lets common activations return tensors they have already, which saves passes over memory.
    """

    first: Tensor
    second: Tensor | None = None
    factor: float = 1.0
    relative: bool = False
    # The slopes may be infinite, which must not turn the zeros of other directions into NaN.
    singular: bool = False


@dataclass(slots=True)
class Jet:
    """Value, directional derivatives and Laplacian, stacked on a new first axis so that a layer is one product."""

    stack: Tensor
    chunk: Chunk
    # Nothing reads this jet again, so a rule may overwrite it.
    spare: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that ``fn`` sees: all rows, not only this chunk's."""
        rows_per_input_row = self.stack.shape[1] // (self.chunk.stop - self.chunk.start)
        return (self.chunk.total_rows * rows_per_input_row, *self.stack.shape[2:])

    def like(self, stack: Tensor) -> "Jet":
        """A result that owns ``stack``."""
        return Jet(stack, self.chunk, spare=True)

    def copy_of(self, view: Tensor) -> "Jet":
        """A result made of a view. It is copied, so that no two jets share memory."""
        return self.like(view.clone(memory_format=torch.contiguous_format))

    def kept(self) -> "Jet":
        """This jet, for a rule that reads it more than once."""
        return Jet(self.stack, self.chunk)

    def writable(self) -> Tensor:
        return self.stack if self.spare else self.stack.clone()

    def axis(self, dim: int) -> int:
        """Where a dimension of the value lies in the stack."""
        ndim = self.stack.ndim - 1
        if not 0 < dim + ndim * (dim < 0) < ndim:
            raise Unsupported("it works across rows")
        return dim % ndim + 1

    def align(self, constant: Constant) -> Constant:
        """The part of a constant that belongs to this chunk."""
        if not isinstance(constant, Tensor) or constant.ndim < self.stack.ndim - 1:
            return constant
        if constant.ndim >= self.stack.ndim or len(constant) not in (1, self.shape[0]):
            raise Unsupported("it broadcasts across rows")
        if len(constant) == 1:
            return constant
        scale = len(constant) // self.chunk.total_rows
        return constant[self.chunk.start * scale : self.chunk.stop * scale]


def chain(stack: Tensor, chunk: Chunk, slopes: Slopes) -> None:
    """Apply the chain rule in place: ``J <- f' J`` and ``L <- f' L + f'' |J|^2``."""
    derivatives = stack[1:]
    squares = None
    if chunk.summed and slopes.second is not None:
        squares = _dot(stack, stack, chunk.summed)
        if slopes.relative:
            stack[-1].addcmul_(slopes.second, squares, value=slopes.factor)
    if slopes.singular:
        derivatives.copy_(torch.where(derivatives == 0, 0, derivatives * slopes.first))
    else:
        derivatives.mul_(slopes.first)
    if squares is not None and slopes.second is not None and not slopes.relative:
        second = torch.where(squares == 0, 0, slopes.second) if slopes.singular else slopes.second
        stack[-1].addcmul_(second, squares, value=slopes.factor)


def multiply(left: Jet, right: Jet | Constant) -> Jet:
    if not isinstance(right, Jet):
        factor = left.align(right)
        return left.like(left.stack.mul_(factor) if _can_hold(left, factor) else left.stack * factor)
    _check_same_rows(left, right)
    product = left.stack * right.stack[0]
    product[1:].addcmul_(right.stack[1:], left.stack[0])
    if left.chunk.summed:
        product[-1].add_(_dot(left.stack, right.stack, left.chunk.summed), alpha=2)
    return left.like(product)


def add(left: Jet, right: Jet | Constant, alpha: float = 1) -> Jet:
    if isinstance(right, Jet):
        _check_same_rows(left, right)
        if _can_hold(left, right.stack):
            return left.like(left.stack.add_(right.stack, alpha=alpha))
        return left.like(torch.add(left.stack, right.stack, alpha=alpha))
    offset = left.align(right)
    stack = left.stack
    if not _can_hold(left, offset):
        stack = left.copy_of(torch.broadcast_tensors(stack, torch.as_tensor(offset, device=stack.device))[0]).stack
    stack[0].add_(offset, alpha=alpha)
    return left.like(stack)


def _dot(left: Tensor, right: Tensor, directions: int) -> Tensor:
    # One direction at a time: a product of the whole stacks would be written out and read again.
    lefts = left[1 : directions + 1].unbind()
    rights = lefts if right is left else right[1 : directions + 1].unbind()
    total = lefts[0] * rights[0]
    for one, other in zip(lefts[1:], rights[1:], strict=True):
        total.addcmul_(one, other)
    return total


def _can_hold(jet: Jet, other: Constant) -> bool:
    sizes = zip(reversed(jet.stack.shape), reversed(getattr(other, "shape", ())), strict=False)
    return jet.spare and all(theirs in (1, own) for own, theirs in sizes)


def _check_same_rows(left: Jet, right: Jet) -> None:
    if left.stack.ndim != right.stack.ndim or left.stack.shape[1] != right.stack.shape[1]:
        raise Unsupported("it broadcasts across rows")
