"""Gives the outputs of frozen layers the graph that their weights would have given them.

Saliency of tokens, Grad-CAM and backward hooks differentiate by an activation that depends only on weights and on
inputs that require no grad. Freezing would leave it without a graph. So inside the program's own grad blocks, and while
the model has a backward hook, a forward hook adds a zero that requires grad. A plain forward pass gets no hook and no
graph.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_inputgrad._evaluation import watching
from lightning_inputgrad._evaluation.flag_readings import ZERO_MARK
from lightning_inputgrad._evaluation.freezing import Freeze
from lightning_inputgrad._evaluation.grad_mode import Mode, StockGradMode
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import map_tensors
from lightning_inputgrad._utils.graph import is_recording, leaves_behind
from lightning_inputgrad._utils.patching import SharedSetting, overridden


class _ThreadActivations(threading.local):
    activations: "Activations | None" = None


_active = _ThreadActivations()


class Activations:
    """Holds for one thread, inside its ``with`` block. The forward hook is in place only while it is needed."""

    def __init__(self, freeze: Freeze, modules: list[nn.Module]) -> None:
        self._freeze = freeze
        self.stock_mode = StockGradMode(on_switch=self._update)
        # The tables of backward hooks that are in use, or were when we last looked.
        self._hook_tables = torch_private.backward_hook_tables(modules)
        self._is_hooked = False
        self._stack = ExitStack()
        # Whether an output has got a graph in this step. A backward pass may then recompute it, for a checkpoint.
        self.has_acted = False
        self.is_in_backward = False

    def __enter__(self) -> "Activations":
        self._outer = _active.activations
        _active.activations = self
        self._stack.enter_context(self.stock_mode)
        self._stack.enter_context(_WATCHING_HOOKS)
        self._update()
        return self

    def __exit__(self, *_: object) -> None:
        _active.activations = self._outer
        self._set_hook(False)
        self._stack.close()

    def begin(self) -> None:
        """A batch or a group of hooks begins."""
        self.has_acted = False
        self.stock_mode.begin()
        if self._hook_tables:
            self._hook_tables = [table for table in self._hook_tables if table]
            self._update()

    def note_backward_hook(self, table: dict) -> None:
        if not any(table is known for known in self._hook_tables):
            self._hook_tables.append(table)
        self._set_hook(True)

    def with_graph(self, layer: nn.Module, output: Any) -> Any:
        """The output of ``layer``, or ``None`` to leave it as it is."""
        if not (self._is_needed() and is_recording()) or torch_private.is_transformed():
            return None
        parameters = torch_private.own_parameters(layer)
        if not any(freeze.would_train(parameter) for parameter in parameters for freeze in watching.active.freezes):
            return None
        result = map_tensors(output, _plus_zero)
        if result is not output:
            self.has_acted = True
            self._freeze.detach_for_numpy()
        return result

    def _is_needed(self) -> bool:
        if self.is_in_backward:
            return self.has_acted
        return self.stock_mode.mode is not Mode.OFF or any(self._hook_tables)

    def _update(self) -> None:
        self._set_hook(self._is_needed() or (self.is_in_backward and self._is_hooked))

    def _set_hook(self, is_on: bool) -> None:
        if is_on != self._is_hooked:
            self._is_hooked = is_on
            _FORWARD_HOOK.__enter__() if is_on else _FORWARD_HOOK.__exit__()


def has_only_our_graph(tensor: Tensor) -> bool:
    """Whether nothing but our zeros makes ``tensor`` require grad."""
    return all(hasattr(leaf, ZERO_MARK) for leaf in leaves_behind(tensor))


def _plus_zero(output: Tensor) -> Tensor:
    is_differentiable = output.layout == torch.strided and (output.is_floating_point() or output.is_complex())
    if output.requires_grad or not is_differentiable:
        return output
    # Making the output itself a leaf would forbid in-place activations. Adding -0.0 keeps even the sign of a zero.
    zero = torch.full((), -0.0, dtype=output.dtype, device=output.device, requires_grad=True)
    setattr(zero, ZERO_MARK, True)
    result = output + zero
    vars(result).update(vars(output))
    return result


@torch_private.never_compiled_alone
def _forward_hook(layer: nn.Module, inputs: tuple, output: Any) -> Any:
    # Compiled code stays the same inside and outside blocks. Its own output gets a graph from the eager call around it.
    if torch.compiler.is_compiling():
        return None
    is_tensor_with_graph = type(output) is Tensor and output.requires_grad
    return None if is_tensor_with_graph else _with_graph(layer, output)


@torch.compiler.disable
def _with_graph(layer: nn.Module, output: Any) -> Any:
    activations = _active.activations
    return None if activations is None else activations.with_graph(layer, output)


@cache
def _reporting(make_handle: Callable[..., None]) -> Callable[..., None]:
    """Each way of registering a backward hook on a module makes a handle, so one patch sees them all."""

    @torch_private.never_compiled_alone
    @wraps(make_handle)
    def wrapper(handle: RemovableHandle, table: Any, *args: Any, **kwargs: Any) -> None:
        make_handle(handle, table, *args, **kwargs)
        if not torch.compiler.is_compiling() and _active.activations is not None:
            caller = sys._getframe(1).f_code.co_name  # noqa: SLF001
            if caller.startswith("register_") and "backward" in caller:
                _active.activations.note_backward_hook(table)

    return wrapper


_FORWARD_HOOK = SharedSetting(lambda: torch_private.first_forward_hook(_forward_hook))
_WATCHING_HOOKS = SharedSetting(lambda: overridden((RemovableHandle, "__init__", _reporting(RemovableHandle.__init__))))
