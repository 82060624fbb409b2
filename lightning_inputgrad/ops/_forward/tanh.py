"""Quicker forms of tanh for float32 on a CPU, where torch's own can take a third of a replay."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad.ops._forward.slopes import TANH, Slopes

# From here on, tanh rounds to 1.
_SATURATED = 9.5


def quickest(slopes: Slopes, x: Tensor, fused: bool) -> Slopes:
    if slopes is not TANH or not x.is_cpu or x.dtype != torch.float32:
        return slopes
    return _BY_FRACTION if fused else _BY_EXPM1 if torch_private.is_mkl_untuned() else slopes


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


def by_expm1(v: Tensor, out: Tensor | None = None) -> Tensor:
    """Avoids MKL. A sigmoid would be quicker still, but loses the digits of a small ``v``."""
    grown = torch.add(v, v, out=out).clamp_max_(2 * _SATURATED).expm1_()
    return grown.div_(grown + 2)


_BY_FRACTION, _BY_EXPM1 = replace(TANH, function=by_fraction), replace(TANH, function=by_expm1)
