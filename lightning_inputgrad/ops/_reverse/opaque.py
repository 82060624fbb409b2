"""Custom autograd functions whose backward records no graph: compiled, ``once_differentiable`` or outside torch.

Their gradient looks like a constant, so its derivative would silently come out as zero. Here it raises instead. For
compiled code, see https://github.com/pytorch/pytorch/issues/91469.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils import seeding
from lightning_inputgrad._utils.graph import (
    attach_unused_parameters,
    leaves_behind,
    no_second_derivative,
    nodes_behind,
    refusing_derivative,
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
    return tuple(None if gradient is None else attach_unused_parameters([gradient], leaves)[0] for gradient in incoming)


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


def stored_slopes(fn: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> set[type]:
    """The kinds of custom node behind ``y = fn(x)`` whose slope changes smoothly with ``x``, but has no graph.

    In the graph they look like a linear or a piecewise linear function, so only moving ``x`` tells them apart.
    """
    suspects = {kind for kind, _ in _constant_slopes(x, y)}
    if not suspects or x.dtype not in (torch.float32, torch.float64):
        return set()
    step = torch.finfo(x.dtype).eps ** (1 / 3)
    samples = []
    for shift in (-step, 0, step):
        pattern = torch.linspace(1, 2, x.shape[1], dtype=x.dtype, device=x.device)
        moved = (x.detach() * (1 + shift * pattern)).requires_grad_()
        with seeding.restoring(seeding.global_generators(x.device)):
            samples.append(_constant_slopes(moved, fn(moved)))
    return {
        kind
        for (kind, before), (_, here), (_, after) in zip(*samples, strict=False)
        if before.shape == here.shape == after.shape and _changes_smoothly(before, here, after)
    }


def _constant_slopes(x: Tensor, y: Tensor) -> list[tuple[type, Tensor]]:
    """What each custom node makes of a gradient of ones, where that has no graph and is not those ones."""
    found: list[tuple[type, Tensor]] = []

    def note(kind: type, outgoing: Iterable[Tensor | None], incoming: Iterable[Tensor | None]) -> None:
        ones = [gradient for gradient in incoming if gradient is not None]
        for slope in outgoing:
            if slope is not None and not slope.requires_grad and not any(slope.is_set_to(one) for one in ones):
                found.append((kind, slope))

    with ExitStack() as hooks:
        for node in nodes_behind(y):
            if isinstance(node, BackwardCFunction):
                hooks.enter_context(node.register_prehook(_ones_like))
                hooks.enter_context(node.register_hook(partial(note, type(node))))
        torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True, allow_unused=True)
    return found


def _ones_like(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else torch.ones_like(gradient) for gradient in gradients)


def _changes_smoothly(before: Tensor, here: Tensor, after: Tensor) -> bool:
    """At a kink, all of the change lies on one side."""
    change = (after - before).abs()
    bend = (after - 2 * here + before).abs()
    return bool(((change > 100 * torch.finfo(here.dtype).eps * here.abs()) & (bend < change / 4)).any())
