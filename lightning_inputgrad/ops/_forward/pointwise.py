"""Applies a pointwise function to a jet, and pulls a gradient back through it.

The replay, the kernel's planner and ``fused=True`` all run the same ``push`` and ``pull``, so they cannot disagree.
"""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from lightning_inputgrad._upstream import inductor_private
from lightning_inputgrad.ops._forward import jets
from lightning_inputgrad.ops._forward.coefficients import Coefficients
from lightning_inputgrad.ops._forward.derivatives import DerivativeRule, Quadratic
from lightning_inputgrad.ops._forward.jets import Jet

# Compile time grows with the coefficients, and the gain does not.
_MOST_FUSED_COEFFS = 40


def push(derivatives: DerivativeRule, coeffs: Coefficients, x: Jet, out: Jet) -> None:
    """Write the jet of ``f(x)`` to ``out``, which may be ``x``."""
    values = derivatives(x[0], max(coeffs.order, 1))
    jets.chain(coeffs, values, x, out)
    out[0].copy_(values[0])


def pull(derivatives: DerivativeRule, coeffs: Coefficients, kept: Jet, gradient: Jet) -> None:
    """The adjoint of ``push``, in place. ``kept`` is the result of a ``Quadratic``, and otherwise the argument."""
    if isinstance(derivatives, Quadratic):
        first = derivatives.from_value(kept[0], 1)[1]
        slope = jets.quadratic_jet(coeffs, first, derivatives.linear, derivatives.square, kept)
    else:
        slope = jets.slope_jet(coeffs, derivatives(kept[0], coeffs.order + 1), kept)
    jets.chain_adjoint(coeffs, slope, gradient)


def apply(derivatives: DerivativeRule, coeffs: Coefficients, fused: bool, x: Tensor) -> Tensor:
    if torch.is_grad_enabled():  # autograd follows this replay, and needs each coefficient as it was
        parts = [torch.empty_like(part) for part in x]
        push(derivatives, coeffs, list(x), parts)
        return torch.stack(parts)
    if fused and len(coeffs) <= _MOST_FUSED_COEFFS:
        out = x.clone(memory_format=torch.contiguous_format)
        compiled(_push_in_place, derivatives, coeffs, x.dtype, x.device, jets=1)(out)
    else:
        out = torch.empty_like(x)
        push(derivatives, coeffs, x, out)
    return out


def pull_back(derivatives: DerivativeRule, coeffs: Coefficients, fused: bool, kept: Tensor, gradient: Tensor) -> Tensor:
    if fused and len(coeffs) <= _MOST_FUSED_COEFFS:
        gradient = gradient.contiguous()
        compiled(pull, derivatives, coeffs, kept.dtype, kept.device, jets=2)(kept.contiguous(), gradient)
    else:
        pull(derivatives, coeffs, kept, gradient)
    return gradient


@lru_cache(256)
def compiled(
    rule: Callable[..., None],
    derivatives: DerivativeRule,
    coeffs: Coefficients,
    dtype: torch.dtype,
    device: torch.device,
    jets: int,
) -> Callable[..., None]:
    """``rule(derivatives, coefficients, *jets)`` as one loop, for contiguous jets of every width and number of rows."""
    count = len(coeffs)

    def flat(*parts: Tensor) -> tuple:
        rule(derivatives, coeffs, *(list(parts[start : start + count]) for start in range(0, len(parts), count)))
        return ()

    try:
        loop = inductor_private.compile_for_any_length(flat, count * jets, dtype, device)
    except Exception as error:
        raise RuntimeError(
            "`fused=True` needs a working C++ compiler, or Triton on a GPU, and compiling failed. Install one, or "
            "leave `fused` out: the results are the same."
        ) from error

    def run(*stacks: Tensor) -> None:
        # The loop has no guards. It was traced for lengths from 2 on, and a GPU's for aligned memory.
        length = stacks[0].numel() // count
        if length < 2 or (device.type != "cpu" and any(stack.data_ptr() % 16 or length % 4 for stack in stacks)):
            rule(derivatives, coeffs, *stacks)
        else:
            loop([length, *(part for stack in stacks for part in stack.unbind())])

    return run


def _push_in_place(derivatives: DerivativeRule, coeffs: Coefficients, x: Jet) -> None:
    push(derivatives, coeffs, x, x)
