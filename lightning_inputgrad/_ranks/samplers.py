"""Listing what a map-style loader draws, and standing in for its samplers with one rank's share of that."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.seeding import cpu_states, drawing_from

# Their `DistributedSampler`s repeat samples at the end and deal them out in turn.
_ROUND_ROBIN_PACKAGES = {"torch", "lightning", "lightning_fabric", "pytorch_lightning"}
# A sampler that draws more than this, and more than this many times its data set, is taken for endless.
_ENDLESS_DRAWS, _ENDLESS_PASSES = 1_000_000, 20
# The length until there is a plan. No `limit_*_batches` leaves nothing of it.
_UNPLANNED = 2**31


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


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


def copy_with(original: Any, **attributes: object) -> Any:
    duplicate = copy.copy(original)
    vars(duplicate).update(attributes)
    return duplicate


class Source:
    """The items that a loader draws: samples, or whole batches if only its batch sampler knows what may share one."""

    def __init__(self, loader: DataLoader, rank: int, world_size: int, ordered: bool, predicting: bool) -> None:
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
        self._sampler = list(sampler) if isinstance(sampler, Iterator) else sampler
        self._in_data_order, self._ordered = ordered and predicting, ordered
        # Whether the items are this rank's share already, and not those of one process.
        self.is_split = isinstance(sampler, DistributedSampler) and (
            (sampler.rank, sampler.num_replicas) != (rank, world_size)
            or (not ordered and (self.is_custom or not _deals_in_turn(sampler)))
        )
        self._positions: Sequence[range] | None = None
        self._items: Callable[[], list[Any]] = list
        # How many of the assigned batches the loader has asked for.
        self.drawn = 0

    @property
    def name(self) -> str:
        return type(self._batches if self.is_custom else self._sampler).__name__

    @property
    def known_size(self) -> int | None:
        """The number of items, if that can be told without drawing them."""
        return None if self.is_custom or self.is_split else length_of(self._samples())

    def set_epoch(self, epoch: int) -> None:
        for sampler in (self._sampler, self._batches):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def draw(self, most: int | None) -> list[Any]:
        source = self._samples()
        if self.is_custom:
            source = self._batches if source is self._sampler else copy_with(self._batches, sampler=source)
        if most is not None:
            return list(islice(source, most))
        stated = length_of(source)
        if stated is None and (batches := length_of(self.loader)) is not None:  # a subclass ends the epoch itself
            return list(islice(source, batches * self.group))
        bound = max(_ENDLESS_DRAWS, _ENDLESS_PASSES * (length_of(self.loader.dataset) or 0))
        items, drawn = [], 0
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
        if self._batches is None:
            return with_samplers(self.loader, sampler=Share(self, self._sampler, flat=False))
        samples, batches = Share(self, self._sampler, flat=True), Share(self, self._batches, flat=False)
        return with_samplers(self.loader, sampler=samples, batch_sampler=batches)

    def assign(self, positions: Sequence[range], items: Callable[[], list[Any]]) -> None:
        """Give this rank a batch for each of ``positions``, which point into what ``items()`` returns."""
        self._positions, self._items, self.drawn = positions, items, 0

    def assigned_batches(self) -> Iterator[Any]:
        # Listed as late as possible, since a hook at the start of the evaluation may still change the sampler.
        items = self._items()
        for positions in self._positions or ():
            if batch := items[positions.start : positions.stop : positions.step]:
                yield batch[0] if self.is_custom or self._batches is None else batch

    def assigned_length(self, in_samples: bool) -> int:
        if self._positions is None:
            return _UNPLANNED
        if not in_samples:
            return len(self._positions)
        return sum(map(len, self.assigned_batches() if self.is_custom else self._positions))

    def sets_its_own_length(self, shard: DataLoader) -> bool:
        """Whether a subclass makes more or fewer batches of its share than it draws, as by cutting up sequences."""
        if type(shard).__len__ is DataLoader.__len__:
            return False
        return length_of(shard) not in (None, self.assigned_length(in_samples=False), length_of(self.loader))

    def _samples(self) -> Any:
        sampler: Any = self._sampler
        if isinstance(sampler, DistributedSampler):
            if self.is_split:
                return _unpadded(sampler)
            size = len(sampler.dataset)  # type: ignore[arg-type]
            size = size if self._ordered else min(size, sampler.total_size)
            shuffle = sampler.shuffle and not self._in_data_order
            return copy_with(sampler, num_replicas=1, rank=0, num_samples=size, total_size=size, shuffle=shuffle)
        if self._in_data_order and is_plain_shuffle(sampler):
            return range(len(sampler))
        return sampler


class Share:
    """Yields this rank's batches of a source, or their samples. All else comes from the sampler that it replaces."""

    def __init__(self, source: Source, replaced: Any, flat: bool) -> None:
        self.inputgrad_source, self._replaced, self._flat = source, replaced, flat

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "sampler" and not self._flat and self.inputgrad_source.is_repeated:
            return self  # the loader takes its length from the batch sampler that it repeats
        return getattr(self._replaced, name)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.inputgrad_source.assigned_batches():
            self.inputgrad_source.drawn += 1
            yield from batch if self._flat else [batch]

    def __len__(self) -> int:
        return self.inputgrad_source.assigned_length(in_samples=self._flat)


def source_of(loader: Any) -> Source | None:
    """The source behind a loader that ``Source.shard`` has made."""
    sampler = getattr(loader, "sampler", None)
    return sampler.inputgrad_source if isinstance(sampler, Share) else None


def _deals_in_turn(sampler: DistributedSampler) -> bool:
    return type(sampler).__iter__.__module__.partition(".")[0] in _ROUND_ROBIN_PACKAGES


def _listed(sampler: Any) -> list[Any]:
    # Shards of different permutations would overlap, so each is drawn from the same state.
    with drawing_from(cpu_states(), advance=False):
        return list(sampler)


def _unpadded(sampler: Any) -> list[Any]:
    """The samples of the user's ``DistributedSampler``, without those that it repeats."""
    samples, size = _listed(sampler), len(sampler.dataset)
    if sampler.total_size <= size:
        return samples
    if _deals_in_turn(sampler):
        return samples[: len(range(sampler.rank, size, sampler.num_replicas))]
    # A subclass may pad anywhere, so ask it what the other ranks get.
    shards = [_listed(copy_with(sampler, rank=rank)) for rank in range(sampler.num_replicas)]
    owners: dict[Any, int] = {}
    for indices in zip_longest(*shards):
        for rank, index in enumerate(indices):
            if index is not None:
                owners.setdefault(index, rank)
    if len(owners) == size and shards[sampler.rank] == samples:
        return [index for index in dict.fromkeys(samples) if owners[index] == sampler.rank]
    warnings.warn(
        f"Cannot tell which samples {type(sampler).__name__} repeats as padding, so some may count twice. "
        "Pass a sampler over the whole data set, which the strategy then splits.",
        stacklevel=2,
    )
    return samples
