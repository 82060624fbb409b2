"""Gives each rank its exact share of an evaluation's loaders, so that every sample counts once.

Lightning's ``DistributedSampler`` repeats samples until all ranks have equally many, which changes the scores:
https://github.com/pytorch/pytorch/issues/25162. Here the shares may differ, and may be empty. The user's loaders are
copied and never changed. ``plan.py`` decides who runs what, and ``samplers.py`` makes a loader yield that.
"""

import copy
import math
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from pytorch_lightning import Trainer
from torch.utils.data import DataLoader, IterableDataset

from lightning_inputgrad._distributed import samplers
from lightning_inputgrad._distributed.failures.rank_sync import RankSync, RankSyncError, SingleRank
from lightning_inputgrad._distributed.padding import remove_hidden_padding
from lightning_inputgrad._distributed.plan import Numbering, Rules, ShardPlan
from lightning_inputgrad._distributed.run import Batch, Run, Split
from lightning_inputgrad._distributed.samplers import Source, source_of
from lightning_inputgrad._distributed.shared_streams import StreamRecord, require_same_stream
from lightning_inputgrad._evaluation.batches import size_of
from lightning_inputgrad._evaluation.random_numbers import RandomNumbers
from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._upstream import lightning_private, torch_private
from lightning_inputgrad._utils.containers import copy_with, length_of
from lightning_inputgrad._utils.patching import add_note, patched, replaced
from lightning_inputgrad._utils.seeding import cpu_states, seeded

_UNEVEN_NOTE = (
    "The ranks have unequal numbers of samples here. If your code needs equal ones, pass `exact_sharding=False`."
)
_NO_BATCH_NOTE = (
    "This rank had no batch, because there are too few for all ranks. Collect the results of all ranks with "
    "`lightning_inputgrad.gather(items)`, which takes an empty list too, or pass `exact_sharding=False` to the "
    "callback."
)


class _ShardReport(NamedTuple):
    """What a rank tells the others about its share. The lists have an entry for each loader."""

    digests: dict[str, bytes]
    samples: list[int | None]
    counts: list[float]
    unpadded: set[int]


class Sharding(Participant):
    """Plans the shards anew for each run, and sees to it that either every rank runs the loop or none does.

    Between runs, Lightning's count of batches is at least 1 on each rank if any rank has a batch. During a run it is
    the true count.
    """

    def __init__(
        self, trainer: Trainer, sync: RankSync | SingleRank, run: Run, is_exact: bool, numbers: RandomNumbers | None
    ) -> None:
        super().__init__(trainer)
        self._sync = sync
        self._run = run
        self._is_exact = is_exact
        self._numbers = numbers
        self._splits = lightning_private.injects_samplers(trainer)
        self._plan: ShardPlan | None = None
        # This rank's number of batches for each loader, and whether any rank has one.
        self._counts: list[float] = []
        self._has_batches: list[bool] = []
        self._during_run = ExitStack()
        self._is_setting_up = False
        # Whether this run is through its batches.
        self._has_ended = False
        self._has_compared = False
        # The positions of the iterables whose own samplers have lost their padding for this run.
        self._unpadded: set[int] = set()
        # The position of the running batch among those that this rank has read.
        self._position = 0
        # The index that the progress bar shows for it.
        self._shown_index = 0

    @property
    def _limit(self) -> float:
        return getattr(self.trainer, f"limit_{'val' if self.stage == 'validate' else self.stage}_batches")

    def around_run(self, proceed: Proceed) -> Any:
        self._run.clear()
        self._has_compared = False
        self._has_ended = False
        self._unpadded = set()
        with replaced(Run, "current", self._run), ExitStack() as stack, replaced(self, "_during_run", stack):
            if self._run.ordered and (bar := self.trainer.progress_bar_callback):
                hook = f"on_{lightning_private.hook_prefix(self.stage)}_batch_end"
                stack.enter_context(patched(bar, hook, self._show_progress))
            try:
                return proceed()
            except Exception as error:
                is_explained = "exact_sharding=False" in str(error) or lightning_private.is_tuner_exit(error)
                if self._has_ended and not self._run.batches and not isinstance(error, RankSyncError):
                    add_note(error, _NO_BATCH_NOTE)
                elif self._run.is_uneven and not is_explained:
                    add_note(error, _UNEVEN_NOTE)
                raise

    # --- Setting up the loaders ---

    def around_setup_data(self, proceed: Proceed) -> None:
        counts_before = lightning_private.batch_counts(self.loop)
        is_running = Run.current is self._run
        allowance = replaced(self.trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True)
        with allowance, replaced(self, "_is_setting_up", True):
            proceed()
        is_new = lightning_private.batch_counts(self.loop) is not counts_before
        states = self._states_for_samplers() if self._sync.rank == 0 and self._has_random_order() else None
        if is_new:
            self._counts = list(lightning_private.batch_counts(self.loop))
            numbers, by_rank = zip(*self._sync.gather("the loaders' set-up", (len(self._counts), states)), strict=True)
            if len(set(numbers)) > 1:
                raise RankSyncError(
                    f"The ranks have different numbers of evaluation loaders: {list(numbers)}. Return the same number "
                    "on each; a loader may be empty."
                )
            self._make_plan(by_rank[0])
            self._agree_on_counts()
        elif is_running:  # the ranks have just met at its start
            self._make_plan(self._sync.exchange(states)[0])
        self._show_counts(is_running=False)

    def around_val_dataloader(self, proceed: Proceed) -> Any:
        # Lightning writes the shards into a `CombinedLoader`, which the user may pass again.
        loaders = proceed()
        return copy.copy(loaders) if lightning_private.is_combined(self.loop, loaders) else loaders

    def around_prepare_loader(self, proceed: Proceed, loader: Any, *args: Any, **kwargs: Any) -> Any:
        is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        if is_indexed:
            loader = samplers.whole_loader(loader)
        if not (self._is_setting_up and self._is_exact and is_indexed):
            return proceed(loader, *args, **kwargs)
        is_predicting = self.stage == "predict"
        sync = self._sync
        has_own_sampler = samplers.distributed_sampler_of(loader) is not None
        if self._splits and not has_own_sampler:
            self._check_layout()
        if self._splits or has_own_sampler:
            ordered = self._run.ordered
            shuffles_as_stock = not ordered and self._numbers is None
            loader = Source(loader, sync.rank, sync.world_size, ordered, is_predicting, shuffles_as_stock).shard()
        elif is_predicting and getattr(loader.batch_sampler, "drop_last", False):
            batches = copy_with(loader.batch_sampler, drop_last=False)
            loader = samplers.with_samplers(loader, batch_sampler=batches)
        if is_predicting and loader.batch_sampler is not None:
            recording = lightning_private.recording_batch_sampler(self.loop, loader.batch_sampler)
            return samplers.with_samplers(loader, batch_sampler=recording)
        return loader

    def _states_for_samplers(self) -> list[Any]:
        if self._numbers is None or self._numbers.seed is None:
            return cpu_states()
        with seeded(self._numbers.seed % 2**32):
            return cpu_states()

    def _has_random_order(self) -> bool:
        sources = map(source_of, lightning_private.combined(self.loop).loaders)
        return any(source and not source.is_sequential for source in sources)

    def _make_plan(self, states: list[Any] | None) -> None:
        """``states`` are those of rank 0's generators."""
        trainer = self.trainer
        sync = self._sync
        loaders, mode = lightning_private.combined(self.loop)
        if not (self._is_exact and self._counts):
            return
        sources = list(map(source_of, loaders))
        # Lightning does this too, but only after we have planned.
        for ours in filter(None, sources) if trainer.state.fn in ("fit", "predict") else ():
            ours.set_epoch(trainer.current_epoch)
        rules = Rules(
            sync.rank,
            sync.world_size,
            self._run.ordered,
            streams_are_shared=self._splits,
            # Lightning does not pad predictions.
            repeats_single_samples=not self._run.ordered and self.stage != "predict",
            limit=self._limit,
            apply_limit=partial(lightning_private.limited, self.loop, limit=self._limit),
            most_batches=trainer.num_sanity_val_steps if trainer.sanity_checking else math.inf,
        )
        self._plan = ShardPlan(sources, mode, rules, states)
        for position, (loader, source) in enumerate(zip(loaders, sources, strict=True)):
            if source and source.recuts_batches and length_of(loader) != length_of(source.loader):
                self._counts[position] = rules.apply_limit(len(loader))
            elif source and source.recuts_batches and (self._run.ordered or length_of(loader) is None):
                self._counts[position] = rules.apply_limit(length_of(loader) or math.inf)
            elif source:
                self._counts[position] = self._plan.counts[source]

    def _agree_on_counts(self) -> None:
        by_rank = self._sync.gather("the counting of batches", self._counts)
        self._has_batches = [any(counts) for counts in zip(*by_rank, strict=True)]
        if lightning_private.combined(self.loop).mode != "max_size_cycle" or not all(self._has_batches):
            return
        for rank, counts in enumerate(by_rank):
            if any(counts) and not all(counts):
                raise RankSyncError(
                    f"Loader {counts.index(0)} of a `max_size_cycle` loader is empty on rank {rank}, which would then "
                    "skip its share of the others. Give every rank a batch of it, or use the mode `max_size`."
                )

    def _show_counts(self, is_running: bool) -> None:
        """On a rank that expects no batch, Lightning skips the loop and ``ModelCheckpoint`` saves at another time."""
        counts = lightning_private.batch_counts(self.loop)
        for position, (count, has_batches) in enumerate(zip(self._counts, self._has_batches, strict=True)):
            if is_running or not has_batches:
                counts[position] = count if has_batches else 0
            else:
                counts[position] = max(count, 1)

    def _check_layout(self) -> None:
        asked = dict(self.trainer.distributed_sampler_kwargs or {})
        usual = {"num_replicas": self._sync.world_size, "rank": self._sync.rank, "drop_last": False}
        if any(asked.get(name, value) != value for name, value in usual.items()):
            raise ValueError(
                f"The strategy's `distributed_sampler_kwargs` are {asked}, but exact shards give each rank samples of "
                "its own and drop none. Pass `exact_sharding=False` to the callback to use yours."
            )

    # --- One run ---

    def around_reset(self, proceed: Proceed) -> None:
        if Run.current is self._run:
            for position, loader in enumerate(lightning_private.combined(self.loop).loaders):
                if source_of(loader):
                    torch_private.restart_held_iterators(loader)
                elif self._is_exact and remove_hidden_padding(loader, self._during_run):
                    self._unpadded.add(position)
                    length = length_of(loader)
                    self._counts[position] = min(self._counts[position], math.inf if length is None else length)
            self._show_counts(is_running=True)
        proceed()

    def around_validation_start(self, proceed: Proceed) -> None:
        proceed()
        loaders = lightning_private.combined(self.loop).loaders
        run = self._run
        sources = list(map(source_of, loaders))
        digests = self._plan.listing.digests() if self._plan else {}
        samples = [source.assigned_length(in_samples=True) if source else None for source in sources]
        unpadded = self._unpadded | {at for at, source in enumerate(sources) if source and source.lost_padding}
        shards = self._sync.gather(
            "the splitting of the loaders", _ShardReport(digests, samples, self._counts, unpadded)
        )
        for theirs in (shard.digests for shard in shards):
            if differing := [name for name in digests | theirs if digests.get(name) != theirs.get(name)]:
                raise RankSyncError(
                    f"The {differing[0]} yields different indices on different ranks, so splitting it would lose "
                    "samples. If each rank already has its own shard, pass `Trainer(use_distributed_sampler=False)`. "
                    "Otherwise seed its generator alike on every rank."
                )
        run.splits = [
            self._split_of(loader, shards) for loader in range(lightning_private.combined(self.loop).in_sequence)
        ]
        if self._is_exact:
            run.differs_in_batches = run.ordered or any(shard.counts != self._counts for shard in shards)
            run.may_differ_in_samples = run.differs_in_batches or run.is_uneven or None in samples
            run.may_differ_in_samples |= any(shard.samples != samples for shard in shards)
        if self._numbers is not None:
            for loader in range(lightning_private.combined(self.loop).in_sequence):
                if self._numbering(loader) in (Numbering.LOCAL, Numbering.DEALT):
                    for part, source in enumerate(filter(None, self._sources_of(loader))):
                        seed = partial(self._seed_loading, self._numbers, loader, part)
                        self._during_run.enter_context(replaced(source, "before_loading", seed))

    def _split_of(self, loader: int, shards: list[_ShardReport]) -> Split:
        if self._plan is None or self._numbering(loader) is Numbering.REPEATED:
            return Split()
        sources = self._sources_of(loader)
        is_sequential = lightning_private.combined(self.loop).mode == "sequential"
        positions = [loader] if is_sequential else range(len(sources))
        dealt = [at for at, source in zip(positions, sources, strict=True) if source and not source.is_split]
        lost_padding = any(at in shard.unpadded for shard in shards for at in positions)
        is_shared = self._numbering(loader) is Numbering.SHARED
        differs = any(shard.samples[at] != shards[0].samples[at] for shard in shards for at in dealt)
        common = min(shard.counts[at] for shard in shards for at in positions)
        return Split(
            is_ours=bool(dealt) or lost_padding or is_shared,
            is_uneven=len(shards) > 1 and (differs or lost_padding or is_shared),
            dealing=self._plan.dealing(loader),
            # With `ordered`, the counts are those of one process.
            common_batches=common // len(shards) if self._run.ordered and common < math.inf else common,
        )

    def _seed_loading(self, numbers: RandomNumbers, loader: int, part: int, position: int) -> None:
        numbers.seed_batch(loader, position * self._sync.world_size + self._sync.rank, f"loading {part}")

    def around_validation_batch(self, proceed: Proceed, batch: Any, position: int, loader: int, iterator: Any) -> None:
        run = self._run
        sources = self._sources_of(loader)
        is_shared = self._numbering(loader) is Numbering.SHARED
        if is_shared and iterator is None:
            run.streams.setdefault(loader, StreamRecord()).add(batch)
        elif iterator is None:
            self._check_drawn(loader, sources, position)
        index = self._index_of(position, loader, iterator)
        if index is None:
            return
        samples = sources[0].samples_in(position) if sources[0] and not sources[0].recuts_batches else None
        run.batches.append(Batch(loader, index, size_of(batch) if samples is None else samples))
        run.place = f" in round {index // self._sync.world_size if run.ordered else index} of loader {loader}"
        self._position = position
        try:
            proceed(batch, index, loader, iterator)
        except StopIteration:  # it ends the batches, and the run goes on
            if is_shared:
                run.streams[loader].was_cut_short = True
            raise
        finally:
            run.place = ""

    def _index_of(self, position: int, loader: int, iterator: Any) -> int | None:
        """The ``batch_idx`` for the step, or ``None`` if the batch is another rank's. Batch ``i`` runs on ``i % W``."""
        if not self._run.ordered:
            return position
        if iterator is not None:
            raise ValueError(
                "`ordered=True` cannot deal out batches that a step takes from `dataloader_iter` itself. Let the step "
                "take a batch, or remove the option."
            )
        self._compare_first_batches()
        numbering = self._numbering(loader)
        rank = self._sync.rank
        world_size = self._sync.world_size
        index = position if numbering is Numbering.SHARED else position * world_size + rank
        if index % world_size != rank or (isinstance(self._limit, int) and index >= self._limit):
            return None
        self._shown_index = position
        if numbering is not Numbering.SPLIT:
            # Only rank 0 draws the bar, so each of its batches stands for a whole round.
            counts = self.loop.max_batches
            total = counts[loader] if lightning_private.combined(self.loop).mode == "sequential" else max(counts)
            self._shown_index = min(index + world_size, total) - 1
        return index

    def _compare_first_batches(self) -> None:
        """So that a stream which differs is refused before all of it has run."""
        if not self._has_compared and self._numbering(0) is Numbering.SHARED:
            self._has_compared = True
            record = self._run.streams.get(0, StreamRecord())
            require_same_stream(0, self._sync.gather("the first batch", record))

    def _check_drawn(self, loader: int, sources: list[Source | None], position: int) -> None:
        for source in filter(None, sources):
            # Zipped loaders and those that recut their batches draw less often than they yield.
            needed = position + 1 if len(sources) == 1 and not source.recuts_batches else 1
            if source.drawn < needed and source.drawn < source.assigned_length(in_samples=False):
                raise ValueError(
                    f"{type(source.loader).__name__}, evaluation loader {loader}, yields batches that its sampler did "
                    "not draw, so it cannot be split between the ranks. Let it start iterating in `__iter__`, or pass "
                    "`exact_sharding=False` to the callback."
                )

    def around_writer_indices(self, proceed: Proceed, index: int, loader: int) -> Any:
        return proceed(self._position, loader)

    def _show_progress(
        self, hook: Proceed, trainer: Any, module: Any, output: Any, batch: Any, _: int, *rest: int
    ) -> None:
        hook(trainer, module, output, batch, self._shown_index, *rest)

    def around_validation_epoch_end(self, proceed: Proceed) -> Any:
        self._compare_first_batches()
        self._has_ended = True
        return proceed()

    def around_validation_end(self, proceed: Proceed) -> None:
        self._show_counts(is_running=self.trainer.state.fn != "fit")
        proceed()

    def _numbering(self, loader: int) -> Numbering:
        return Numbering.LOCAL if self._plan is None else self._plan.numbering[loader]

    def _sources_of(self, loader: int) -> list[Source | None]:
        """Those of the loaders that make up the batches of that number."""
        return [None] if self._plan is None else self._plan.parts[loader]
