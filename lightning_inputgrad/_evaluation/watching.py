"""Patches of torch that tell a thread's freezes what its program does to parameters, copies and optimizers.

Torch has no hooks for these events. The patches last for one evaluation, and other threads get torch's own behaviour.
"""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial, wraps
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_inputgrad._evaluation.stand_in import MissingGradient
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._upstream.torch_private import BackwardPass
from lightning_inputgrad._utils.graph import wrapping_backward
from lightning_inputgrad._utils.patching import SharedSetting, called_from_user_code, overridden

_FLAG: Any = Tensor.requires_grad


class _ThreadFreezes(threading.local):
    def __init__(self) -> None:
        # Each open `Freeze`, the innermost last.
        self.freezes: list[Any] = []


active = _ThreadFreezes()


@contextmanager
def _watching() -> Iterator[None]:
    with (
        overridden(
            (Optimizer, "add_param_group", _followed_by(Optimizer.add_param_group, _note_optimizer)),
            (Optimizer, "zero_grad", _followed_by(Optimizer.zero_grad, _thaw)),
            (nn.Parameter, "__deepcopy__", _followed_by(nn.Parameter.__deepcopy__, _note_copy)),
            (nn.Parameter, "__reduce_ex__", _with_users_flag(nn.Parameter.__reduce_ex__)),
            (nn.Parameter, "requires_grad_", _followed_by(nn.Parameter.requires_grad_, _note_flag)),
            (nn.Parameter, "requires_grad", _WATCHED_FLAG),
        ),
        register_optimizer_step_pre_hook(_refuse_missing_gradients),
        wrapping_backward(_around_backward),
    ):
        yield


def _detached_numpy(tensor: Tensor, **options: Any) -> Any:
    """A thaw, or a graph for an activation, reaches results that the program expects to have none."""
    return super(Tensor, tensor.detach() if active.freezes else tensor).numpy(**options)


WATCHING = SharedSetting(_watching)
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


# --- Flags and copies ---


@torch_private.never_compiled_alone
def _read_flag(parameter: nn.Parameter) -> bool:
    flag = _FLAG.__get__(parameter)
    caller = sys._getframe(1)  # noqa: SLF001
    if active.freezes and called_from_user_code(caller):
        return _report_reading(parameter, flag, caller)
    return flag


@torch.compiler.disable
def _report_reading(parameter: nn.Parameter, flag: bool, caller: FrameType) -> bool:
    with torch_private.without_function_modes():
        for freeze in reversed(active.freezes):
            flag = freeze.note_reading(parameter, flag, caller)
    return flag


def is_building_optimizer(frame: FrameType) -> bool:
    """A ``filter`` or a generator of parameters runs only inside the optimizer's constructor."""
    return any(
        outer.f_globals.get("__name__") == Optimizer.__module__
        and outer.f_code.co_name in ("__init__", "add_param_group")
        for outer, _ in traceback.walk_stack(frame)
    )


def _note_flag(_: object, parameter: nn.Parameter, requires_grad: bool = True) -> None:
    active.freezes[-1].note_flag(parameter, requires_grad)


_WATCHED_FLAG = property(_read_flag, _followed_by(_FLAG.__set__, _note_flag))


def _note_copy(copy: nn.Parameter, parameter: nn.Parameter, memo: dict) -> None:
    for freeze in active.freezes:
        freeze.note_copy(parameter, copy)


@cache
def _with_users_flag(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """What is unpickled is out of our sight, so a pickle holds the flag that it would hold without us."""

    @wraps(reduce)
    def wrapper(parameter: nn.Parameter, protocol: int) -> Any:
        rebuild, (data, flag, *rest) = reduce(parameter, protocol)
        return rebuild, (data, flag or any(freeze.is_users_trainable(parameter) for freeze in active.freezes), *rest)

    return wrapper


# --- Optimizers and backward passes ---


def _parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _thaw(_: None, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    for freeze in active.freezes:
        freeze.thaw(_parameters_of(optimizer))


def _note_optimizer(_: None, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    _thaw(None, optimizer)
    for freeze in active.freezes:
        freeze.readings.note_optimizer(optimizer)


@torch.compiler.disable
def _refuse_missing_gradients(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    """Runs before the optimizer has changed its state."""
    if not active.freezes:
        return
    with torch_private.without_function_modes():
        for freeze in active.freezes:
            freeze.readings.check_optimizer(optimizer)
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))  # which may still zero the gradients
        for parameter in () if has_closure else _parameters_of(optimizer):
            if isinstance(parameter.grad, MissingGradient):
                parameter.grad.value()


def _around_backward(run: Callable[[], Any], backward_pass: BackwardPass) -> Any:
    if not active.freezes or torch_private.is_in_backward():
        return run()
    for freeze in active.freezes:
        freeze.readings.check_backward(backward_pass)
    # We compare the numbers of nodes, and autograd's thread for a GPU would number its new nodes by a count of its own.
    with torch.autograd.set_multithreading_enabled(False) if backward_pass.create_graph else nullcontext():
        result = run()
    if backward_pass.fills_grad and not backward_pass.inputs:
        with torch_private.without_function_modes():
            for freeze in active.freezes:
                freeze.mark_missing_gradients(backward_pass)
    return result
