"""Patches of torch that tell a thread's freezes what its program does to parameters, copies and optimizers."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_inputgrad._evaluation.stand_in import MissingGradient
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._upstream.torch_private import BackwardPass
from lightning_inputgrad._utils.graph import wrapping_backward
from lightning_inputgrad._utils.patching import SharedSetting, is_programs, overridden, replaced

_FLAG: Any = Tensor.requires_grad


class _Active(threading.local):
    def __init__(self) -> None:
        # Each open `Freeze`, the innermost last.
        self.freezes: list[Any] = []
        self.is_building_optimizer = False


active = _Active()


@contextmanager
def _watching() -> Iterator[None]:
    """Tell the freezes of a thread what its program does. Other threads have none."""
    with (
        overridden(
            (Optimizer, "__init__", _watching_flags_in(Optimizer.__init__)),
            (Optimizer, "add_param_group", _followed_by(Optimizer.add_param_group, _thaw)),
            (Optimizer, "zero_grad", _followed_by(Optimizer.zero_grad, _thaw)),
            (nn.Parameter, "__deepcopy__", _followed_by(nn.Parameter.__deepcopy__, _note_copy)),
            (nn.Parameter, "requires_grad_", _followed_by(nn.Parameter.requires_grad_, _note_call)),
            (nn.Parameter, "__setattr__", _followed_by(nn.Parameter.__setattr__, _note_assignment)),
        ),
        register_optimizer_step_pre_hook(_refuse_missing_gradients),
        wrapping_backward(_marking_missing_gradients),
    ):
        yield


def _detached_numpy(tensor: Tensor, **options: Any) -> Any:
    """Code that zeroes an optimizer out of habit does not expect the graph that a thaw gives its results."""
    return super(Tensor, tensor.detach() if active.freezes else tensor).numpy(**options)


@torch.compiler.disable
def _read_flag(parameter: nn.Parameter) -> bool:
    if active.freezes and is_programs(torch_private.caller_past_disable()):
        with torch_private.without_function_modes():
            for freeze in active.freezes:
                freeze.note_reading(parameter, active.is_building_optimizer)
    return _FLAG.__get__(parameter)


WATCHING = SharedSetting(_watching)
_WATCHED_FLAG = property(_read_flag, _FLAG.__set__)
WATCHING_FLAGS = SharedSetting(partial(overridden, (nn.Parameter, "requires_grad", _WATCHED_FLAG)))
DETACHING_NUMPY = SharedSetting(partial(overridden, (Tensor, "numpy", _detached_numpy)))


@cache
def _followed_by(method: Callable[..., Any], then: Callable[..., None]) -> Callable[..., Any]:
    @torch.compiler.disable
    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if active.freezes:
            with torch_private.without_function_modes():
                then(result, *args, **kwargs)
        return result

    return wrapper


@cache
def _watching_flags_in(build: Callable[..., None]) -> Callable[..., None]:
    """A ``filter`` or a generator of parameters runs only inside the optimizer's constructor."""

    @torch.compiler.disable
    @wraps(build)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        with WATCHING_FLAGS if active.freezes else nullcontext(), replaced(active, "is_building_optimizer", True):
            build(*args, **kwargs)

    return wrapper


def _parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _thaw(_: None, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    for freeze in active.freezes:
        freeze.thaw(_parameters_of(optimizer))


def _note_copy(copy: nn.Parameter, parameter: nn.Parameter, memo: dict) -> None:
    for freeze in active.freezes:
        freeze.note_copy(parameter, copy)


def _note_call(_: Tensor, parameter: nn.Parameter, requires_grad: bool = True) -> None:
    active.freezes[-1].note_flag(parameter, requires_grad)


def _note_assignment(_: None, parameter: nn.Parameter, name: str, value: Any) -> None:
    if name == "requires_grad":
        active.freezes[-1].note_flag(parameter, value)


@torch.compiler.disable
def _refuse_missing_gradients(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    """Before the optimizer has changed its state. One with a closure may still zero them."""
    if active.freezes and not any(map(callable, (*args[1:], *kwargs.values()))):
        with torch_private.without_function_modes():
            for parameter in _parameters_of(optimizer):
                if isinstance(parameter.grad, MissingGradient):
                    parameter.grad.value()


def _marking_missing_gradients(run: Callable[[], Any], backward_pass: BackwardPass) -> Any:
    result = run()
    if backward_pass.fills_grad and not backward_pass.inputs and not torch_private.is_in_backward():
        with torch_private.without_function_modes():
            for freeze in active.freezes:
                freeze.mark_missing_gradients(backward_pass)
    return result
