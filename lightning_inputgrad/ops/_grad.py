"""``grad``: the derivative of a tensor that was computed already."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.graph import (
    attach_unused_parameters,
    is_recording,
    is_related,
    leaves_behind,
    nodes_behind,
    without_autocast,
)
from lightning_inputgrad.ops._arguments import check_flags, check_floating
from lightning_inputgrad.ops._reverse.opaque import refusing_opaque
from lightning_inputgrad.ops._reverse.safe_kernels import safe_backward
from lightning_inputgrad.ops._surroundings import public_operator


@overload
def grad(y: Tensor, x: Tensor, *, create_graph: bool | None = None) -> Tensor: ...
@overload
def grad(y: Tensor, x: Sequence[Tensor], *, create_graph: bool | None = None) -> tuple[Tensor, ...]: ...
@public_operator
def grad(y: Tensor, x: Tensor | Sequence[Tensor], *, create_graph: bool | None = None) -> Tensor | tuple[Tensor, ...]:
    """The gradient of ``y.sum()``, in the shape of ``x``. It can be differentiated again.

    Args:
        y: Computed from ``x`` with grad mode on. Any shape, real or complex.
        x: The very tensor that ``y`` was computed from. It must have required grad by then. For a list of such tensors,
            the result is a tuple with the gradient of each, from one backward pass.
        create_graph: ``False`` returns gradients without a graph.

    Returns:
        A tensor in the shape of ``x``, or a tuple of them.

    Examples:
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> grad(grad(x**3, x), x).tolist()
        [6.0, 12.0]
    """
    inputs = list(x) if isinstance(x, (list, tuple)) else [x]
    _check(y, inputs, create_graph)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        without_autocast(y.device),
        torch_private.past_fabrics_guard(),
    ):
        if y.is_complex():
            parts = (_real_grad(part, inputs, create_graph is not False) for part in (y.real, y.imag))
            gradients = tuple(map(torch.complex, *parts))
        else:
            gradients = _real_grad(y, inputs, create_graph is not False)
    return gradients[0] if isinstance(x, Tensor) else gradients


def _check(y: Tensor, inputs: list, create_graph: bool | None) -> None:
    if not inputs:
        raise ValueError("Expected `x` to be a tensor or a list of tensors, but got an empty list.")
    for x in inputs:
        check_floating("x", x)
    check_floating("y", y, may_be_complex=True)
    check_flags(create_graph)
    if not is_recording() and (create_graph is None or not y.requires_grad):
        raise RuntimeError(
            "Grad mode is off, so there is no graph from `x` to `y`. Add `InputGradCallback()` to the Trainer's "
            "callbacks, or use `with input_grad_mode(model):` outside Lightning."
        )
    if not all(x.requires_grad for x in inputs):
        raise RuntimeError(
            "`x` does not require grad. Call `x.requires_grad_()` before computing `y`, or name it in "
            "`InputGradCallback(inputs=...)`."
        )


def _real_grad(y: Tensor, inputs: list, create_graph: bool) -> tuple[Tensor, ...]:
    nodes = list(nodes_behind(y))
    gradients: Sequence[Tensor | None] = [None] * len(inputs)
    if y.requires_grad:
        guarded = nodes if create_graph else []
        with safe_backward(guarded, inputs), refusing_opaque(guarded, y, inputs[0]):
            gradients = torch.autograd.grad(
                y, inputs, torch.ones_like(y), retain_graph=True, create_graph=create_graph, allow_unused=True
            )
    results = []
    leaves = list(leaves_behind(y)) if create_graph else []
    for x, gradient in zip(inputs, gradients, strict=True):
        if gradient is None and not is_related(get_gradient_edge(x).node, nodes):
            raise RuntimeError(
                "`y` was not computed from this `x`. If `x` was cast, moved, sliced or marked after `y` was computed, "
                "it is a new tensor: do that first, or take the gradient for the original and slice the result. "
                "`detach()` and `torch.no_grad()` between the two also cut the graph."
            )
        gradient = torch.zeros_like(x) if gradient is None else gradient
        results.append(attach_unused_parameters([gradient], leaves, nodes)[0] if create_graph else gradient.detach())
    return tuple(results)
