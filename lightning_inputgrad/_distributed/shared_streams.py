"""Checks the promise behind ``ordered=True`` on a stream: every rank reads the same batches.

The ranks take the batches of such a stream in turn and skip the others. If each rank already read its own share, that
would lose most of the data. The check only ever raises, and no result depends on it.
"""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from lightning_inputgrad._distributed.failures.rank_sync import RankSyncError
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import walk


@dataclass
class StreamRecord:
    """What one rank has read from a stream."""

    batches: int = 0
    first_checksum: int = 0
    # A step has ended the loop, so the number of batches tells nothing.
    was_cut_short: bool = False

    def add(self, batch: Any) -> None:
        self.batches += 1
        if self.batches == 1:
            self.first_checksum = _checksum(batch)


def require_same_stream(loader: int, by_rank: Sequence[StreamRecord]) -> None:
    if any(record.was_cut_short for record in by_rank):
        return
    if any(record != by_rank[0] for record in by_rank):
        raise RankSyncError(
            f"Loader {loader} is a stream that differs between the ranks, so `ordered=True` cannot deal out its "
            "batches. If each rank already reads its own share, pass `Trainer(use_distributed_sampler=False)`. "
            "Otherwise make it the same on every rank."
        )


def _checksum(batch: Any) -> int:
    """Covers the arrays, numbers and strings of a batch. What cannot be read is left out, so that it never raises."""
    total = 0
    with suppress(Exception), torch_private.without_function_modes():
        for _, item in walk(batch, with_atoms=True):
            with suppress(Exception):
                total += zlib.crc32(_as_bytes(item))
    return total


def _as_bytes(item: Any) -> bytes:
    if isinstance(item, Tensor):
        dense = Tensor.detach(item).to_dense().cpu()
        item = (dense if dense.is_complex() else dense.double()).numpy(force=True)
    if isinstance(item, (np.ndarray, np.generic)) and item.dtype != object:
        return item.tobytes()
    return repr(item).encode() if isinstance(item, (str, bytes, int, float, PurePath)) else b""
