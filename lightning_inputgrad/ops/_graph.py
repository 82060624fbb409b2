"""Reading and extending autograd graphs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def nodes_behind(tensor: Tensor) -> Iterator[Any]:
    """Each node that a backward pass from ``tensor`` could reach."""
    pending, seen = [tensor.grad_fn], {None, tensor.grad_fn}
    while pending and (node := pending.pop()) is not None:
        yield node
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                pending.append(child)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, derivative: Tensor, value: Tensor, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return derivative.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        return gradient, None, None


def tied(derivative: Tensor, value: Tensor, x: Tensor) -> Tensor:
    """Link a derivative to the graphs of ``value`` and ``x``, without sending them any gradient.

    A constant slope can then be told from an unrelated tensor. And DDP hears from the parameters that only the value
    uses, such as the last bias, which it would otherwise wait for.
    """
    return _Tie.apply(derivative, value, x)
