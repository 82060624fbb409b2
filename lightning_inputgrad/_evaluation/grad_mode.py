"""Refusing a derivative that means one thing in stock Lightning and another in training.

Stock Lightning records a graph only inside a program's own ``torch.enable_grad()`` blocks, so all else is a constant
there. We record everywhere, as training does. A derivative has two meanings if stock Lightning could take it, and what
we recorded outside the blocks adds a further path to its input. Autograd numbers its nodes in order, which tells where
each was recorded.
"""

import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad._evaluation.freezing import Freeze, lacks_graph
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._upstream.torch_private import BackwardPass, next_node_number, node_number
from lightning_inputgrad._utils.graph import wrapping_backward
from lightning_inputgrad._utils.patching import SharedSetting, add_note, is_programs, overridden

_TWO_MEANINGS = (
    "This derivative has two meanings, and lightning_inputgrad will not guess. It is taken of something from a "
    "`torch.enable_grad()` block, but also passes through something that was computed outside such blocks. Stock "
    "Lightning takes that part for a constant, and training does not. Pass `enable_grad=False` to the callback for "
    "Lightning's meaning, as guided samplers expect, or `enable_grad=True` for that of training."
)
_ON_NOTE = (
    "lightning_inputgrad keeps grad mode on in steps, hooks and data loading. If your code relies on Lightning's "
    "`no_grad` and has its own `torch.enable_grad()` blocks, pass `enable_grad=False` to the callback. Otherwise "
    "`detach()` the tensor, or put that part under `torch.no_grad()`."
)
_OFF_NOTE = "With `enable_grad=False`, only what runs inside `torch.enable_grad()` has a graph."
_UNWANTED_GRAPH = re.compile(
    "that requires grad|requires_grad flags of leaf|don't support automatic differentiation|Cowardly refusing"
    "|backward through the graph a second time|created explicitly by the user|out of memory|can't allocate memory"
)


def explain_grad_mode(error: BaseException, enable_grad: bool | None, has_block: bool) -> None:
    if enable_grad is False and lacks_graph(error):
        add_note(error, _OFF_NOTE)
    may_be_cause = has_block or _UNWANTED_GRAPH.search(str(error))
    if enable_grad is not False and may_be_cause and isinstance(error, Exception) and _TWO_MEANINGS not in str(error):
        add_note(error, _ON_NOTE)


class _Active(threading.local):
    mode: "StockGradMode | None" = None


_active = _Active()


class StockGradMode:
    """Follows, inside its block and in one thread, the grad mode that stock Lightning would have."""

    def __init__(self, freeze: Freeze) -> None:
        self._freeze = freeze
        self._is_on = False
        # The node numbers at which it went off and on again, in turn.
        self._switches = [next_node_number()]
        self._switches_before_batches: int | None = None
        # For each open block the mode before it, or `None` if it is a library's.
        self._before_blocks: list[bool | None] = []
        # Where the program last turned it on without a `with`: the id of a frame, and its line.
        self._turned_on_at: tuple[int, int] | None = None
        # For the current step or hook.
        self.has_block = self._needs_us = False

    def __enter__(self) -> "StockGradMode":
        _WATCHING.__enter__()
        self._outer, _active.mode = _active.mode, self
        return self

    def __exit__(self, *_: object) -> None:
        _active.mode = self._outer
        _WATCHING.__exit__()

    def begin(self, is_batch: bool) -> None:
        """A batch or a group of hooks begins."""
        self.has_block, self._needs_us, self._turned_on_at = self._is_on, False, None
        if is_batch:  # what earlier batches recorded is forgotten, so that their losses cause no search
            self.switch(True)
            if self._switches_before_batches is None:
                self._switches_before_batches = len(self._switches)
            del self._switches[self._switches_before_batches :]
            self.switch(self.has_block)

    def switch(self, is_on: bool) -> bool:
        """Returns the previous mode."""
        was_on, self._is_on = self._is_on, is_on
        if is_on != was_on:
            number = next_node_number()
            if is_on and self._switches[-1] == number:  # nothing was recorded outside
                self._switches.pop()
            else:
                self._switches.append(number)
        return was_on

    def enter_block(self, is_on: bool, is_own: bool) -> None:
        """A library's block does not count: it would not have been opened, or would have recorded nothing."""
        self._before_blocks.append(self.switch(is_on) if is_own else None)
        self.has_block |= is_on and is_own

    def exit_block(self) -> None:
        if self._before_blocks and (was_on := self._before_blocks.pop()) is not None:
            self.switch(was_on)

    def set(self, is_on: bool, frame: FrameType) -> bool:
        """The program has called ``set_grad_enabled``. Returns the previous mode."""
        place = id(frame), frame.f_lineno
        if is_on and self._is_on and self._turned_on_at and "is_grad_enabled" in frame.f_code.co_names:
            # It puts back the mode that it has read, which would have been off without us.
            is_on = self._turned_on_at[0] != place[0] or self._turned_on_at == place
        elif is_on and not self._is_on:
            self._turned_on_at = place
        self.has_block |= is_on
        return self.switch(is_on)

    def run_backward(self, run: Callable[[], Any], backward_pass: BackwardPass) -> Any:
        # `torch.func` and `ops` take their derivatives in blocks of their own, by inputs of their own.
        is_librarys = self._before_blocks[-1:] == [None] and not self._is_on
        was_on = self.switch(True)  # a backward pass records in the same way in both meanings
        try:
            if self._switches and not self._needs_us and not is_librarys:
                self._check(backward_pass)
            if backward_pass.create_graph and self.has_block and not self._needs_us:
                # A GPU's own thread would number the new nodes by a count of its own.
                with torch.autograd.set_multithreading_enabled(False):
                    return run()
            return run()
        finally:
            self.switch(was_on)

    def _is_outside(self, node: Any) -> bool:
        return bisect_right(self._switches, node_number(node)) % 2 == 1

    def _check(self, backward_pass: BackwardPass) -> None:
        roots = [node for node in map(_node_of, backward_pass.outputs) if node is not None]
        if any(map(self._is_outside, roots)):
            self._needs_us = True  # stock Lightning would have raised, so this code has only training's meaning
            return
        targets = {_end_of(_node_of(tensor) or tensor) for tensor in backward_pass.inputs}
        # No node that is older than every input leads to one.
        oldest = min((-1 if isinstance(end, Tensor) else node_number(end) for end in targets), default=-1)
        if not self.has_block or self._switches[-1] <= oldest + 1:
            return
        reached, edge = _search(roots, oldest, self._is_outside)
        in_stock = set(map(_end_of, reached))
        children = [child for node in edge for child, _ in node.next_functions if child is not None]
        further = set(map(_end_of, _search(children, oldest, None)[0]))
        if targets:
            is_ambiguous = bool(targets & in_stock & further)
            self._needs_us = not is_ambiguous and not targets <= in_stock
        else:
            leaves = [end for end in further if isinstance(end, Tensor)]
            trains = bool(leaves) and any(isinstance(end, Tensor) for end in in_stock)
            is_ambiguous = trains and any(leaf in in_stock or self._freeze.is_thawed(leaf) for leaf in leaves)
        if is_ambiguous:
            raise RuntimeError(_TWO_MEANINGS)


def _node_of(tensor: Any) -> Any:
    return tensor.grad_fn if isinstance(tensor, Tensor) else tensor.node


def _search(roots: list[Any], oldest: int, stops_at: Callable[[Any], bool] | None) -> tuple[list[Any], list[Any]]:
    """The nodes behind ``roots``, and those of them at which the search stopped."""
    reached, stops = list(dict.fromkeys(roots)), []
    seen = {None, *reached}
    for node in reached:  # grows as we go
        if stops_at is not None and stops_at(node):
            stops.append(node)
        elif oldest < 0 or node_number(node) > oldest:
            for child, _ in node.next_functions:
                if child not in seen:
                    seen.add(child)
                    reached.append(child)
    return reached, stops


def _end_of(node: Any) -> Any:
    """What a derivative that stops at ``node`` is taken by: its leaf if it has one. Tensors hash by identity."""
    return node.variable if type(node) is torch_private.LeafNode else node


# --- Seeing the blocks ---


def _is_programs(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == torch_private.DECORATOR_MODULE or is_programs(frame)


def _enter(mode: StockGradMode, block: Any, frame: FrameType) -> None:
    is_on = isinstance(block, torch.enable_grad) or not block.mode  # `inference_mode(False)` turns it on as well
    mode.enter_block(is_on, _is_programs(frame))


def _exit(mode: StockGradMode, block: Any, frame: FrameType) -> None:
    mode.exit_block()


def _set(mode: StockGradMode, setter: Any, frame: FrameType) -> None:
    # Torch's own calls put back the real mode, which says nothing about that of stock Lightning.
    if _is_programs(frame) and not hasattr(setter, "stock_mode_before"):
        setter.stock_mode_before = mode.set(bool(setter.mode), frame)


def _unset(mode: StockGradMode, setter: Any, frame: FrameType) -> None:
    if hasattr(setter, "stock_mode_before"):
        mode.switch(vars(setter).pop("stock_mode_before"))


@cache
def _reporting(method: Callable[..., Any], report: Callable[[StockGradMode, Any, FrameType], None]) -> Any:
    @torch.compiler.disable
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if (mode := _active.mode) is not None:
            report(mode, self, torch_private.caller_past_disable())
        return result

    return wrapper


def _checking(run: Callable[[], Any], backward_pass: BackwardPass) -> Any:
    # The compiler traces backward passes with tensors of its own.
    is_traced = any(
        isinstance(output, Tensor) and torch_private.has_own_dispatch(output) for output in backward_pass.outputs
    )
    if _active.mode is None or is_traced or torch_private.is_in_backward():
        return run()
    return _active.mode.run_backward(run, backward_pass)


_REPORTS = (
    (torch.enable_grad, "__enter__", _enter),
    (torch.enable_grad, "__exit__", _exit),
    (torch.inference_mode, "__enter__", _enter),
    (torch.inference_mode, "__exit__", _exit),
    # It acts when it is made. As a decorator it takes that back, and is entered for each call.
    (torch.set_grad_enabled, "__init__", _set),
    (torch.set_grad_enabled, "__call__", _unset),
    (torch.set_grad_enabled, "__enter__", _set),
    (torch.set_grad_enabled, "__exit__", _unset),
)


@contextmanager
def _watching() -> Iterator[None]:
    methods = [(kind, name, _reporting(getattr(kind, name), report)) for kind, name, report in _REPORTS]
    with overridden(*methods), wrapping_backward(_checking):
        yield


_WATCHING = SharedSetting(_watching)
