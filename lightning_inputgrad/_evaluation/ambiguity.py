"""Refuses a derivative that has one value on stock Lightning and another in training.

In ``grad((x - y).sum(), x)`` inside a ``torch.enable_grad()`` block, with ``y = net(x)`` from outside the block, stock
Lightning takes ``y`` for a constant and training does not. In general a derivative is ambiguous if stock Lightning
could take it, and what we recorded outside the blocks adds a further path to its input.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_inputgrad._evaluation.freezing import Freeze
from lightning_inputgrad._evaluation.grad_mode import Mode, StockGradMode
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._upstream.torch_private import BackwardPass, node_number
from lightning_inputgrad._utils.graph import walk_graph

_CHOICE = (
    "Pass `enable_grad=False` to `InputGradCallback` for Lightning's value, as guided samplers expect, or "
    "`enable_grad=True` for that of training."
)
_AMBIGUOUS = (
    "Ambiguous gradient: the graph includes operations from outside your `torch.enable_grad()` block, so it has two "
    "meanings. Stock Lightning takes that part for a constant, and training with lightning_inputgrad does not. "
) + _CHOICE
_COMPILED = (
    "Possibly ambiguous gradient: compiled code takes it inside a `torch.enable_grad()` block, by an input that was "
    "marked before the block. lightning_inputgrad cannot see whether the graph includes operations from outside the "
    "block, which stock Lightning takes for constants. "
) + _CHOICE


class AmbiguityCheck:
    """Checks each backward pass of an evaluation, until one shows that its step could not run on stock Lightning."""

    def __init__(self, stock: StockGradMode, freeze: Freeze) -> None:
        self._stock = stock
        self._freeze = freeze
        # Stock Lightning would have raised in this step, so the step has only the meaning of training.
        self._needs_us = False

    def begin(self) -> None:
        """A batch or a group of hooks begins."""
        self._needs_us = False

    def check(self, backward_pass: BackwardPass) -> None:
        stock = self._stock
        block = stock.blocks[-1] if stock.blocks else None
        # `torch.func` and `ops` take their derivatives in blocks of their own, by inputs of their own.
        in_library_block = block is not None and block.from_library and stock.mode is Mode.OFF
        if self._needs_us or in_library_block or not stock.has_outside_nodes():
            return
        roots = [node for node in map(_node_of, backward_pass.outputs) if node is not None]
        if any(stock.mode_of(root) is Mode.OFF for root in roots):
            if block is not None and block.is_compiled and stock.mode is Mode.ON:
                raise RuntimeError(_COMPILED)
            self._needs_us = True
        elif stock.has_block:
            # Where the mode is unknown, the derivative must have one value under both readings.
            readings = (Mode.ON, Mode.UNKNOWN) if stock.has_unknown_nodes() else (Mode.ON,)
            are_possible = [self._is_possible_on_stock(backward_pass, roots, inside) for inside in readings]
            self._needs_us = not any(are_possible)

    def _is_possible_on_stock(self, backward_pass: BackwardPass, roots: list[Any], inside: Mode) -> bool:
        """Raises if the derivative is ambiguous, given that nodes from the mode ``inside`` on are recorded on stock."""
        targets = {_end_of(_node_of(tensor) or tensor) for tensor in backward_pass.inputs}
        # No node that is older than every input leads to one.
        oldest = min((-1 if isinstance(end, Tensor) else node_number(end) for end in targets), default=-1)
        if not self._stock.has_outside_nodes(after=oldest):
            return True

        def is_outside(node: Any) -> bool:
            return self._stock.mode_of(node) < inside

        reached = _behind(roots, oldest, is_outside)
        on_stock = set(map(_end_of, reached))
        beyond = [child for node in reached if is_outside(node) for child, _ in node.next_functions]
        only_ours = set(map(_end_of, _behind(beyond, oldest, lambda _: False)))
        if targets:
            is_ambiguous = bool(targets & on_stock & only_ours)
        else:
            leaves = [end for end in only_ours if isinstance(end, Tensor)]
            fills_some_grad = any(isinstance(end, Tensor) for end in on_stock)
            is_ambiguous = fills_some_grad and any(leaf in on_stock or self._freeze.is_thawed(leaf) for leaf in leaves)
        if is_ambiguous:
            raise RuntimeError(_AMBIGUOUS)
        return targets <= on_stock


def _behind(roots: list[Any], oldest: int, stops_at: Callable[[Any], bool]) -> list[Any]:
    return list(walk_graph(roots, lambda node: stops_at(node) or node_number(node) <= oldest))


def _node_of(tensor: Any) -> Any:
    return tensor.grad_fn if isinstance(tensor, Tensor) else tensor.node


def _end_of(node: Any) -> Any:
    """What a derivative that stops at ``node`` is taken by: its leaf if it has one. Tensors hash by identity."""
    return node.variable if type(node) is torch_private.LeafNode else node
