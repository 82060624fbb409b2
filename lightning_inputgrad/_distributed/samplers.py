"""Listing what a map-style loader draws, and standing in for its samplers with one rank's share of that."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice, zip_longest
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import attributes_of, walk
from lightning_inputgrad._utils.patching import replaced
from lightning_inputgrad._utils.seeding import cpu_states, drawing_from

# Their `DistributedSampler`s repeat samples at the end and deal them out in turn.
_ROUND_ROBIN_PACKAGES = {"torch", "lightning", "lightning_fabric", "pytorch_lightning"}
# A sampler that draws more than this, and more than this many times its data set, is taken for endless.
ENDLESS_DRAWS, _ENDLESS_PASSES = 1_000_000, 20
# The length until there is a plan. Large enough that no limit rounds it to zero.
_UNPLANNED = 2**31
# A list of batches is a loader too, and may be long.
_MOST_OBJECTS_SEARCHED = 2000
_PADDING_FIX = (
    "Return plain `DataLoader`s over the whole data set, which are then split exactly, or pass `exact_sharding=False` "
    "to the callback to accept the padding."
)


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
        self._items: Callable[[], Sequence[Any]] = list
        # How many batches the loader has ever asked for.
        self.drawn = 0
        # Is told the position of each batch in this rank's share, just before that is loaded.
        self.before_loading: Callable[[int], None] | None = None
        self.rank, self.world_size = rank, world_size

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

    def draw(self, most: int | None) -> Sequence[Any]:
        source = self._samples()
        if self.is_sequential:
            return range(len(source))
        if self.is_custom:
            source = self._batches if source is self._sampler else copy_with(self._batches, sampler=source)
        if most is not None:
            return list(islice(source, most))
        stated = length_of(source)
        if stated is None and (batches := length_of(self.loader)) is not None:  # a subclass ends the epoch itself
            return list(islice(source, batches * self.group))
        bound = max(ENDLESS_DRAWS, _ENDLESS_PASSES * (length_of(self.loader.dataset) or 0))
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
        samples = Shard(self, self._sampler)
        if self._batches is None:
            return with_samplers(self.loader, sampler=samples)
        batches: Any = ShardBatches(samples, self.group, self.drop_last)
        vars(batches)["original"] = self._batches
        return with_samplers(
            self.loader, sampler=samples, batch_sampler=_Repeated(batches) if self.is_repeated else batches
        )

    def assign(self, positions: Sequence[range], items: Callable[[], Sequence[Any]]) -> None:
        """Give this rank a batch for each of ``positions``, which point into what ``items()`` returns."""
        self._positions, self._items = positions, items

    def assigned_batches(self) -> Iterator[Any]:
        # Listed as late as possible, since a hook at the start of the evaluation may still change the sampler.
        items = self._items()
        for positions in self._positions or ():
            batch = items[positions.start : positions.stop : positions.step]
            if not batch:
                return
            yield batch[0] if self.is_custom or self._batches is None else list(batch)

    def loaded_batches(self) -> Iterator[Any]:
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


class Shard(DistributedSampler):
    """Yields this rank's samples of a source. As a ``DistributedSampler``, Lightning does not split it again."""

    def __init__(self, source: Source, original: Any) -> None:
        self.source, self.original = source, original
        self.rank, self.num_replicas = source.rank, source.world_size

    def __getattr__(self, name: str) -> Any:
        return _attribute_of_original(self, name)

    def __iter__(self) -> Iterator[Any]:
        if not self.source.is_batched:
            return self.source.loaded_batches()
        return (sample for batch in self.source.loaded_batches() for sample in batch)

    def __len__(self) -> int:
        return self.source.assigned_length(in_samples=self.source.is_batched)

    def set_epoch(self, epoch: int) -> None:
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


# --- Padding ---


def remove_hidden_padding(loader: Any, stack: ExitStack) -> bool:
    """Unpad the ``DistributedSampler``s inside an iterable until ``stack`` closes. Tells whether any was padded."""
    holders = loader, attributes_of(loader), attributes_of(getattr(loader, "dataset", None))
    found = (item for _, item in islice(walk(holders), _MOST_OBJECTS_SEARCHED))
    samplers = {item: None for item in found if isinstance(item, DistributedSampler) and not isinstance(item, Shard)}
    padded = [sampler for sampler in samplers if sampler.total_size > (length_of(sampler.dataset) or 0) > 0]
    for sampler in padded:
        size = len(sampler.dataset)  # type: ignore[arg-type]
        if size == 1:  # it runs on every rank, like any loader of a single sample
            continue
        expected = _unpadded(sampler)
        stack.enter_context(replaced(sampler, "total_size", size))
        stack.enter_context(replaced(sampler, "num_samples", len(expected)))
        # An empty loader would end those that run beside it.
        would_end_others = size < sampler.num_replicas and len(samplers) > 1
        if would_end_others or not (_deals_in_turn(sampler) or _yields(sampler, expected)):
            raise ValueError(
                f"The evaluation loader {type(loader).__name__} holds a {type(sampler).__name__} that repeats some of "
                f"its {size} samples to fill the ranks, so those would count twice. {_PADDING_FIX}"
            )
    return bool(padded)


def _yields(sampler: Any, expected: list[Any]) -> bool:
    try:
        return _listed(sampler) == expected
    except (AssertionError, IndexError):
        return False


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
    raise ValueError(
        f"Cannot tell which samples {type(sampler).__name__} repeats as padding, so some would count twice. "
        f"{_PADDING_FIX}"
    )
