"""Prepares a batch for a step that differentiates by it, and marks the entries that ``inputs`` names.

The step gets new tensor objects, so that neither a flag nor a gradient ever lands on the data set's own tensors.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import attributes_of, detached, map_tensors, tensors_in

Selector = str | int | bool
_ABSENT = object()


def apart_from_data_set(batch: Any) -> Any:
    """Alias the tensors, so that ``requires_grad_()`` and ``.grad`` in a step never reach stored data."""

    def alias(tensor: Tensor) -> Tensor:
        if tensor.is_inference():
            return detached(tensor, copy=True)
        return detached(tensor).requires_grad_(tensor.requires_grad) if _is_differentiable(tensor) else tensor

    return map_tensors(batch, alias)


def size_of(batch: Any) -> int:
    """A guess at the number of samples, by the first tensor as Lightning makes it."""
    if hasattr(type(batch), "num_graphs"):
        return batch.num_graphs
    with torch_private.without_function_modes():
        for tensor in tensors_in(batch):
            if not tensor.is_nested:
                return tensor.shape[0] if tensor.ndim else 1
    return len(batch) if isinstance(batch, list) else 1


class InputMarker:
    """Turns the selected entries of one evaluation's batches into leaves that require grad."""

    def __init__(self, selectors: Sequence[Selector]) -> None:
        self._selectors = selectors
        # Both go by the selector's position, because `True == 1`.
        self._found: set[int] = set()
        self._lacking: dict[int, set[int]] = defaultdict(set)
        self.complaint: str | None = None

    def mark(self, batch: Any, loader: int, loaders: int) -> Any:
        """Raises once none of the ``loaders`` has a selected entry. Until then ``complaint`` names one that lacks."""
        stored = {id(tensor) for tensor in tensors_in(batch)}
        selected: set[int] = set()
        self.complaint = None
        for position, selector in enumerate(self._selectors):
            try:
                selected |= _select(batch, selector, stored)
                self._found.add(position)
            except _Missing as missing:
                self._lacking[position].add(loader)
                if loaders == 1 or position not in self._found:
                    self.complaint = str(missing)
                    if len(self._lacking[position]) == loaders:
                        raise ValueError(self.complaint) from None

        def mark(tensor: Tensor) -> Tensor:
            # A leaf that the user's transfer hook marked may have other entries computed from it already.
            if id(tensor) not in selected or (tensor.requires_grad and tensor.is_leaf):
                return tensor
            return detached(tensor, copy=True).requires_grad_(True)

        return map_tensors(batch, mark)


class _Missing(Exception):
    """The batch has nothing that a selector could mark."""


def _select(batch: Any, selector: Selector, stored: set[int]) -> set[int]:
    entry = batch if selector is True else _follow(batch, selector)
    found = {id(tensor) for tensor in tensors_in(entry) if _is_differentiable(tensor)} & stored
    if not found and entry is not None:
        kind = f"a {entry.dtype} tensor" if isinstance(entry, Tensor) else f"a {type(entry).__name__}"
        raise _Missing(
            f"`inputs={selector!r}` selects {kind}, in which the batch stores no floating-point tensor. Only those "
            "can require grad: select another entry, or convert this one to float in the data set."
        )
    return found


def _is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _follow(batch: Any, selector: str | int) -> Any:
    """The entry at a dotted path. At each level the longest key wins, since a key may hold a dot itself."""
    steps = str(selector).split(".")
    holder = batch
    place = "the batch"
    while steps and holder is not None:
        if isinstance(holder, Tensor):
            fix = "Use `inputs=True`" if holder is batch else "End the path there"
            raise _Missing(f"`inputs` names {selector!r}, but {place} is a single tensor. {fix}.")
        names: list[tuple[int, Any]] = [(length, ".".join(steps[:length])) for length in range(len(steps), 0, -1)]
        indices = [(1, int(steps[0]))] if steps[0].removeprefix("-").isdecimal() else []
        for length, key in indices if isinstance(selector, int) else [*names, *indices]:
            if (entry := _entry(holder, key)) is not _ABSENT:
                holder = entry
                steps = steps[length:]
                place = f"its entry {key!r}"
                break
        else:
            raise _Missing(
                f"`inputs` names {selector!r}, but {place} ({type(holder).__name__}) has {_names_in(holder)}. "
                "Name one of these, or use `inputs=True` for every floating-point tensor."
            )
    return holder


def _entry(holder: Any, key: str | int) -> Any:
    if isinstance(holder, Mapping):
        return holder[key] if key in holder else _ABSENT  # noqa: SIM401
    if isinstance(key, int):
        return holder[key] if isinstance(holder, Sequence) and -len(holder) <= key < len(holder) else _ABSENT
    # Graph objects have keys without being mappings, and those of mixed graphs lead to each kind of node.
    if hasattr(type(holder), "keys") and hasattr(type(holder), "__getitem__") and key in _names_in(holder):
        return holder[key]
    return getattr(holder, key, _ABSENT)


def _names_in(holder: Any) -> list[Any]:
    if callable(getattr(type(holder), "keys", None)):
        return [*holder.keys(), *getattr(holder, "node_types", ())]
    positions = range(len(holder)) if isinstance(holder, Sequence) else ()
    return [*getattr(type(holder), "_fields", ()), *attributes_of(holder), *positions]
