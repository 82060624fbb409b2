"""``gather``: the results of all ranks, on every rank, in the order of one process where that is known."""

import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch.distributed as dist
from torch import Tensor

from lightning_inputgrad._distributed.failures.meetings import Meetings, gather_pickles
from lightning_inputgrad._distributed.fingerprints import Reading, fingerprint
from lightning_inputgrad._utils.containers import map_tensors

T = TypeVar("T")


class Batch(NamedTuple):
    loader: int
    index_of_step: int
    samples: int


@dataclass
class Run:
    """What this rank has run of the current evaluation. Sharding writes it, and all that merges results reads it."""

    # Set while an evaluation runs.
    current: ClassVar["Run | None"] = None

    ordered: bool = False
    batches: list[Batch] = field(default_factory=list)
    # Words for the batch that is running, which are the same on all ranks that have it.
    place: str = ""
    may_differ_in_samples: bool = False
    differs_in_batches: bool = False
    # By loader, of those that were not split here.
    readings: dict[int, Reading] = field(default_factory=dict)
    # Of each loader that has ended and had a batch: whether all ranks made the same of the same data.
    is_repeated: dict[int, bool] = field(default_factory=dict)

    def clear(self) -> None:
        vars(self).update(vars(Run(self.ordered)))

    @property
    def all_repeated(self) -> bool:
        return bool(self.is_repeated) and all(self.is_repeated.values())

    def order_of(self, counts: list[int], exchange: Callable[[list[Batch]], list[list[Batch]]]) -> np.ndarray:
        """For ranks with these numbers of rows: the rank and the position of each in the result, as two rows."""
        if self.ordered and Run.current is self:
            # In a step, the rows are those of the last batch.
            order = _by_batch(counts, exchange(self.batches[-1:] if self.place else self.batches))
            if order is not None:
                return order
        positions, ranks = np.nonzero(np.arange(max(counts))[:, None] < np.array(counts))
        return np.stack([ranks, positions])


def _by_batch(counts: list[int], by_rank: list[list[Batch]]) -> np.ndarray | None:
    """The order of one process, if each rank has an entry for each of its batches, or for each of their samples."""
    per_batch = [[1] * len(batches) for batches in by_rank]
    per_sample = [[batch.samples for batch in batches] for batches in by_rank]
    for sizes in (per_batch, per_sample):
        if list(map(sum, sizes)) == counts:
            keys = [np.array(batches, dtype=np.int64).reshape(-1, 3) for batches in by_rank]
            loaders, indices, _ = np.concatenate([np.repeat(*pair, axis=0) for pair in zip(keys, sizes, strict=True)]).T
            ranks = np.repeat(np.arange(len(counts)), counts)
            positions = np.concatenate([np.arange(count) for count in counts])
            return np.stack([ranks, positions])[:, np.lexsort((indices, loaders))]
    return None


def gather(items: Iterable[T]) -> list[T]:
    """Return the entries of all ranks. Every rank must call this, also one that has no entries.

    In a hook of an evaluation with ``ordered=True``, a list with one entry for each batch or for each sample comes back
    as the list of one process. With any options, the entries of data that every rank has read come back once.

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
    run = Run.current or Run()
    everyones = gather_objects("`gather`", (portable(list(items)), run.batches))
    batches = [theirs for _, theirs in everyones]
    by_rank = _without_repeats(run, [entries for entries, _ in everyones], batches)
    order = _by_batch(list(map(len, by_rank)), batches) if run.ordered else None
    if order is None:
        return in_turn(by_rank)
    return [by_rank[rank][position] for rank, position in order.T.tolist()]


def _without_repeats(run: Run, by_rank: list[list[T]], batches: list[list[Batch]]) -> list[list[T]]:
    """Keep only rank 0's entries for the loaders that every rank has read, if they are the same on all."""
    if not any(run.is_repeated.values()):
        return by_rank
    if run.all_repeated:
        repeats = [[True] * len(entries) for entries in by_rank]
    else:
        repeats = [[run.is_repeated.get(batch.loader, False) for batch in own] for own in batches]
        if list(map(len, repeats)) != list(map(len, by_rank)):
            repeats = [
                [flag for flag, batch in zip(flags, own, strict=True) for _ in range(batch.samples)]
                for flags, own in zip(repeats, batches, strict=True)
            ]
        if list(map(len, repeats)) != list(map(len, by_rank)):
            return by_rank
    pairs = [list(zip(entries, flags, strict=True)) for entries, flags in zip(by_rank, repeats, strict=True)]
    digests = {fingerprint([entry for entry, is_repeat in own if is_repeat]) for own in pairs}
    if len(digests) > 1 or None in digests:
        return by_rank
    return [by_rank[0], *([entry for entry, is_repeat in own if not is_repeat] for own in pairs[1:])]


def gather_objects(purpose: str, payload: T) -> list[T]:
    """The payload of each rank. During a Trainer call, the ranks meet first."""
    if not (dist.is_available() and dist.is_initialized()):
        return [payload]
    if Meetings.current is not None and not Meetings.current.has_stopped:
        return Meetings.current.gather(purpose, payload)
    # An error travels in place of the payload, since the other ranks would wait for a rank that raised here.
    try:
        data = pickle.dumps((None, payload))
    except Exception as error:
        data = pickle.dumps((repr(error), None))
    everyones = gather_pickles(data)
    for rank, (cause, _) in enumerate(everyones):
        if cause is not None:
            raise TypeError(f"Rank {rank} cannot pickle its part of {purpose} ({cause}). Pass tensors and plain data.")
    return [payload for _, payload in everyones]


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
