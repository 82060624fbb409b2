"""``grad``: the derivative of a tensor that was computed already."""

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_inputgrad._utils.graph import is_recording, nodes_behind, tied
from lightning_inputgrad.ops._checks import check_floating
from lightning_inputgrad.ops._reverse.opaque import refusing_opaque
from lightning_inputgrad.ops._reverse.safe_kernels import safe_backward


@torch.compiler.disable
def grad(y: Tensor, x: Tensor) -> Tensor:
    """The gradient of ``y.sum()``, in the shape of ``x``. It can be differentiated again.

    Args:
        y: Computed from ``x`` with grad mode on. Any shape.
        x: The very tensor that ``y`` was computed from. It must have required grad by then.

    Example:
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> grad(grad(x**3, x), x).tolist()
        [6.0, 12.0]
    """
    check_floating("x", x)
    check_floating("y", y)
    if not is_recording():
        raise RuntimeError(
            "Grad mode is off, so there is no graph from `x` to `y`. Add `InputGradCallback()` to the Trainer's "
            "callbacks, or use `with input_grad_mode(model):` outside Lightning."
        )
    if not x.requires_grad:
        raise RuntimeError(
            "`x` does not require grad. Call `x.requires_grad_()` before computing `y`, or name it in "
            "`InputGradCallback(inputs=...)`."
        )
    nodes = list(nodes_behind(y))
    gradient = None
    if y.requires_grad:
        with safe_backward(nodes), refusing_opaque(nodes, y, x):
            (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True, allow_unused=True)
    if gradient is None and get_gradient_edge(x).node not in nodes:
        raise RuntimeError(
            "`y` was not computed from this `x`. If `x` was cast, moved, sliced or marked after `y` was computed, it "
            "is a new tensor: do that first, or take the gradient for the original and slice the result. "
            "`detach()` and `torch.no_grad()` between the two also cut the graph."
        )
    return tied(torch.zeros_like(x) if gradient is None else gradient, y, x)
