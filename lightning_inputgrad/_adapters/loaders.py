"""Setting up a loop's loaders with exact shards, which may be empty."""

import math
from collections import UserList
from functools import partial
from typing import Any

from pytorch_lightning import Trainer
from torch.utils.data import DataLoader, IterableDataset
from typing_extensions import override

from lightning_inputgrad._adapters.options import RankOptions
from lightning_inputgrad._adapters.participant import Participant, Proceed
from lightning_inputgrad._ranks.gathering import ordered_batches
from lightning_inputgrad._ranks.plan import Plan, Rules
from lightning_inputgrad._ranks.rendezvous import RankSyncError, Rendezvous
from lightning_inputgrad._ranks.samplers import Source, copy_with, distributed_sampler_of, source_of, with_samplers
from lightning_inputgrad._ranks.shown_loaders import ShownLoader, whole_loader
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.notes import add_note
from lightning_inputgrad._utils.patching import replaced
from lightning_inputgrad._utils.seeding import cpu_states

_NO_BATCH_NOTE = (
    "This rank had no batch, because there are too few for all ranks. Collect the results of all ranks with "
    "`lightning_inputgrad.gather(items)`, which takes an empty list too, or pass `exact_sharding=False` to the "
    "strategy."
)


class Loaders(Participant):
    """Plans the shards anew for each run, and sees to it that either every rank runs the loop or none does."""

    def __init__(self, trainer: Trainer, rendezvous: Rendezvous, options: RankOptions) -> None:
        super().__init__(trainer)
        self._rendezvous, self._options = rendezvous, options
        self._splits = lightning_private.injects_samplers(trainer)
        self._is_setting_up = self._is_running = self._had_batch = False
        # This rank's true counts, and those that Lightning is shown where it decides what all ranks do.
        self._counts: list[float] = []
        self._nonzero_counts: list[float] = []
        self.plan: Plan | None = None
        # By the id of the loader that is shown.
        self._shown: dict[int, ShownLoader] = {}

    @property
    def is_exact(self) -> bool:
        return self._options.exact_sharding

    @property
    def running(self) -> list[Any]:
        """The loaders that the loop reads from."""
        loaders = lightning_private.combined(self.loop).loaders
        return [self._shown[id(loader)].shard if id(loader) in self._shown else loader for loader in loaders]

    @property
    def limit(self) -> float:
        return getattr(self.trainer, f"limit_{'val' if self.stage == 'validate' else self.stage}_batches")

    @override
    def around_run(self, proceed: Proceed) -> Any:
        self._had_batch = False
        ordered_batches.clear()
        with replaced(self, "_is_running", True):
            return proceed()

    @override
    def around_setup_data(self, proceed: Proceed) -> None:
        counts = lightning_private.batch_counts(self.loop)
        if len(counts) == len(self._counts):
            counts[:] = self._counts
        allowance = replaced(self.trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True)
        with allowance, replaced(self, "_is_setting_up", True):
            proceed()
        self._hide_new_shards()
        counts = lightning_private.batch_counts(self.loop)
        states = cpu_states() if self._rendezvous.rank == 0 else None
        notes = self._rendezvous.meet("the end of the loaders' set-up", (len(counts), states))
        if len({number for number, _ in notes}) > 1:
            raise RankSyncError(
                f"The ranks have different numbers of evaluation loaders: {[number for number, _ in notes]}. "
                "Return the same number on each; a loader may be empty."
            )
        if counts and self._options.exact_sharding:
            self._plan(counts, notes[0][1])
        self._counts = list(counts)
        everyones = self._rendezvous.meet("the counting of batches", self._counts)
        self._check_cycles(everyones)
        # On a rank that expects no batch, Lightning skips the loop and `ModelCheckpoint` saves at another time.
        counts[:] = self._nonzero_counts = [
            count or int(any(all_)) for count, *all_ in zip(counts, *everyones, strict=True)
        ]

    @override
    def around_prepare_loader(self, proceed: Proceed, loader: Any, *args: Any, **kwargs: Any) -> Any:
        is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        if is_indexed:
            loader = whole_loader(loader)
        if not (self._is_setting_up and self._options.exact_sharding and is_indexed):
            return proceed(loader, *args, **kwargs)
        is_predicting, rendezvous = self.stage == "predict", self._rendezvous
        has_own_sampler = distributed_sampler_of(loader) is not None
        if self._splits and not has_own_sampler:
            self._check_layout()
        if self._splits or has_own_sampler:
            loader = Source(
                loader, rendezvous.rank, rendezvous.world_size, self._options.ordered, is_predicting
            ).shard()
        elif is_predicting and getattr(loader.batch_sampler, "drop_last", False):
            loader = with_samplers(loader, batch_sampler=copy_with(loader.batch_sampler, drop_last=False))
        if is_predicting and (batches := loader.batch_sampler) is not None:
            batches = batches if hasattr(batches, "__dict__") else UserList(batches)
            return with_samplers(loader, batch_sampler=lightning_private.recording_batch_sampler(self.loop, batches))
        return loader

    @override
    def around_reset(self, proceed: Proceed) -> None:
        if self._is_running:
            lightning_private.batch_counts(self.loop)[:] = self._counts
        for shown in self._shown.values():
            shown.start()
        self._with_shards(proceed)

    @override
    def around_writer_indices(self, proceed: Proceed, index: int, loader: int) -> Any:
        return self._with_shards(partial(proceed, index, loader))

    def _with_shards(self, proceed: Proceed) -> Any:
        shown = lightning_private.combined(self.loop).loaders
        lightning_private.set_loaders(self.loop, self.running)
        try:
            return proceed()
        finally:
            lightning_private.set_loaders(self.loop, shown)

    def _hide_new_shards(self) -> None:
        loaders, rank, world_size = self.running, self._rendezvous.rank, self._rendezvous.world_size
        if not any(map(source_of, lightning_private.combined(self.loop).loaders)):
            return
        self._shown = {}
        for position, loader in enumerate(loaders):
            if source := source_of(loader):
                shown = ShownLoader(loader, source, rank, world_size)
                loaders[position], self._shown[id(shown.loader)] = shown.loader, shown
        lightning_private.set_loaders(self.loop, loaders)

    @override
    def around_start_hooks(self, proceed: Proceed) -> None:
        proceed()
        digests = self.plan.listing.digests() if self.plan else {}
        for theirs in self._rendezvous.meet("the splitting of the loaders", digests):
            for name, _ in sorted(digests.items() ^ theirs.items()):
                raise RankSyncError(
                    f"The {name} yields different indices on different ranks, so splitting it would lose samples. If "
                    "each rank already has its own shard, pass `Trainer(use_distributed_sampler=False)`. Otherwise "
                    "seed its generator alike on every rank."
                )

    @override
    def around_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        self._had_batch = True
        return proceed(*args, **kwargs)

    @override
    def around_epoch_end(self, proceed: Proceed) -> Any:
        try:
            return proceed()
        except Exception as error:
            if not self._had_batch and not isinstance(error, RankSyncError):
                add_note(error, _NO_BATCH_NOTE)
            raise

    @override
    def around_end_hooks(self, proceed: Proceed) -> None:
        if self.trainer.state.fn == "fit":
            lightning_private.batch_counts(self.loop)[:] = self._nonzero_counts
        proceed()

    def _plan(self, counts: list[float], states: list[Any]) -> None:
        trainer, rendezvous = self.trainer, self._rendezvous
        loaders, mode = self.running, lightning_private.combined(self.loop).mode
        sources = list(map(source_of, loaders))
        for source in sources:
            if source:
                source.set_epoch(trainer.current_epoch)
        rules = Rules(
            rendezvous.rank,
            rendezvous.world_size,
            self._options.ordered,
            streams_are_shared=self._splits,
            limit=self.limit,
            apply_limit=partial(lightning_private.limited, self.loop, limit=self.limit),
            most_batches=trainer.num_sanity_val_steps if trainer.sanity_checking else math.inf,
        )
        # In `fit`, the generators are training's or are thrown away after the run.
        self.plan = Plan(sources, mode, rules, states, advance=trainer.state.fn != "fit")
        for position, (loader, source) in enumerate(zip(loaders, sources, strict=True)):
            if source and source.sets_its_own_length(loader) and not self._options.ordered:
                counts[position] = rules.apply_limit(len(loader))
            elif source:
                counts[position] = self.plan.counts[source]

    def _check_layout(self) -> None:
        asked = dict(self.trainer.distributed_sampler_kwargs or {})
        usual = {"num_replicas": self._rendezvous.world_size, "rank": self._rendezvous.rank, "drop_last": False}
        if any(asked.get(name, value) != value for name, value in usual.items()):
            raise ValueError(
                f"The strategy's `distributed_sampler_kwargs` are {asked}, but exact shards give each rank samples of "
                "its own and drop none. Pass `exact_sharding=False` to the strategy to use yours."
            )

    def _check_cycles(self, everyones: list[list[float]]) -> None:
        if lightning_private.combined(self.loop).mode == "max_size_cycle" and all(
            map(any, zip(*everyones, strict=True))
        ):
            for rank, counts in enumerate(everyones):
                if any(counts) and not all(counts):
                    raise RankSyncError(
                        f"Loader {counts.index(0)} of a `max_size_cycle` loader is empty on rank {rank}, which would "
                        "then skip its share of the others. Give every rank a batch of it, or use the mode `max_size`."
                    )
