"""Shards of a data loader that hold each sample once.

The samplers here report the padded length and yield no padding. Lightning then plans the same loop on every rank, and
an empty rank still runs its hooks.
"""

import copy
import hashlib
import math
import warnings
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler

from lightning_inputgrad._ranks.rendezvous import RankSyncError, Rendezvous
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.seeding import seeded

# Their `DistributedSampler`s repeat samples at the end and deal them out in turn.
_ROUND_ROBIN_PACKAGES = {"torch", "lightning", "lightning_fabric", "pytorch_lightning"}


def exact_shard(loader: DataLoader, rendezvous: Rendezvous, split: bool, keep_last: bool) -> DataLoader:
    """A loader that yields this rank's samples of ``loader``, which is left as it is.

    Args:
        loader: A loader over a map-style data set.
        rendezvous: Used to check that all ranks split the same samples.
        split: Whether to split a loader that has no ``DistributedSampler``.
        keep_last: Whether to overrule ``drop_last``, as Lightning does in prediction.
    """
    batches: Any = loader.batch_sampler
    source: Any = loader.sampler if batches is None else getattr(batches, "sampler", None)
    if isinstance(loader.sampler, _Shard):  # a `CombinedLoader` keeps the shards of an earlier call
        return loader
    if keep_last and getattr(batches, "drop_last", False):
        batches = _copy_with(batches, drop_last=False)
    sampler: _Shard
    if isinstance(source, DistributedSampler):
        sampler = _Unpadded(source)
    elif not split:
        return with_samplers(loader, batch_sampler=batches)
    elif batches is None or type(batches) is BatchSampler:
        sampler = _Dealt(source, rendezvous)
    else:
        # Only a custom batch sampler knows which samples may share a batch, so its batches are dealt out whole.
        sampler = _Dealt(batches, rendezvous)
        return with_samplers(loader, sampler=sampler, batch_sampler=sampler)
    batches = None if batches is None else _copy_with(batches, sampler=sampler)
    return with_samplers(loader, sampler=sampler, batch_sampler=batches)


def with_samplers(loader: DataLoader, **samplers: object) -> DataLoader:
    # A copy, because the constructor of a subclass can take anything.
    duplicate = copy.copy(loader)
    torch_private.replace_samplers(duplicate, **samplers)
    return duplicate


def _copy_with(original: Any, **attributes: object) -> Any:
    duplicate = copy.copy(original)
    vars(duplicate).update(attributes)
    return duplicate


class _Shard(Sampler):
    def __init__(self, source: Any) -> None:
        self._source = source
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for sampler in (self._source, getattr(self._source, "sampler", None)):
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def _draw(self, source: Iterable[Any]) -> list[Any]:
        """List ``source`` under a seed that all ranks share: shards of different permutations would overlap."""
        with seeded(self._epoch):
            return list(source)


class _Dealt(_Shard):
    """Every n-th item of a sampler or batch sampler that is the same on all n ranks."""

    def __init__(self, source: Iterable[Any], rendezvous: Rendezvous) -> None:
        super().__init__(list(source) if isinstance(source, Iterator) else source)
        self._rank, self._world_size = rendezvous.rank, rendezvous.world_size
        items = self._draw(self._source)
        self._length = math.ceil(len(items) / self._world_size)
        digests = rendezvous.meet("the splitting of a loader", hashlib.sha256(repr(items).encode()).digest())
        if len(set(digests)) > 1:
            raise RankSyncError(
                f"The {type(source).__name__} of an evaluation loader yields different indices on different ranks, so "
                "splitting it would lose samples. If each rank already has its own shard, pass "
                "`Trainer(use_distributed_sampler=False)`. Otherwise seed its generator alike on every rank."
            )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(self._draw(self._source)[self._rank :: self._world_size])


class _Unpadded(_Shard):
    """The user's ``DistributedSampler`` without the samples that it repeats."""

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        source = self._source
        own, size = self._draw(source), len(source.dataset)
        if source.total_size <= size:
            return iter(own)
        if type(source).__iter__.__module__.partition(".")[0] in _ROUND_ROBIN_PACKAGES:
            return iter(own[: len(range(source.rank, size, source.num_replicas))])
        return iter(self._first_occurrences(own, size))

    def _first_occurrences(self, own: list[Any], size: int) -> list[Any]:
        """A subclass may pad anywhere, so ask it what the other ranks get."""
        source = self._source
        shards = [self._draw(_copy_with(source, rank=rank)) for rank in range(source.num_replicas)]
        owners: dict[Any, int] = {}
        for indices in zip_longest(*shards):
            for rank, index in enumerate(indices):
                if index is not None:
                    owners.setdefault(index, rank)
        if len(owners) == size and shards[source.rank] == own:
            return [index for index in dict.fromkeys(own) if owners[index] == source.rank]
        warnings.warn(
            f"Cannot tell which samples {type(source).__name__} repeats as padding, so some may count twice. "
            "Pass a sampler over the whole data set, which the strategy then splits.",
            stacklevel=2,
        )
        return own
