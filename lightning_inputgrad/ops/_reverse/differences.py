"""Compares a derivative with finite differences, without knowing which step suits the function.

It tries many steps, and reports a disagreement only where the differences are themselves trustworthy.
"""

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private

# As shares of the spread of a column.
STEPS = [4.0**-power for power in range(1, 11)]
# Differences count only at a step where those of the next finer one are this close to them.
_LARGEST_UNCERTAINTY = 0.1
# On fewer points, two steps may agree by chance, so they must agree better.
_FEW_POINTS = 30
# A smaller disagreement, or one at fewer of the points, may be an artefact of the differences.
_TOLERANCE = 0.02
_LEAST_SHARE_OF_POINTS = 0.2

# TF32 keeps as many digits as half precision.
_TF32_EPS = torch.finfo(torch.float16).eps


def precision_of(dtype: torch.dtype, device: torch.device) -> float:
    """The relative rounding error of a network that computes in this dtype."""
    is_rounded = dtype == torch.float32 and torch_private.rounds_products(device)
    return _TF32_EPS if is_rounded else torch.finfo(dtype).eps


def disagreeing(derivative: Tensor, slopes: Tensor, rounding: Tensor, negligible: Tensor) -> Tensor:
    """The points, ``(N,)``, at which the differences surely say something else. None, unless they are many.

    Args:
        derivative: ``(N, C)``.
        slopes: The forward and the backward difference quotient at each of the ``STEPS``, ``(steps, 2, N, C)``.
        rounding: The least error that rounding gives them, ``(steps, N, C)``.
        negligible: ``(C,)``, a derivative that is too small to change the last digits of the function.
    """
    is_bad = torch.zeros_like(derivative[:, 0], dtype=torch.bool)
    for output in range(derivative.shape[1]):
        found = _disagreeing_points(*(tensor[..., output] for tensor in (derivative, slopes, rounding, negligible)))
        if found.sum() >= max(_LEAST_SHARE_OF_POINTS * len(found), min(len(found), 3)):
            is_bad |= found
    return is_bad


def _disagreeing_points(derivative: Tensor, slopes: Tensor, rounding: Tensor, negligible: Tensor) -> Tensor:
    central = slopes.mean(1)
    low = slopes.amin(1)
    high = slopes.amax(1)
    errors = (central[:-1] - central[1:]).abs() + rounding[:-1]
    sizes = central[:-1].abs().nanquantile(0.9, dim=1)
    # Where the two sides differ much, the step is too long for the function, even if two steps agree by chance.
    uncertainties = ((errors + (high - low)[:-1] / 8).nanquantile(0.75, dim=1) / sizes).nan_to_num(torch.inf)
    step = int(uncertainties.argmin())
    is_flat = not central.nan_to_num(0).any()
    if uncertainties[step] > _LARGEST_UNCERTAINTY * min(len(derivative) / _FEW_POINTS, 1) and not is_flat:
        return torch.zeros_like(derivative, dtype=torch.bool)
    # Where a function saturates, its derivatives are what is left of a cancellation. So they count beside the largest.
    largest = derivative.abs().nan_to_num(0, 0, 0).quantile(0.99)
    tolerance = _TOLERANCE * (torch.maximum(derivative.abs(), central[step].abs()) + largest / 10) + negligible
    # At a kink, anything between the two sides is right.
    distance = torch.maximum(low[step] - derivative, derivative - high[step])
    is_far = distance > tolerance + 10 * torch.maximum(errors[step], errors[step].nanmedian())
    # Many kinks look like curvature from afar. Another step then sides with autograd.
    is_confirmed = ((central - derivative).abs() + rounding <= tolerance)[1:].any(0)
    return is_far & ~is_confirmed
