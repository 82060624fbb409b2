"""``gather``: the results of all ranks, on every rank, in the order of one process where that is known."""

import pickle
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain, zip_longest
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from lightning_inputgrad._distributed.failures.rank_sync import RankSync, gather_pickles
from lightning_inputgrad._distributed.run import Run, order_of_rows
from lightning_inputgrad._utils.containers import detached, map_tensors

T = TypeVar("T")


def gather(items: Iterable[T]) -> list[T]:
    """Return the entries of all ranks. Every rank must call this, also one that has no entries.

    In a hook of an evaluation with ``ordered=True``, a list with one entry for each batch or for each sample comes back
    as the list of one process. Without a process group, it returns this process's entries.

    Args:
        items: This rank's entries. Each may be anything that can be pickled, and their shapes may differ.

    Returns:
        The first entry of each rank, then the second of each, and so on. Tensors are detached and on the CPU.

    Examples:
        >>> gather(["without a process group", "the entries stay as they are"])
        ['without a process group', 'the entries stay as they are']
    """
    if isinstance(items, (Tensor, Mapping, str, bytes)) or not isinstance(items, Iterable):
        raise TypeError(
            f"Expected a list with one entry for each batch, but got {type(items).__name__}. To gather a single "
            "value from each rank, pass `[value]`."
        )
    run = Run.current or Run()
    received = gather_objects("`gather`", (portable(list(items)), run.batches))
    by_rank = [entries for entries, _ in received]
    batches = [theirs for _, theirs in received]
    for rows_per_batch in (1, None) if run.ordered else ():
        order = order_of_rows(list(map(len, by_rank)), batches, run.splits, rows_per_batch)
        if order is not None:
            return [by_rank[rank][position] for rank, position in order.T.tolist()]
    return in_turn(by_rank)


def gather_objects(purpose: str, payload: T) -> list[T]:
    """The payload of each rank. During a Trainer call, the ranks meet first."""
    if not (dist.is_available() and dist.is_initialized()):
        return [payload]
    if RankSync.current is not None and not RankSync.current.has_stopped:
        return RankSync.current.gather(purpose, payload)
    # An error travels in place of the payload, since the other ranks would wait for a rank that raised here.
    try:
        data = pickle.dumps((None, payload))
    except Exception as error:
        data = pickle.dumps((repr(error), None))
    received = gather_pickles(data)
    for rank, (cause, _) in enumerate(received):
        if cause is not None:
            raise TypeError(f"Rank {rank} cannot pickle its part of {purpose} ({cause}). Pass tensors and plain data.")
    return [payload for _, payload in received]


def portable(data: T) -> T:
    """``data`` as it can be pickled for another rank, which must not open a context on our GPU."""
    return map_tensors(data, partial(detached, copy=True, device="cpu"))


def in_turn(by_rank: Iterable[list[T]]) -> list[T]:
    gap: Any = object()
    return [item for item in chain.from_iterable(zip_longest(*by_rank, fillvalue=gap)) if item is not gap]
