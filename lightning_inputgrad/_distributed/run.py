"""What this rank knows about the current evaluation: how its loaders were split, and which batches have run.

``Sharding`` writes it, and everything that merges or gathers results reads it. It stays valid until the next evaluation
begins, because programs also gather validation results later in a fit.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar, NamedTuple

import numpy as np

from lightning_inputgrad._distributed.shared_streams import StreamRecord


class Dealing(Enum):
    """What the ranks take in turn from a loader."""

    SAMPLES = auto()
    BATCHES = auto()
    # The entries of a data set whose loader makes no batches. Each is one sample, or a batch of its own.
    ITEMS = auto()


class Split(NamedTuple):
    """How one loader is shared out. It is the same on all ranks."""

    # We have split the loader, or removed its padding.
    is_ours: bool = False
    # Our split gives the ranks unequal numbers of samples or batches.
    is_uneven: bool = False
    # `None` if we do not know where a rank's samples stand in the data set.
    dealing: Dealing | None = None
    # The number of batches that every rank has.
    common_batches: float = 0


class Batch(NamedTuple):
    loader: int
    index_of_step: int
    samples: int


@dataclass
class Run:
    """One evaluation on this rank."""

    # Set while an evaluation runs.
    current: ClassVar["Run | None"] = None

    ordered: bool = False
    # One for each loader. Loaders that are zipped count as one.
    splits: list[Split] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    # By loader: the streams whose batches the ranks take in turn.
    streams: dict[int, StreamRecord] = field(default_factory=dict)
    # Names the running batch in the same words on all ranks that have it. It is empty outside a batch.
    place: str = ""
    # These two are also set for streams, whose lengths nobody knows in advance.
    may_differ_in_samples: bool = False
    differs_in_batches: bool = False

    def clear(self) -> None:
        vars(self).update(vars(Run(self.ordered)))

    @property
    def is_uneven(self) -> bool:
        return any(split.is_uneven for split in self.splits)

    def samples_by_loader(self) -> list[int]:
        samples = [0] * len(self.splits)
        for batch in self.batches:
            samples[batch.loader] += batch.samples
        return samples


def order_of_rows(
    counts: list[int], by_rank: list[list[Batch]], splits: list[Split], rows_per_batch: int | None = None
) -> np.ndarray | None:
    """Put the ranks' rows in the order of one process.

    Args:
        counts: The number of rows on each rank.
        by_rank: The batches that each rank has run.
        splits: How each loader was shared out.
        rows_per_batch: How many rows a batch has given. By default it has given one for each sample.

    Returns:
        An array of shape ``(2, rows)`` with the rank and the position of each row, or ``None`` if the batches do not
        add up to ``counts``.
    """
    keys = []
    by_sample = [loader for loader, split in enumerate(splits) if split.dealing is Dealing.SAMPLES]
    for rank, (count, batches) in enumerate(zip(counts, by_rank, strict=True)):
        table = np.array(batches, dtype=np.int64).reshape(-1, 3)
        loaders, turns, _ = np.repeat(table, rows_per_batch or table[:, 2], axis=0).T
        if len(loaders) != count:
            return None
        for loader in by_sample:
            is_its = loaders == loader
            turns[is_its] = np.arange(is_its.sum())
        keys.append(np.stack([loaders, turns, np.full(count, rank), np.arange(count)]))
    loaders, turns, *places = np.concatenate(keys, axis=1)
    # The sort is stable, so rows of the same turn stay in the order of their ranks.
    return np.stack(places)[:, np.lexsort((turns, loaders))]


def order_of_samples(counts: list[int], by_rank: list[list[Batch]], splits: list[Split]) -> np.ndarray | None:
    """Like ``order_of_rows``, if the ranks hold one row for each sample of all loaders, or of one that we split."""
    everything = {batch.loader for batches in by_rank for batch in batches}
    orders = []
    for loaders in (everything, *({loader} for loader in everything if len(everything) > 1)):
        dealings = {splits[loader].dealing for loader in loaders}
        if None in dealings:
            continue
        chosen = [[batch for batch in batches if batch.loader in loaders] for batches in by_rank]
        for rows_per_batch in (None, 1) if dealings == {Dealing.ITEMS} else (None,):
            if (order := order_of_rows(counts, chosen, splits, rows_per_batch)) is not None:
                orders.append(order)
    is_unambiguous = bool(orders) and all(np.array_equal(order, orders[0]) for order in orders)
    return orders[0] if is_unambiguous else None
