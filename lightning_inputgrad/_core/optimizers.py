"""Noticing an optimizer that steps, during an evaluation, on parameters that we froze."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_inputgrad._core.freezing import Freeze
from lightning_inputgrad._core.hook_view import HookView

_WARNING = (
    "An optimizer steps on parameters that lightning_inputgrad has frozen, or on a copy of them, so they do not move. "
    "To train during an evaluation, name them in `keep_trainable`, such as `keep_trainable='*'`."
)


@contextmanager
def warning_of_idle_optimizers(freeze: Freeze) -> Iterator[None]:
    checked: WeakSet[Optimizer] = WeakSet()
    has_warned = False

    @torch.compiler.disable
    def check(optimizer: Optimizer, *_: Any) -> None:
        nonlocal has_warned
        if has_warned or optimizer in checked:
            return
        checked.add(optimizer)
        with HookView.hidden():
            has_warned = _is_idle(optimizer, freeze)
        if has_warned:
            warnings.warn(_WARNING, stacklevel=2)

    with register_optimizer_step_pre_hook(check):
        yield


def _is_idle(optimizer: Optimizer, freeze: Freeze) -> bool:
    """Whether it holds some of the model's parameters and can move none. If it can move some, the user has chosen."""
    moving: list[Tensor] = []
    idle: list[Tensor] = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, nn.Parameter):
                (moving if parameter.requires_grad or parameter.grad is not None else idle).append(parameter)
    trainable = [thawed.parameter for thawed in freeze.thawed.values() if thawed.requires_grad]
    return _has_any(idle, trainable) and not _has_any(moving, trainable)


def _has_any(parameters: list[Tensor], originals: list[nn.Parameter]) -> bool:
    """A copy is known by its values, which no step has changed yet."""
    by_form: dict[tuple, list[Tensor]] = {}
    for original in originals if parameters else ():
        if not nn.parameter.is_lazy(original):
            by_form.setdefault(_form(original), []).append(original)
    return any(
        parameter is original or torch.equal(parameter, original.to(parameter))
        for parameter in parameters
        for original in by_form.get(_form(parameter), ())
    )


def _form(parameter: Tensor) -> tuple:
    return parameter.shape, parameter.layout
