"""Checks of what the operators assume of ``fn``. They run in its first call only, and draw no random number."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils import seeding
from lightning_inputgrad._utils.graph import leaves_behind, nodes_behind
from lightning_inputgrad.ops._reverse.safe_kernels import depends_on

_CUTTING = {"detach", "detach_", "numpy", "__array__", "tolist", "item", "tensor"}
_FLAG: Any = Tensor.requires_grad
_DATA: Any = Tensor.data
_DETACHED = (
    "`fn` cuts its argument off from the graph, by `detach()`, `.data`, NumPy or `no_grad`, so the derivatives through "
    "that part are zero. Use the argument as it is: it requires grad already."
)


class Inspection(TorchFunctionMode):
    """Watches one run of ``fn`` for what autograd silently takes for a constant."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self._x = x
        self._has_cut = False
        self._marked_after_cut: list[Tensor] = []
        self._without_derivative: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(func, "__name__", "")
        is_unseen = not torch.is_grad_enabled() and not torch_private.is_in_custom_forward()
        if not self._has_cut and (name in _CUTTING or func == _DATA.__get__ or is_unseen):
            self._has_cut = depends_on(args, self._x)
        if self._has_cut and (name == "requires_grad_" or func == _FLAG.__set__):
            self._marked_after_cut.append(args[0])
        result = func(*args, **kwargs or {})
        is_special = name.startswith("special_") and torch.is_grad_enabled()
        if is_special and not result.requires_grad and depends_on(args, self._x):
            self._without_derivative.add(name.replace("_", ".", 1))
        return result

    def findings(self, y: Tensor) -> list[str]:
        found = [
            f"Torch has no derivative for `torch.{name}`, so it counts as a constant. Wrap it in a "
            "`torch.autograd.Function` whose `backward` gives its derivative."
            for name in sorted(self._without_derivative)
        ]
        # Stopping one gradient on purpose is fine. Stopping all, or starting a new graph, is hardly meant.
        marked = set(map(id, self._marked_after_cut))
        if self._has_cut and (not depends_on(y, self._x) or any(id(leaf) in marked for leaf in leaves_behind(y))):
            found.append(_DETACHED)
        return found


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
