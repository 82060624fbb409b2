"""The loaders that ``trainer.val_dataloaders`` and its kin show, in place of the planned shards.

A shard is cut to the limit of one run, and Lightning could not rebuild it. So users see this rank's whole share.
"""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from lightning_inputgrad._ranks.samplers import (
    Source,
    copy_with,
    is_plain_shuffle,
    length_of,
    sampler_of,
    with_samplers,
)
from lightning_inputgrad._upstream import torch_private


class PlainShard(DistributedSampler):
    """One rank's samples, without padding. Other attributes come from the ``whole`` sampler."""

    def __init__(self, whole: Any, rank: int, world_size: int) -> None:
        shuffle = is_plain_shuffle(whole)
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        super().__init__(range(len(whole)), world_size, rank, shuffle, seed)  # type: ignore[arg-type]
        self.whole = whole
        self.total_size, self.num_samples = len(whole), len(range(rank, len(whole), world_size))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "whole":
            raise AttributeError(name)
        return getattr(self.whole, name)

    def __iter__(self) -> Iterator[Any]:
        samples = range(len(self.whole)) if self.shuffle else list(islice(self.whole, len(self.whole)))
        return (samples[position] for position in super().__iter__())

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self.whole, "set_epoch"):
            self.whole.set_epoch(epoch)


class ShownLoader:
    """A ``shard`` that Lightning runs, and the ``loader`` that stands for it everywhere else."""

    def __init__(self, shard: DataLoader, source: Source, rank: int, world_size: int) -> None:
        self.shard = shard
        sampler = sampler_of(source.loader)
        if not (isinstance(sampler, DistributedSampler) or source.is_repeated or length_of(sampler) is None):
            self.loader = _with_sampler(source.loader, PlainShard(sampler, rank, world_size))
        else:
            self.loader = with_samplers(source.loader)
        self._attributes = dict(vars(self.loader))

    def start(self) -> None:
        """Make the shard ready for a run."""
        for name, value in vars(self.loader).items():
            if value is not self._attributes.get(name) and name not in ("sampler", "batch_sampler", "_iterator"):
                vars(self.shard)[name] = self._attributes[name] = value  # a hook has changed it
        torch_private.restart_held_iterators(self.shard)


def whole_loader(loader: DataLoader) -> DataLoader:
    """The user's loader behind one that was shown, and has come back for training or another evaluation."""
    sampler = sampler_of(loader)
    return _with_sampler(loader, sampler.whole) if isinstance(sampler, PlainShard) else loader


def _with_sampler(loader: DataLoader, sampler: Any) -> DataLoader:
    batches = loader.batch_sampler
    if batches is not None and hasattr(batches, "__dict__"):
        batches = copy_with(batches, sampler=sampler)
    return with_samplers(loader, sampler=sampler, batch_sampler=batches)
