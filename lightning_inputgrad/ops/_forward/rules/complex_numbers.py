"""Rules that lead into complex numbers and out of them.

A backward pass carries the conjugates of torch's gradients, so that the adjoints of real steps hold as they are.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad.ops import _written_out
from lightning_inputgrad.ops._forward import steps
from lightning_inputgrad.ops._forward.program import REAL, Program, Value
from lightning_inputgrad.ops._forward.rules.registry import composite, primitive, register


def _parts(program: Program, value: Value) -> Value:
    step = steps.LinearMap(
        lambda jet: torch.view_as_real(jet).clone(),
        lambda gradient, _: torch.complex(gradient[..., 0], -gradient[..., 1]),
        dtype=REAL[value.dtype],
    )
    return program.add(step, [value], (*value.shape, 2), value.axis)


def _conjugate(program: Program, value: Value) -> Value:
    step = steps.LinearMap(torch.conj_physical, lambda gradient, _: gradient.conj_physical())
    return program.add(step, [value], value.shape, value.axis)


def _angle(z: Tensor) -> Any:
    return torch.atan2(z.imag, z.real) if z.is_complex() else NotImplemented


register(
    {
        "_conj": primitive(_conjugate, takes_complex=True),
        "angle": composite(_angle, takes_complex=True),
        "complex": composite(lambda real, imaginary: real + 1j * imaginary, takes_complex=True),
        "polar": composite(_written_out.polar, takes_complex=True),
        "view_as_complex": composite(lambda parts: parts[..., 0] + 1j * parts[..., 1], takes_complex=True),
        "view_as_real": primitive(_parts, takes_complex=True),
    }
)
