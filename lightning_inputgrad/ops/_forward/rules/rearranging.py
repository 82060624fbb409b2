"""Forward rules that move values around. Derivatives move with them, and rows must stay where they are."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward.jets import Jet, Unsupported


def _clone(jet: Jet, **_: Any) -> Jet:
    return jet.like(jet.writable())


def _slice(jet: Jet, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Jet:
    if dim == 0 and range(jet.shape[0])[start:end:step] == range(jet.shape[0]):
        return _clone(jet)
    return jet.copy_of(jet.stack[(slice(None),) * jet.axis(dim) + (slice(start, end, step),)])


def _index(jet: Jet, indices: Sequence[Tensor | None]) -> Jet:
    if indices[0] is not None or sum(index is not None for index in indices) > 1:
        raise Unsupported("it indexes rows or several dimensions")
    return jet.copy_of(jet.stack[(slice(None), *(slice(None) if index is None else index for index in indices))])


def _view(jet: Jet, shape: Sequence[int]) -> Jet:
    size = math.prod(jet.shape)
    shape = [size // -math.prod(shape) if length == -1 else length for length in shape]
    if not shape or shape[0] % jet.chunk.total_rows or math.prod(shape) != size:
        raise Unsupported("it moves rows out of the first dimension")
    return jet.like(jet.writable().reshape(len(jet.stack), -1, *shape[1:]))


def _unsqueeze(jet: Jet, dim: int) -> Jet:
    shape = list(jet.shape)
    shape.insert(range(len(shape) + 1)[dim], 1)
    return _view(jet, shape)


def _squeeze(jet: Jet, dims: int | Sequence[int] | None = None) -> Jet:
    every = range(len(jet.shape))
    chosen = every if dims is None else [every[dim] for dim in ([dims] if isinstance(dims, int) else dims)]
    return _view(jet, [length for dim, length in enumerate(jet.shape) if length != 1 or dim not in chosen])


def _expand(jet: Jet, shape: Sequence[int], implicit: bool = False) -> Jet:
    if len(shape) != len(jet.shape) or shape[0] not in (-1, jet.shape[0]):
        raise Unsupported("it broadcasts across rows")
    return jet.copy_of(jet.stack.expand(-1, -1, *shape[1:]))


def _split(jet: Jet, sizes: Any, dim: int = 0) -> list[Jet]:
    return [jet.copy_of(part) for part in jet.stack.split(sizes, jet.axis(dim))]


def _stacks(operands: Sequence[Jet | Tensor]) -> tuple[Jet, list[Tensor]]:
    """Give constants zero derivatives, so that they can be joined with jets."""
    jet = next(operand for operand in operands if isinstance(operand, Jet))

    def lift(constant: Tensor) -> Tensor:
        if constant.shape[:1] != jet.shape[:1]:
            raise Unsupported("it joins tensors with different numbers of rows")
        stack = jet.stack.new_zeros(*jet.stack.shape[:2], *constant.shape[1:])
        stack[0] = jet.align(constant)
        return stack

    return jet, [operand.stack if isinstance(operand, Jet) else lift(operand) for operand in operands]


def _cat(operands: Sequence[Jet | Tensor], dim: int = 0) -> Jet:
    jet, stacks = _stacks(operands)
    return jet.like(torch.cat(stacks, jet.axis(dim)))


def _stack(operands: Sequence[Jet | Tensor], dim: int = 0) -> Jet:
    jet, stacks = _stacks(operands)
    return jet.like(torch.stack(stacks, jet.like(jet.stack.unsqueeze(-1)).axis(dim)))


# In torch these results share memory with their argument.
VIEWING: dict[str, Callable[..., Jet | list[Jet]]] = {
    "_unsafe_view": _view,
    "alias": _clone,
    "expand": _expand,
    "select": lambda jet, dim, index: jet.copy_of(jet.stack.select(jet.axis(dim), index)),
    "slice": _slice,
    "split": _split,
    "split_with_sizes": _split,
    "squeeze": _squeeze,
    "transpose": lambda jet, one, other: jet.copy_of(jet.stack.transpose(jet.axis(one), jet.axis(other))),
    "unbind": lambda jet, dim=0: [jet.copy_of(part) for part in jet.stack.unbind(jet.axis(dim))],
    "unsqueeze": _unsqueeze,
    "view": _view,
}

COPYING: dict[str, Callable[..., Jet]] = {"cat": _cat, "clone": _clone, "index": _index, "stack": _stack}
