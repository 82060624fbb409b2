"""Makes a map-style loader yield one rank's share, whatever sampler it has.

A ``Source`` lists what the loader would draw in one process. The plan assigns positions in that list to this rank.
``Shard`` and ``ShardBatches`` then stand in for the samplers of a copy of the loader.
"""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_inputgrad._distributed.padding import deals_in_turn, unpadded
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import copy_with, length_of
from lightning_inputgrad._utils.seeding import cpu_states

# A sampler that draws more than this, and more than this many times its data set, is taken for endless.
ENDLESS_DRAWS = 1_000_000
_ENDLESS_PASSES = 20
# The length until there is a plan. Large enough that no limit rounds it to zero.
_UNPLANNED = 2**31


def is_plain_shuffle(sampler: Any) -> bool:
    """Whether it is what ``shuffle=True`` makes: each sample once, in a random order."""
    return type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source)


def batch_sampler_of(loader: DataLoader) -> Any:
    """A subclass may repeat its batch sampler for ever to keep its workers, and end each epoch by its own length."""
    batches = loader.batch_sampler
    repeated = getattr(batches, "sampler", None)
    if isinstance(repeated, BatchSampler) and length_of(batches) is None and length_of(loader) == length_of(repeated):
        return repeated
    return batches


def sampler_of(loader: DataLoader) -> Any:
    batches = batch_sampler_of(loader)
    return loader.sampler if batches is None else getattr(batches, "sampler", None)


def distributed_sampler_of(loader: DataLoader) -> DistributedSampler | None:
    sampler = sampler_of(loader)
    return sampler if isinstance(sampler, DistributedSampler) else None


def with_samplers(loader: DataLoader, **samplers: object) -> DataLoader:
    # A copy, because the constructor of a subclass can take anything.
    duplicate = copy.copy(loader)
    torch_private.replace_samplers(duplicate, **samplers)
    return duplicate


class Source:
    """The items that a loader draws: samples, or whole batches if only its batch sampler knows what may share one.

    It lives as long as the loop keeps its loaders. ``assign`` gives it this rank's share anew for each run.
    """

    def __init__(
        self, loader: DataLoader, rank: int, world_size: int, ordered: bool, predicting: bool, shuffles_as_stock: bool
    ) -> None:
        self.loader = loader
        batches = batch_sampler_of(loader)
        self.is_repeated = batches is not loader.batch_sampler
        self.is_custom = batches is not None and type(batches) is not BatchSampler
        self.group = 1 if batches is None or self.is_custom else batches.batch_size
        # Lightning overrules `drop_last` in prediction.
        if predicting and getattr(batches, "drop_last", False):
            batches = copy_with(batches, drop_last=False)
        self.drop_last = batches is not None and not self.is_custom and batches.drop_last
        self._batches = list(batches) if isinstance(batches, Iterator) else batches
        sampler = sampler_of(loader)
        self._sampler: Any = list(sampler) if isinstance(sampler, Iterator) else sampler
        self.rank = rank
        self.world_size = world_size
        self._ordered = ordered
        self._in_data_order = ordered and predicting
        # On several ranks, Lightning replaces a `RandomSampler` by one that has a generator of its own.
        self._is_replaced_in_stock = world_size > 1 and not predicting and isinstance(sampler, RandomSampler)
        self._own_shuffle: Any = None
        if shuffles_as_stock and self._is_replaced_in_stock and is_plain_shuffle(sampler) and not self.is_custom:
            self._own_shuffle = self._stock_sampler()
        # Whether listing the items has moved a global generator, and how many were asked for.
        self._draws_globally = False
        self._most: int | None = None
        self.lost_padding = False
        # Whether the items are this rank's share already, and not those of one process.
        self.is_split = isinstance(sampler, DistributedSampler) and (
            (sampler.rank, sampler.num_replicas) != (rank, world_size)
            or (not ordered and (self.is_custom or not deals_in_turn(sampler)))
        )
        self._positions: Sequence[range] | None = None
        self._items: Callable[[], Sequence[Any]] = list
        # How many batches the loader has ever asked for.
        self.drawn = 0
        # Is told the position of each batch in this rank's share, just before that is loaded.
        self.before_loading: Callable[[int], None] | None = None

    @property
    def name(self) -> str:
        return type(self._batches if self.is_custom else self._sampler).__name__

    @property
    def known_size(self) -> int | None:
        """The number of items, if that can be told without drawing them."""
        return None if self.is_custom or self.is_split else length_of(self._samples())

    def set_epoch(self, epoch: int) -> None:
        for sampler in (self._sampler, self._batches, self._own_shuffle):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def draw(self, most: int | None) -> Sequence[Any]:
        """List the items, but no more than ``most``."""
        if self.is_sequential:
            return range(len(self._sampler))
        before = cpu_states()
        items = self._list(most)
        self._draws_globally = cpu_states() != before
        self._most = most
        return items

    def _draw_as_stock(self) -> None:
        """Take from this rank's generators what the sampler would take now on stock Lightning.

        The items themselves were listed earlier, from a copy of rank 0's generators.
        """
        if not self._draws_globally:
            return
        sampler = self._stock_sampler() if self._is_replaced_in_stock else _spare(self._sampler)
        if self.is_custom:
            if self.world_size > 1 and type(sampler) is SequentialSampler:
                sampler = self._stock_sampler(shuffle=False)
            sampler = _spare(self._batches) if sampler is None else copy_with(_spare(self._batches), sampler=sampler)
        self._take(sampler, self._most)

    def _stock_sampler(self, shuffle: bool = True) -> DistributedSampler:
        return DistributedSampler(self._sampler.data_source, self.world_size, self.rank, shuffle, _global_seed())

    def _list(self, most: int | None) -> list[Any]:
        source = self._samples()
        if self.is_custom:
            source = self._batches if source is self._sampler else copy_with(self._batches, sampler=source)
        return self._take(source, most)

    def _take(self, source: Any, most: int | None) -> list[Any]:
        if most is not None:
            return list(islice(source, most))
        stated = length_of(source)
        if stated is None and (batches := length_of(self.loader)) is not None:  # a subclass ends the epoch itself
            return list(islice(source, batches * self.group))
        bound = max(ENDLESS_DRAWS, _ENDLESS_PASSES * (length_of(self.loader.dataset) or 0))
        items = []
        drawn = 0
        for item in source:
            items.append(item)
            drawn += (length_of(item) or 1) if self.is_custom else 1
            if drawn > bound and len(items) > (stated or 0):
                if stated is not None:
                    return items[:stated]
                raise ValueError(
                    f"The {self.name} of an evaluation loader has no length and seems to be endless. Give it a "
                    "`__len__`, or set the Trainer's `limit_val_batches`, `limit_test_batches` or "
                    "`limit_predict_batches` to a number of batches."
                )
        return items

    def shard(self) -> DataLoader:
        """A loader that yields this rank's batches. The user's own is left as it is."""
        samples = Shard(self, self._own_shuffle or self._sampler)
        if self._batches is None:
            return with_samplers(self.loader, sampler=samples)
        batches: Any = ShardBatches(samples, self.group, self.drop_last)
        vars(batches)["original"] = self._batches
        return with_samplers(
            self.loader, sampler=samples, batch_sampler=_Repeated(batches) if self.is_repeated else batches
        )

    def assign(self, positions: Sequence[range], items: Callable[[], Sequence[Any]]) -> None:
        """Give this rank a batch for each of ``positions``, which point into what ``items()`` returns."""
        self._positions = positions
        self._items = items

    def assigned_batches(self) -> Iterator[Any]:
        # Listed as late as possible, since a hook at the start of the evaluation may still change the sampler.
        items = self._items()
        for positions in self._positions or ():
            batch = items[positions.start : positions.stop : positions.step]
            if not batch:
                return
            yield batch[0] if self.is_custom or self._batches is None else list(batch)

    def loaded_batches(self) -> Iterator[Any]:
        self._items()
        self._draw_as_stock()
        for position, batch in enumerate(self.assigned_batches()):
            self.drawn += 1
            if self.before_loading is not None:
                self.before_loading(position)
            yield batch

    def samples_in(self, position: int) -> int | None:
        """The size of that batch of this rank, if the loader makes its batches of samples."""
        if self._batches is None or not self._positions or position >= len(self._positions):
            return None
        positions = self._positions[position]
        return length_of(self._items()[positions.start]) if self.is_custom else len(positions)

    def assigned_length(self, in_samples: bool) -> int:
        if self._positions is None:
            return _UNPLANNED
        if not in_samples:
            return len(self._positions)
        return sum(map(len, self.assigned_batches() if self.is_custom else self._positions))

    def total_samples(self) -> int:
        """The number of samples on all ranks together."""
        if self.is_split:
            return min(self._sampler.total_size, len(self._sampler.dataset))
        size = self.known_size
        if size is not None:
            return size
        return sum(length_of(item) or 1 for item in self._items()) if self.is_custom else len(self._items())

    @property
    def is_sequential(self) -> bool:
        return type(self._sampler) is SequentialSampler and not self.is_custom

    @property
    def is_batched(self) -> bool:
        return self._batches is not None

    @property
    def recuts_batches(self) -> bool:
        """Whether a subclass makes more or fewer batches than it draws, as by cutting up sequences."""
        if type(self.loader).__len__ is DataLoader.__len__:
            return False
        drawn = length_of(self._sampler if self._batches is None else batch_sampler_of(self.loader))
        return drawn is not None and length_of(self.loader) != drawn

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "before_loading": None}

    def _samples(self) -> Any:
        sampler: Any = self._own_shuffle or self._sampler
        if isinstance(sampler, DistributedSampler):
            if self.is_split:
                items, self.lost_padding = unpadded(sampler)
                return items
            size = len(sampler.dataset)  # type: ignore[arg-type]
            size = size if self._ordered else min(size, sampler.total_size)
            shuffle = sampler.shuffle and not self._in_data_order
            return copy_with(sampler, num_replicas=1, rank=0, num_samples=size, total_size=size, shuffle=shuffle)
        if self._in_data_order and is_plain_shuffle(sampler):
            return range(len(sampler))
        return sampler


class Shard(DistributedSampler):
    """Yields this rank's samples of a source. As a ``DistributedSampler``, Lightning does not split it again."""

    def __init__(self, source: Source, original: Any) -> None:
        self.source = source
        self.original = original
        self.rank = source.rank
        self.num_replicas = source.world_size
        if not isinstance(original, DistributedSampler):
            # The values of the sampler that Lightning would have put here.
            is_plain = original is None or isinstance(original, (SequentialSampler, RandomSampler))
            self.dataset = source.loader.dataset if is_plain else original
            self.shuffle = isinstance(original, RandomSampler)
            self.seed = _global_seed()
            self.drop_last = False
            self.epoch = 0

    def __getattr__(self, name: str) -> Any:
        return _attribute_of_original(self, name)

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return self.source.total_samples()

    def __iter__(self) -> Iterator[Any]:
        if not self.source.is_batched:
            return self.source.loaded_batches()
        return (sample for batch in self.source.loaded_batches() for sample in batch)

    def __len__(self) -> int:
        return self.source.assigned_length(in_samples=self.source.is_batched)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.source.set_epoch(epoch)


class ShardBatches(BatchSampler):
    """Yields the batches of a ``Shard``. Lightning may rebuild it around another sampler, as a plain one."""

    def __getattr__(self, name: str) -> Any:
        return _attribute_of_original(self, name)

    def __iter__(self) -> Iterator[Any]:
        return self.sampler.source.loaded_batches() if isinstance(self.sampler, Shard) else super().__iter__()

    def __len__(self) -> int:
        if isinstance(self.sampler, Shard):
            return self.sampler.source.assigned_length(in_samples=False)
        return super().__len__()


class _Repeated:
    """For a loader that keeps its workers by repeating its batch sampler, and takes its length from that."""

    def __init__(self, sampler: ShardBatches) -> None:
        self.sampler = sampler

    def __iter__(self) -> Iterator[Any]:
        while len(self.sampler):
            yield from self.sampler


def _global_seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", 0))  # `seed_everything` sets it


def _spare(sampler: Any) -> Any:
    """A copy that can be listed without changing the sampler's counters, or a list that it shuffles in place."""
    if not hasattr(sampler, "__dict__"):
        return sampler
    lists = {name: copy.copy(value) for name, value in vars(sampler).items() if isinstance(value, (list, np.ndarray))}
    return copy_with(sampler, **lists)


def _attribute_of_original(stand_in: Any, name: str) -> Any:
    if name.startswith("_") or "original" not in vars(stand_in):
        raise AttributeError(name)
    return getattr(stand_in.original, name)


def source_of(loader: Any) -> Source | None:
    """The source behind a loader that ``Source.shard`` has made."""
    sampler = getattr(loader, "sampler", None)
    return sampler.source if isinstance(sampler, Shard) else None


def whole_loader(loader: DataLoader) -> DataLoader:
    """The user's loader behind a shard that has come back for training or for another evaluation."""
    source = source_of(loader)
    if source is None:
        return loader
    return with_samplers(loader, sampler=source.loader.sampler, batch_sampler=source.loader.batch_sampler)
