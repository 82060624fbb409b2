"""Makes ``zip`` raise where it would drop samples from the result of ``all_gather_object``.

On exact shards the ranks' lists differ in length. Joining them is right, while ``zip(*parts)`` silently stops at the
shortest. So lists of unequal length are handed out as subclasses that notice when they are read side by side::

    parts = guard_uneven_parts([[0, 2], [1]])
    sum(parts, [])  # [0, 2, 1]
    list(zip(*parts))  # raises
"""

from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
from torch import Tensor

from lightning_inputgrad._distributed.failures.rank_sync import RankSyncError
from lightning_inputgrad._upstream.torch_private import PlainResultTensor

_MESSAGE = (
    "The gathered parts of the ranks differ in length, and reading them side by side, as `zip` does, would drop "
    "samples. Join the parts instead, or use `lightning_inputgrad.gather(items)`, which takes the ranks' entries in "
    "turn, or pass `exact_sharding=False` to the callback to pad the shards."
)


def guard_uneven_parts(parts: list[Any]) -> list[Any]:
    """Return one object of each rank, with guards wherever their sequences differ in length."""
    first = parts[0]
    kind = type(first)
    if any(type(part) is not kind for part in parts):
        return parts
    if isinstance(first, dict):
        for key in [key for key in first if all(key in part for part in parts)]:
            for part, value in zip(parts, guard_uneven_parts([part[key] for part in parts]), strict=True):
                part[key] = value
        return parts
    if kind not in _GUARDS or any(getattr(part, "ndim", 1) == 0 for part in parts):
        return parts
    if len({len(part) for part in parts}) > 1:
        readers: WeakSet[_Reader] = WeakSet()
        guarded = [_GUARDS[kind](part) for part in parts]
        for part in guarded:
            part.readers = readers
        return guarded
    if kind in (list, tuple) and first:  # such as `(predictions, labels)`
        fields = [guard_uneven_parts(list(field)) for field in zip(*parts, strict=True)]
        return [kind(values) for values in zip(*fields, strict=True)]
    return parts


class _Reader(Iterator[Any]):
    """Iterates over one part. Readers are side by side if all were made before any was read."""

    def __init__(self, items: Iterator[Any], length: int, readers: "WeakSet[_Reader]") -> None:
        self._items = items
        self.length = length
        self.has_started = False
        self.beside: WeakSet[_Reader] = WeakSet(reader for reader in readers if not reader.has_started)
        for reader in self.beside:
            reader.beside.add(self)
        readers.add(self)

    def __next__(self) -> Any:
        self.has_started = True
        try:
            return next(self._items)
        except StopIteration:
            if any(reader.length > self.length for reader in self.beside):
                raise RankSyncError(_MESSAGE) from None
            raise


class _Guard:
    # Shared by the parts of one gather. NumPy's slices and results have our class, but not this.
    readers: "WeakSet[_Reader] | None" = None

    def __iter__(self: Any) -> Iterator[Any]:
        items = super().__iter__()  # type: ignore[misc]
        return items if self.readers is None else _Reader(items, len(self), self.readers)


# Each is copied and pickled as the plain type, so that checkpoints open without this package.


class _List(_Guard, list):
    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (), None, list.__iter__(self)


class _Tuple(_Guard, tuple):
    def __reduce_ex__(self, protocol: Any) -> Any:
        return tuple, (self[:],)


class _Array(_Guard, np.ndarray):
    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


class _Tensor(_Guard, PlainResultTensor):
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.detach().clone()


_GUARDS: dict[type, Any] = {
    list: _List,
    tuple: _Tuple,
    np.ndarray: partial(np.ndarray.view, type=_Array),
    Tensor: lambda tensor: tensor.as_subclass(_Tensor),
}
