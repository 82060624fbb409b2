"""Custom autograd functions whose backward records no graph: compiled, ``once_differentiable`` or outside torch.

Their gradient looks like a constant, so its derivative would silently come out as zero.
"""

from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.graph import (
    leaves_behind,
    no_second_derivative,
    nodes_behind,
    refusing_derivative,
    tied,
)

Gradients = tuple[Tensor | None, ...]


@contextmanager
def refusing_opaque(nodes: Iterable[Any], y: Tensor, x: Tensor, stored_slopes: Container[type] = ()) -> Iterator[None]:
    """Make what such ``nodes`` return inside the block raise when it is differentiated.

    ``stored_slopes`` are the kinds of node that seem to record a graph, but are known to leave their slope out of it.
    """
    with ExitStack() as hooks:
        for node in nodes:
            if isinstance(node, BackwardCFunction):
                hooks.enter_context(node.register_prehook(partial(_make_traceable, list(leaves_behind(x)))))
                hooks.enter_context(
                    node.register_hook(partial(_refuse_untraced, type(node).__name__, type(node) in stored_slopes, y))
                )
        yield


def _make_traceable(leaves: list[Tensor], incoming: Gradients) -> Gradients:
    # With a graph on the way in, a linear backward keeps it, and so differs from one that records nothing.
    return tuple(None if gradient is None else tied([gradient], leaves)[0] for gradient in incoming)


def _refuse_untraced(name: str, stores_slope: bool, y: Tensor, outgoing: Gradients, incoming: Gradients) -> Gradients:
    sources = {gradient.grad_fn for gradient in incoming if gradient is not None}
    has_unused_output = any(gradient is None for gradient in incoming)

    def checked(gradient: Tensor | None) -> Tensor | None:
        if stores_slope:
            return refusing_derivative(_stored_slope(name), gradient, y)
        if gradient is None or (name != torch_private.COMPILED_NODE and not sources.isdisjoint(nodes_behind(gradient))):
            return gradient
        if has_unused_output and not gradient.any():  # torch made up these zeros, without a graph
            return gradient
        return refusing_derivative(no_second_derivative(name), gradient, y)

    return tuple(map(checked, outgoing)) if sources else outgoing


def _stored_slope(name: str) -> str:
    return (
        f"There is no second derivative through {name}, which multiplies by a slope that has no graph. Save the input "
        "with `ctx.save_for_backward`, and compute the slope from it in `backward`, in torch operations."
    )
