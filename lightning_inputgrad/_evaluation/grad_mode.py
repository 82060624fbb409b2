"""Follows the grad mode that stock Lightning would have, while the real one stays on.

Stock Lightning records a graph only inside a program's own ``torch.enable_grad()`` blocks. We record everywhere, as
training does. Autograd numbers its nodes in order, so noting the number at each switch tells where a node was
recorded::

    y = net(x)                    # nodes 0 to 2: OFF
    with torch.enable_grad():     # a switch at 3
        loss = (x - y).sum()      # nodes 3 and 4: ON

``ambiguity.py`` uses that to refuse an ambiguous derivative, ``activations.py`` to act only inside blocks, and
``scope.py`` to release what stock Lightning would not have recorded.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from types import FrameType
from typing import Any

import torch

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._upstream.torch_private import next_node_number, node_number
from lightning_inputgrad._utils.patching import SharedSetting, called_from_user_code, overridden


class Mode(IntEnum):
    OFF = 0
    # The program may have turned it off again, where we could not see that.
    UNKNOWN = 1
    ON = 2


@dataclass
class GradBlock:
    """A ``with`` block that sets grad mode."""

    mode_before: Mode
    # A library's block does not count: on stock Lightning it would not have been opened, or would record nothing.
    from_library: bool = False
    # The compiler opens a block only around a graph break. The operations before and after that run in its graphs.
    is_compiled: bool = False
    has_derivative: bool = False


class _ThreadMode(threading.local):
    mode: "StockGradMode | None" = None


active = _ThreadMode()


class StockGradMode:
    """Holds for one thread, inside its ``with`` block. ``on_switch`` is called whenever the mode has changed."""

    def __init__(self, on_switch: Callable[[], None]) -> None:
        self.mode = Mode.OFF
        self._on_switch = on_switch
        # The node number at each switch, and the mode from then on.
        self._numbers = [next_node_number()]
        self._modes = [Mode.OFF]
        # All nodes that were recorded outside a block have lower numbers than this.
        self._end_of_outside = -1
        self._has_unknown_nodes = False
        self.blocks: list[GradBlock] = []
        # The mode around a compiled block that may still be open.
        self._around_compiled: Mode | None = None
        # Where the program last turned grad mode on without a `with`.
        self._turned_on_at: tuple | None = None
        # Whether the current step or group of hooks has had a block.
        self.has_block = False

    def __enter__(self) -> "StockGradMode":
        _WATCHING.__enter__()
        self._outer = active.mode
        active.mode = self
        return self

    def __exit__(self, *_: object) -> None:
        active.mode = self._outer
        _WATCHING.__exit__()

    def begin(self) -> None:
        """A batch or a group of hooks begins."""
        if self._around_compiled is not None:
            self.switch(self._take_mode())
        self.has_block = self.mode is not Mode.OFF

    def mode_of(self, node: Any) -> Mode:
        """Leaves, and nodes from before the evaluation, are there on stock Lightning too."""
        number = node_number(node)
        if not self._numbers[0] <= number < next_node_number():
            return Mode.ON
        return self._modes[bisect_right(self._numbers, number) - 1]

    def has_outside_nodes(self, after: int = -1) -> bool:
        """Whether a node with a higher number than ``after`` may have been recorded outside the blocks."""
        is_recording_outside = self.mode is not Mode.ON and next_node_number() > self._numbers[-1]
        return (next_node_number() if is_recording_outside else self._end_of_outside) > after + 1

    def has_unknown_nodes(self) -> bool:
        return self._has_unknown_nodes or self.mode is Mode.UNKNOWN

    def switch(self, mode: Mode) -> Mode:
        """Returns the previous mode."""
        previous = self.mode
        if mode is not previous:
            number = next_node_number()
            if number > self._numbers[-1]:
                self._end_of_outside = self._end_of_outside if previous is Mode.ON else number
                self._has_unknown_nodes |= previous is Mode.UNKNOWN
                self._numbers.append(number)
                self._modes.append(mode)
            self.mode = self._modes[-1] = mode
            self._on_switch()
        return previous

    def enter_block(self, is_on: bool, frame: FrameType) -> None:
        if not _is_users(frame):
            self.blocks.append(GradBlock(self.mode, from_library=True))
            return
        self.blocks.append(GradBlock(self._take_mode(), is_compiled=torch_private.is_compiled(frame)))
        self.has_block |= is_on
        self.switch(Mode.ON if is_on else Mode.OFF)

    def exit_block(self) -> None:
        block = self.blocks.pop() if self.blocks else None
        if block is None or block.from_library:
            return
        may_go_on = block.is_compiled and not block.has_derivative and self.mode > block.mode_before
        self._around_compiled = block.mode_before if may_go_on else None
        self.switch(Mode.UNKNOWN if may_go_on else block.mode_before)

    def set_by_hand(self, is_on: bool, frame: FrameType) -> Mode:
        """The program has called ``set_grad_enabled``. Returns the previous mode."""
        previous = self.mode
        self.has_block |= is_on
        caller = frame.f_back or frame
        place = frame.f_code, frame.f_lineno, caller.f_code, caller.f_lineno
        if is_on and previous is Mode.ON and not self._is_in_users_block() and place != self._turned_on_at:
            # It may be putting back what `is_grad_enabled()` has told it, which would have been False without us.
            self.switch(Mode.UNKNOWN)
        elif is_on:
            self._turned_on_at = place
            self.switch(Mode.ON)
        else:
            self.switch(Mode.OFF)
        return previous

    def _is_in_users_block(self) -> bool:
        return any(not block.from_library for block in self.blocks)

    def _take_mode(self) -> Mode:
        """The mode to come back to. A compiled block that may still be open ends here at the latest."""
        mode = self.mode if self._around_compiled is None else self._around_compiled
        self._around_compiled = None
        return mode


# --- Seeing the blocks ---


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == torch_private.DECORATOR_MODULE or called_from_user_code(frame)


def _enter(stock: StockGradMode, block: Any, frame: FrameType) -> None:
    # `inference_mode(False)` turns grad mode on as well.
    stock.enter_block(isinstance(block, torch.enable_grad) or not block.mode, frame)


def _exit(stock: StockGradMode, block: Any, frame: FrameType) -> None:
    stock.exit_block()


def _make_setter(stock: StockGradMode, setter: Any, frame: FrameType) -> None:
    # Torch's own calls put back the real mode, which says nothing about that of stock Lightning.
    if called_from_user_code(frame):
        setter.stock_mode_before = stock.set_by_hand(bool(setter.mode), frame)


def _take_back_setter(stock: StockGradMode, setter: Any, frame: FrameType) -> None:
    if hasattr(setter, "stock_mode_before"):
        stock.switch(vars(setter).pop("stock_mode_before"))


def _enter_setter(stock: StockGradMode, setter: Any, frame: FrameType) -> None:
    _take_back_setter(stock, setter, frame)
    stock.enter_block(bool(setter.mode), frame)


# Torch has no hook for a change of grad mode, so these methods are wrapped.
_REPORTS = (
    (torch.enable_grad, "__enter__", _enter),
    (torch.enable_grad, "__exit__", _exit),
    (torch.inference_mode, "__enter__", _enter),
    (torch.inference_mode, "__exit__", _exit),
    # This one acts as soon as it is made. As a decorator it takes that back, and is entered for each call.
    (torch.set_grad_enabled, "__init__", _make_setter),
    (torch.set_grad_enabled, "__call__", _take_back_setter),
    (torch.set_grad_enabled, "__enter__", _enter_setter),
    (torch.set_grad_enabled, "__exit__", _exit),
)


@cache
def _reporting(method: Callable[..., Any], report: Callable[[StockGradMode, Any, FrameType], None]) -> Any:
    @torch.compiler.disable
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if (stock := active.mode) is not None:
            report(stock, self, torch_private.caller_past_disable())
        return result

    return wrapper


def _watching() -> AbstractContextManager:
    return overridden(*[(kind, name, _reporting(getattr(kind, name), report)) for kind, name, report in _REPORTS])


_WATCHING = SharedSetting(_watching)
