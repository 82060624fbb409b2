"""A gradient from another process has no graph. Differentiating it must raise, where it would count as a constant."""

from typing import Any, NoReturn

import torch
from torch import Tensor


class _RefuseSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> NoReturn:
        raise RuntimeError(
            "`lightning_inputgrad.remote` carries first derivatives only, and this is a second derivative across a "
            "process boundary. Take the inner derivative within one process, and send or return its result."
        )


def first_order_only(gradient: Tensor | None, *sources: Tensor | None) -> Tensor | None:
    """Mark ``gradient`` as depending on ``sources``, if the backward pass is being recorded.

    Torch's ``once_differentiable`` has no such link, so ``autograd.grad`` would prune it and raise nothing.
    """
    if gradient is None or not torch.is_grad_enabled():
        return gradient
    return _RefuseSecondDerivative.apply(gradient, *sources)
