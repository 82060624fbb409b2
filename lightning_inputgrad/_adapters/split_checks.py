"""Checking after an evaluation that each sample counted once."""

import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch.utils.data import DistributedSampler
from typing_extensions import override

from lightning_inputgrad._adapters.loaders import Loaders
from lightning_inputgrad._adapters.ordering import Ordering
from lightning_inputgrad._adapters.participant import Participant, Proceed
from lightning_inputgrad._adapters.scope import metrics_of
from lightning_inputgrad._ranks.fingerprints import fingerprint
from lightning_inputgrad._ranks.rendezvous import Rendezvous
from lightning_inputgrad._ranks.samplers import length_of, source_of
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.containers import attributes_of, walk

# Metrics whose value grows if each sample counts several times. Means and ratios stay right.
_COUNTING_METRICS = ("SumMetric", "CatMetric", "ConfusionMatrix", "StatScores")
# A list of batches is a loader too, and may be long.
_MOST_OBJECTS_SEARCHED = 2000


class SplitChecks(Participant):
    """Warns once for each finding. It costs one meeting for each run, and a digest of the first unsplit batches."""

    def __init__(self, trainer: Trainer, rendezvous: Rendezvous, loaders: Loaders, ordering: Ordering | None) -> None:
        super().__init__(trainer)
        self._rendezvous, self._loaders, self._ordering = rendezvous, loaders, ordering
        self._warned: set[str] = set()
        # By loader, for one run.
        self._batches: Counter[int] = Counter()
        self._first_batches: dict[int, bytes] = {}
        self._with_sums: set[int] = set()
        self._loader: int | None = None

    @override
    def around_start_hooks(self, proceed: Proceed) -> None:
        proceed()
        self._batches, self._first_batches, self._with_sums = Counter(), {}, set()

    @override
    def around_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        is_first = loader not in self._batches and iterator is None and self.stage != "predict"
        if is_first and not any(map(source_of, self._parts(loader))):
            self._first_batches[loader] = fingerprint(batch)
        self._batches[loader] += 1
        self._loader = loader
        proceed(batch, index, loader, iterator)

    @torch.compiler.disable
    @override
    def around_log(self, proceed: Proceed, hook: str, name: str, value: Any, **options: Any) -> None:
        reduction = getattr(options["reduce_fx"], "__name__", options["reduce_fx"])
        if reduction == "sum" and options["on_epoch"] and not options["rank_zero_only"] and self._loader is not None:
            self._with_sums.add(self._loader)
        proceed(hook, name, value, **options)

    @override
    def around_epoch_end(self, proceed: Proceed) -> Any:
        if self._ordering is not None:
            self._ordering.compare_whole_streams()
        if self._loaders.is_exact and self._rendezvous.world_size > 1:
            for finding in {*self._ignored_splits(), *self._hidden_padding(), *self._repeated_data()} - self._warned:
                self._warned.add(finding)
                warnings.warn(finding, stacklevel=2)
        return proceed()

    def _parts(self, loader: int) -> list[Any]:
        """The loaders that make up the batches of that number."""
        is_sequential = lightning_private.combined(self.loop).mode == "sequential"
        return self._loaders.running[loader : loader + 1] if is_sequential else self._loaders.running

    def _ignored_splits(self) -> Iterator[str]:
        for loader, ran in self._batches.items():
            parts = self._parts(loader)
            for part in parts:
                if (source := source_of(part)) is None:
                    continue
                # Zipped loaders and those with a length of their own draw less often than they yield.
                is_plain = len(parts) == 1 and not source.sets_its_own_length(part)
                planned = source.assigned_length(in_samples=False)
                if source.drawn < min(ran if is_plain else 1, planned):
                    yield (
                        f"{type(part).__name__} yields batches that its sampler did not draw, so it was not split "
                        "between the ranks, and some samples count twice or not at all. Let it start iterating in "
                        "`__iter__`, or pass `exact_sharding=False` to the strategy."
                    )

    def _hidden_padding(self) -> Iterator[str]:
        for loader in self._loaders.running if self._rendezvous.rank == 0 else ():
            if source_of(loader) is None:
                holders = loader, attributes_of(loader), attributes_of(getattr(loader, "dataset", None))
                if any(_pads(item) for _, item in islice(walk(holders), _MOST_OBJECTS_SEARCHED)):
                    yield (
                        f"The evaluation loader {type(loader).__name__} holds a `DistributedSampler` that repeats "
                        "samples to make the shards equal, so those count twice. Return plain `DataLoader`s, which "
                        "the strategy splits exactly, or use a number of samples that the ranks divide."
                    )

    def _repeated_data(self) -> Iterator[str]:
        counts = any(
            metric.update_called and type(metric).__name__.endswith(_COUNTING_METRICS)
            for metric in (metrics_of(self.trainer).values() if self._first_batches else ())
        )
        readings = {
            loader: (first, self._batches[loader])
            for loader, first in self._first_batches.items()
            if counts or loader in self._with_sums
        }
        first, *others = self._rendezvous.meet("the comparison of unsplit loaders", readings)
        for loader, reading in first.items() if self._rendezvous.rank == 0 else ():
            if all(other.get(loader) == reading for other in others):
                fix = "Pass `ordered=True` to the strategy"
                if not lightning_private.injects_samplers(self.trainer):
                    fix = "Remove `use_distributed_sampler=False`, and for a stream pass `ordered=True` to the strategy"
                yield (
                    f"Every rank reads all of evaluation loader {loader}, so sums and counts take each sample "
                    f"{len(others) + 1} times. {fix}, which then deals out its batches."
                )


def _pads(item: Any) -> bool:
    return isinstance(item, DistributedSampler) and item.total_size > (length_of(item.dataset) or item.total_size)
