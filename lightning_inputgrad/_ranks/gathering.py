"""``gather``: the results of all ranks, on every rank."""

import pickle
from collections.abc import Iterable, Mapping
from itertools import chain, zip_longest
from operator import itemgetter
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from lightning_inputgrad._ranks.rendezvous import Rendezvous
from lightning_inputgrad._ranks.transport import gather_pickles
from lightning_inputgrad._utils.containers import map_tensors

T = TypeVar("T")

# The loader and the number of each batch that this rank ran in its last evaluation, if that had `ordered=True`.
ordered_batches: list[tuple[int, int]] = []


def gather(items: Iterable[T]) -> list[T]:
    """Return the entries of all ranks, taken in turn. Every rank must call this, also one that has no entries.

    With the strategy's ``ordered=True`` and one entry for each batch, the result is the list of one process.

    Args:
        items: This rank's entries. Each may be anything that can be pickled, and their shapes may differ.

    Returns:
        The first entry of each rank, then the second of each, and so on. Tensors are detached and on the CPU.

    Example:
        >>> gather(["without a process group", "the entries stay as they are"])
        ['without a process group', 'the entries stay as they are']
    """
    if isinstance(items, (Tensor, Mapping, str, bytes)) or not isinstance(items, Iterable):
        raise TypeError(
            f"Expected a list with one entry for each batch, but got {type(items).__name__}. To gather a single "
            "value from each rank, pass `[value]`."
        )
    by_rank = gather_objects("`gather`", (portable(list(items)), ordered_batches))
    if any(len(entries) != len(batches) for entries, batches in by_rank):
        return in_turn(entries for entries, _ in by_rank)
    # Each loader starts again at rank 0, so over several loaders the batches are not in turn.
    numbered = [pair for entries, batches in by_rank for pair in zip(batches, entries, strict=True)]
    return [entry for _, entry in sorted(numbered, key=itemgetter(0))]


def gather_objects(purpose: str, payload: T) -> list[T]:
    """The payload of each rank. During a Trainer call under the strategy, the ranks meet first."""
    if not (dist.is_available() and dist.is_initialized()):
        return [payload]
    if Rendezvous.current is not None and not Rendezvous.current.has_stopped:
        return Rendezvous.current.gather(purpose, payload, patient=not Rendezvous.current.position.in_evaluation)
    # An error travels in place of the size, since the other ranks would wait for a rank that raised here.
    try:
        size: int | str = len(data := pickle.dumps(payload))
    except Exception as error:
        size = repr(error)
    sizes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(sizes, size)
    for rank, size in enumerate(sizes):
        if isinstance(size, str):
            raise TypeError(f"Rank {rank} cannot pickle its part of {purpose} ({size}). Pass tensors and plain data.")
    return gather_pickles(data, sizes)


def portable(data: T) -> T:
    """Copies on the CPU, because a pickled view takes its whole storage along."""

    def copy(tensor: Tensor) -> Tensor:
        result = tensor.detach().to("cpu", copy=True)
        vars(result).update(vars(tensor))
        return result

    return map_tensors(data, copy)


def in_turn(by_rank: Iterable[list[T]]) -> list[T]:
    gap: Any = object()
    return [item for item in chain.from_iterable(zip_longest(*by_rank, fillvalue=gap)) if item is not gap]
