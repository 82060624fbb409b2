"""Sends each backward pass of an evaluation through the ambiguity check, and tells ``Activations`` while one runs."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lightning_inputgrad._evaluation import grad_mode
from lightning_inputgrad._evaluation.activations import Activations
from lightning_inputgrad._evaluation.ambiguity import AmbiguityCheck
from lightning_inputgrad._evaluation.freezing import Freeze
from lightning_inputgrad._evaluation.grad_mode import Mode
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._upstream.torch_private import BackwardPass
from lightning_inputgrad._utils.graph import wrapping_backward


class GraphTracker:
    """Follows what autograd records for a frozen model, in this thread and inside its ``with`` block."""

    def __init__(self, freeze: Freeze, modules: list[nn.Module], checks_ambiguity: bool) -> None:
        self.freeze = freeze
        self.activations = Activations(freeze, modules)
        self.stock_mode = self.activations.stock_mode
        self._check = AmbiguityCheck(self.stock_mode, freeze) if checks_ambiguity else None
        self._stack = ExitStack()

    def __enter__(self) -> "GraphTracker":
        self._stack.enter_context(self.activations)
        self._stack.enter_context(wrapping_backward(self._around_backward))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def begin(self) -> None:
        """A batch or a group of hooks begins."""
        self.activations.begin()
        if self._check is not None:
            self._check.begin()

    def is_constant_on_stock(self, tensor: Tensor) -> bool:
        return self.stock_mode.mode_of(tensor.grad_fn) is Mode.OFF

    def _around_backward(self, run: Callable[[], Any], backward_pass: BackwardPass) -> Any:
        stock = self.stock_mode
        if grad_mode.active.mode is not stock or torch_private.is_in_backward() or _is_traced(backward_pass):
            return run()
        if self._check is not None:
            self._check.check(backward_pass)
        if stock.blocks:
            stock.blocks[-1].has_derivative = True
        self.activations.is_in_backward = True
        previous = stock.switch(Mode.ON)  # a backward pass records in the same way in both meanings
        try:
            # A checkpoint recomputes its activations, and they get the same graph only in this thread.
            with torch.autograd.set_multithreading_enabled(False) if self.activations.has_acted else nullcontext():
                return run()
        finally:
            self.activations.is_in_backward = False
            stock.switch(previous)


def _is_traced(backward_pass: BackwardPass) -> bool:
    """The compiler traces backward passes with tensors of its own."""
    return any(
        isinstance(output, Tensor) and torch_private.has_own_dispatch(output) for output in backward_pass.outputs
    )
