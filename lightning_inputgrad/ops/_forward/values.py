"""What the rules know of a tensor, and how they give up on one."""

from typing import NamedTuple

import torch

Shape = tuple[int, ...]

# `dtype.to_complex()` and `to_real()` corrupt a reference count in torch 2.3.
COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}
REAL = {complex_dtype: real_dtype for real_dtype, complex_dtype in COMPLEX.items()}


class Unsupported(RuntimeError):
    """The forward rules cannot follow ``fn``. The message says why."""


class Singular(Unsupported):
    """They cannot follow it at these points, which says nothing about the next call."""


class Value(NamedTuple):
    """A tensor of the program. In a replay it has the streams as a new first axis, and only a chunk of its rows.

    Attributes:
        slot: Its number. Slot 0 is the input.
        shape: The shape that ``fn`` sees.
        axis: Where its rows are. That axis may be a multiple of their number, with each row's entries together.
        degree: Its degree as a polynomial in the input. At 0 it has only one stream.
        has_gradient: Whether autograd would follow it.
        laps: How often ``axis`` runs through all rows. It is ``L`` after ``(L, N, E)`` is viewed as ``(L * N, E)``.
    """

    slot: int
    shape: Shape
    axis: int | None
    dtype: torch.dtype
    degree: float
    has_gradient: bool
    laps: int = 1
