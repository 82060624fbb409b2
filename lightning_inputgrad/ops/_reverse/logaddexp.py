"""``logaddexp`` by torch's kernel, which is three to five times as fast as the written-out form.

Torch's gradient is ``1 / (1 + exp(gap))``, whose own derivative overflows to NaN. A hook puts a sigmoid in its place.
"""

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.graph import can_correct_by_hooks


def fused_logaddexp(input: Tensor, other: Tensor) -> Tensor | None:
    """``None`` if it must be written out."""
    # On a GPU, the look at the result would wait for the device.
    if not all(operand.is_cpu and can_correct_by_hooks(operand) for operand in (input, other)):
        return None
    result = torch.logaddexp(input, other)
    if not result.sum().isfinite():  # between equal infinities, torch's first derivative is NaN too
        return None
    if result.grad_fn is None or type(result.grad_fn).__name__ != torch_private.LOGADDEXP_NODE:
        return None
    result.grad_fn.register_hook(_by_sigmoids)
    return result


def _by_sigmoids(fused: tuple, incoming: tuple) -> tuple | None:
    if not torch.is_grad_enabled():
        return None
    input, other = torch_private.saved(torch_private.running_node(), "self", "other")
    return tuple(
        None if old is None else (incoming[0] * (first - second).sigmoid()).sum_to_size(old.shape)
        for old, first, second in zip(fused, (input, other), (other, input), strict=True)
    )
