"""Checks of what the operators assume of ``fn``. None draws a random number."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils import seeding
from lightning_inputgrad._utils.containers import tensors_in
from lightning_inputgrad._utils.graph import leaves_behind, nodes_behind, refusing_derivative
from lightning_inputgrad.ops._reverse.differences import precision_of
from lightning_inputgrad.ops._reverse.safe_kernels import UNSAFE, SafeKernels

_DATA: Any = Tensor.data
_CUTTING = {
    *(Tensor.detach, Tensor.detach_, torch.detach, torch.tensor, _DATA.__get__),
    *(Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.item),
}
_SPECIAL = {function for name in torch.special.__all__ if callable(function := getattr(torch.special, name))}
_BATCH_NORMS = {F.batch_norm, torch.batch_norm_stats}
_BACKWARD_PASSES = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_WATCHED = frozenset({*UNSAFE, *_CUTTING, *_SPECIAL, *_BATCH_NORMS, *_BACKWARD_PASSES})

_DETACHED = (
    "`fn` cuts its argument off from the graph, by `detach()`, `.data`, NumPy or `no_grad`, so the derivatives through "
    "that part would be zero. Use the argument as it is: it requires grad already."
)
_WITHOUT_GRAPH = (
    "`fn` takes a derivative of its input without `create_graph=True`, so the result would lack that derivative's "
    "terms. Pass `create_graph=True` there, or use `ops.grad`. If it is meant as a constant, detach it."
)
COUPLED = (
    "The points of `fn(x)` depend on each other, as after a mean over the batch or a Fourier layer, so a point has no "
    "derivative of its own. Use fixed statistics, or make each group of dependent points one point with `point_dims`. "
    "For the derivative of the sum over all points, use `ops.grad(fn(x), x)`."
)


class Inspection(SafeKernels):
    """Runs ``fn`` with safe kernels, and watches for what autograd would silently take for a constant."""

    def __init__(self, x: Tensor, order: int, may_train: bool) -> None:
        super().__init__(order, may_train)
        self._x = x
        # Some of them, at which the next search can stop.
        self._nodes_from_x = {x.grad_fn}
        # What has the values of `x` in it, but not its graph.
        self._cut_off: WeakValueDictionary[int, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func not in _WATCHED and self._cut_off is None and torch.is_grad_enabled():
            return func(*args, **kwargs or {})
        kwargs = kwargs or {}
        is_unseen = not torch.is_grad_enabled() and not torch_private.is_in_custom_forward()
        cuts = (is_unseen or func in _CUTTING) and self._is_from_x(args)
        if func in _BATCH_NORMS and kwargs.get("training", True):
            raise ValueError(
                "`fn` uses batch norm in training mode, so its points depend on each other. Put the layer in eval mode "
                "with running statistics, or use layer norm."
            )
        if func in _BACKWARD_PASSES and not kwargs.get("create_graph") and self._is_from_x(args[0]):
            if func is not torch.autograd.grad:
                raise RuntimeError(_WITHOUT_GRAPH)
            gradients = self._call_safely(func, args, kwargs)
            return tuple(refusing_derivative(_WITHOUT_GRAPH, gradient, self._x) for gradient in gradients)
        result = self._call_safely(func, args, kwargs) if func in UNSAFE else func(*args, **kwargs)
        if func in _SPECIAL and not result.requires_grad and self._is_from_x(args):
            return refusing_derivative(_no_derivative(func), result, self._x)
        if cuts and self._cut_off is None:
            self._cut_off = WeakValueDictionary()
        if self._cut_off is not None and isinstance(result, Tensor) and result.is_leaf:
            operands = [operand for arg in args for operand in (arg if isinstance(arg, (list, tuple)) else [arg])]
            if cuts or any(id(operand) in self._cut_off for operand in operands):
                self._cut_off[id(result)] = result
        return result

    def check_result(self, y: Tensor) -> None:
        """Stopping one gradient on purpose is fine. Stopping all, or starting a new graph from ``x``, is not meant."""
        cut_off = self._cut_off
        if cut_off is not None and (not self._is_from_x(y) or any(id(leaf) in cut_off for leaf in leaves_behind(y))):
            raise RuntimeError(_DETACHED)

    def _is_from_x(self, data: Any) -> bool:
        tensors, x = [tensor for tensor in tensors_in(data) if tensor.requires_grad], self._x
        if any(tensor is x for tensor in tensors):
            return True
        for node in nodes_behind(*tensors):
            if node in self._nodes_from_x or getattr(node, "variable", None) is x:
                if len(tensors) == 1:
                    self._nodes_from_x.add(tensors[0].grad_fn)
                return True
        return False


def _no_derivative(function: Any) -> str:
    return (
        f"Torch has no derivative for `torch.{function.__name__.replace('_', '.', 1)}`. Wrap it in a "
        "`torch.autograd.Function` whose `backward` gives its derivative. If it is meant as a constant, detach it."
    )


def halves(x: Tensor) -> list[Tensor]:
    """``(N, 1)`` masks: the first half, and one that follows the golden ratio, so that it splits any regular group."""
    positions = torch.arange(len(x), device=x.device)[:, None]
    return [positions < len(x) // 2, positions * 40503 % 65536 < 32768]


def uneven_weights(matrix: Tensor) -> Tensor:
    """One for each column. Equal ones would cancel in a softmax or a difference."""
    return torch.arange(2, 2 + matrix.shape[1], dtype=matrix.dtype, device=matrix.device).sqrt()


def couples_points(x: Tensor, y: Tensor) -> bool:
    """Whether a row of the matrix ``y`` depends on another row of ``x``: that is, half of them on the other half."""
    if len(x) < 2 or not y.requires_grad or x.is_meta:
        return False
    # A shift by the largest entry of all, which cancels, leaves some rounding.
    tolerance = math.sqrt(precision_of(x.dtype, x.device))
    for is_chosen in halves(x):
        (gradient,) = torch.autograd.grad(y, x, is_chosen * uneven_weights(y), retain_graph=True, allow_unused=True)
        if gradient is not None:
            sizes = gradient.abs().nan_to_num(0, 0, 0)  # a zero may meet an infinity
            if ((sizes * ~is_chosen).amax(0) > tolerance * sizes.mean(0)).any():
                return True
    return False


def stored_slopes(fn: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> set[type]:
    """The kinds of custom node behind ``y = fn(x)`` whose slope changes smoothly with ``x``, but has no graph.

    In the graph they look like a linear or a piecewise linear function, so only moving ``x`` tells them apart.
    """
    suspects = {kind for kind, _ in _constant_slopes(x, y)}
    if not suspects or x.dtype not in (torch.float32, torch.float64):
        return set()
    step, samples = torch.finfo(x.dtype).eps ** (1 / 3), []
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
    change, bend = (after - before).abs(), (after - 2 * here + before).abs()
    return bool(((change > 100 * torch.finfo(here.dtype).eps * here.abs()) & (bend < change / 4)).any())
