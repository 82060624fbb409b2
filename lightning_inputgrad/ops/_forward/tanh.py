"""A quicker tanh for compiled kernels in float32 on a CPU. It makes a fused evaluation 1.1 to 1.4 times as fast."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward.slopes import TANH, Slopes

# From here on, tanh rounds to 1.
_SATURATED = 9.5


def for_kernel(slopes: Slopes, x: Tensor) -> Slopes:
    return _BY_FRACTION if slopes is TANH and x.is_cpu and x.dtype == torch.float32 else slopes


def by_fraction(v: Tensor) -> Tensor:
    """For a compiled kernel: one division and no call to a library.

    Lambert's continued fraction gives ``tanh(v / 2) = p / q``, and doubling the angle shrinks its error.
    """
    half = v.clamp(-_SATURATED, _SATURATED) * 0.5
    square = half * half
    p = half * (135135 + square * (17325 + square * (378 + square)))
    q = 135135 + square * (62370 + square * (3150 + square * 28))
    # The divisor is p * p + q * q. In this form the rounding of `twice` cancels near 1, and the result stays below it.
    twice, gap = 2 * p * q, q - p.abs()
    return twice / (twice.abs() + gap * gap)


_BY_FRACTION = replace(TANH, function=by_fraction)
