"""Telling whether all ranks read the same data, and made the same of it.

Such data stays whole on each rank, and counts once. Ranks that arrive at different totals have drawn or taken
different things, so theirs add up.
"""

import math
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_inputgrad._distributed.failures.meetings import RankSyncError
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import attributes_of, walk

_MODULUS = 2**64
# Of a longer row, evenly spaced entries are read.
_MOST_COLUMNS = 256
_WEIGHTS = np.random.default_rng(0).integers(0, 2**63, 2 * _MOST_COLUMNS, dtype=np.uint64) * np.uint64(2) + np.uint64(1)


@dataclass
class Reading:
    """What one rank has read from a loader."""

    # Whether the ranks take its batches in turn, as under `ordered=True`.
    is_shared: bool
    batches: int = 0
    first: int | None = None
    # It does not depend on the order of the rows, and is `None` if nothing could be read.
    whole: int | None = None
    # A step has ended the loop, so the length tells nothing.
    was_cut_short: bool = False

    def add(self, batch: Any) -> None:
        self.batches += 1
        if self.batches == 1:
            self.first = self.whole = fingerprint(batch)
        elif not self.is_shared and self.whole is not None:
            # Reading a device would make the host wait in each batch.
            self.whole = (self.whole + (fingerprint(batch, on_host_only=True) or 0)) % _MODULUS


def compare_shared(loader: int, readings: Sequence[Reading | None]) -> None:
    """Raise unless the ranks that take a stream's batches in turn have all read the same."""
    present = [reading for reading in readings if reading is not None]
    if not any(reading.is_shared for reading in present) or any(reading.was_cut_short for reading in present):
        return
    if len({reading and (reading.first, reading.batches) for reading in readings}) > 1:
        raise RankSyncError(
            f"Loader {loader} is a stream that differs between the ranks, so `ordered=True` cannot deal out its "
            "batches. If each rank already reads its own share, pass `Trainer(use_distributed_sampler=False)`. "
            "Otherwise make it the same on every rank."
        )


class Total(NamedTuple):
    """Sums that stand for a value or a metric's state, and by how much rounding can make each differ."""

    sums: tuple[float, ...]
    tolerances: tuple[float, ...]

    @classmethod
    def of(cls, tensor: Tensor, before: Tensor | None = None) -> "Total":
        """Of ``tensor``, less what it held ``before``."""
        values = _finite(tensor)
        gain = values if before is None else values - _finite(before)
        weighted = gain @ torch.linspace(1, 2, len(gain), dtype=torch.float64, device="cpu")
        return cls((weighted.item(),), (_precision(tensor) * values.abs().sum().item(),))

    @classmethod
    def of_items(cls, tensors: list[Tensor]) -> "Total":
        """Of a list, whatever its order."""
        if not tensors:
            return cls((), ())
        values, precision = torch.cat(list(map(_finite, tensors))), max(map(_precision, tensors))
        size, squares = values.abs().sum().item(), values.square().sum().item()
        return cls((len(values), values.sum().item(), squares), (0, precision * size, precision * squares))

    def is_close_to(self, other: "Total") -> bool:
        if len(self.sums) != len(other.sums):
            return False
        rows = zip(self.sums, other.sums, self.tolerances, other.tolerances, strict=True)
        return all(math.isclose(ours, theirs, rel_tol=0, abs_tol=max(limits)) for ours, theirs, *limits in rows)


def _finite(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense().cpu()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).flatten().double().nan_to_num(0, 0, 0)


def _precision(tensor: Tensor) -> float:
    """A GPU need not repeat a sum bit for bit. Totals in float64 may be sums of float32."""
    return max(1e-5, torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() or tensor.is_complex() else 0


class Evidence(NamedTuple):
    data: object
    totals: dict[object, Total]


def are_repeats(by_rank: Sequence[Evidence | None]) -> bool:
    """Whether every rank has read the same, and has arrived at the same totals."""
    first = by_rank[0]
    if first is None or any(other is None or other.data != first.data for other in by_rank):
        return False
    # What only some ranks have logged cannot have been repeated.
    return all(
        other.totals.keys() == first.totals.keys()
        and all(total.is_close_to(other.totals[name]) for name, total in first.totals.items())
        for other in filter(None, by_rank)
    )


def fingerprint(batch: Any, on_host_only: bool = False) -> int | None:
    """A sum of hashes of the rows, numbers and strings in a batch. It calls no method of theirs, and never raises."""
    hashes: list[int] = []
    with suppress(Exception), torch_private.without_function_modes():
        for _, item in walk(batch, with_atoms=True):
            with suppress(Exception):
                hashes += _hashes_of(item, on_host_only)
    return sum(hashes) % _MODULUS if hashes else None


def _hashes_of(item: Any, on_host_only: bool) -> list[int]:
    if isinstance(item, Tensor):
        if torch_private.has_own_dispatch(item):  # its values are in the tensors that it holds
            return [fingerprint(attributes_of(item), on_host_only) or 0]
        return [] if on_host_only and not item.is_cpu else _hashes_of_rows(_values_of(item))
    if isinstance(item, (np.ndarray, np.generic)):
        if item.dtype.kind not in "biufc":
            return [fingerprint(item.tolist()) or 0]
        return _hashes_of_rows(_sampled(np.asarray(item)))
    if isinstance(item, int):  # a huge one has no `repr`
        item = hex(item)
    elif isinstance(item, os.PathLike):
        item = os.fspath(item)
    elif isinstance(item, (float, complex)):
        item = repr(item)
    if isinstance(item, (str, bytes)):
        data = item.encode(errors="replace") if isinstance(item, str) else item
        return [(zlib.crc32(data) + 1) * (zlib.adler32(data) + 1)]
    return []


def _values_of(tensor: Tensor) -> np.ndarray:
    tensor = Tensor.detach(tensor)
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    rows = _sampled(tensor)
    return (rows.float() if rows.dtype == torch.bfloat16 else rows).numpy(force=True)


def _sampled(array: Any) -> Any:
    rows = array.reshape(len(array) if array.ndim else 1, -1)
    return rows[:, :: -(-rows.shape[1] // _MOST_COLUMNS)] if rows.shape[1] > _MOST_COLUMNS else rows


def _hashes_of_rows(rows: np.ndarray) -> list[int]:
    bits = np.ascontiguousarray(rows).view(f"u{min(rows.itemsize, 8)}").astype(np.uint64)
    # Folded first, since the low bits of a round number are zero and a product would lose its high ones.
    sums = (bits ^ (bits >> np.uint64(32))) @ _WEIGHTS[: bits.shape[1]] + _WEIGHTS[-1]
    return [int(((sums ^ (sums >> np.uint64(29))) * sums).sum())]
