"""Keeps the ranks' random generators in step across uneven shards.

Programs rely on equally seeded ranks drawing the same numbers, for example to drop the same layers in training.
Lightning's padding preserves that, and exact shards do not: a rank with fewer samples draws less. Rank 0 always has the
longest shard, so it ends each loader exactly as it would with padding. The other ranks then take over its state, for
each generator that was in step with rank 0's before their last batch.
"""

from typing import Any, NamedTuple

import torch
from pytorch_lightning import Trainer

from lightning_inputgrad._distributed.failures.rank_sync import RankSync
from lightning_inputgrad._distributed.run import Run
from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._utils.seeding import own_generators


class _GeneratorReport(NamedTuple):
    # The generators' states before the shards began to differ, and now. Only rank 0 sends the second.
    before: list[Any]
    now: list[Any]
    # Torch's seed after the last batch that all ranks have. It shows if that batch has seeded the ranks apart.
    seed: int | None
    # False if this rank has learnt of the loader's end only from a batch of the next one.
    is_on_time: bool


class GeneratorsInStep(Participant):
    """``Merging`` calls this after each batch and each loader. It does nothing on even shards."""

    def __init__(self, trainer: Trainer, sync: RankSync, run: Run) -> None:
        super().__init__(trainer)
        self._sync = sync
        self._run = run
        self._before: list[Any] = []
        self._seed: int | None = None
        # An earlier loader has parted the generators, and they could not be brought together yet.
        self._are_apart = False

    def around_validation_start(self, proceed: Proceed) -> None:
        proceed()
        self._are_apart = False
        if self._run.is_uneven:
            self._note_states()

    def after_batch(self, loader: int, batches: int) -> None:
        split = self._run.splits[loader]
        if not split.is_uneven or self._are_apart:
            return
        if batches == split.common_batches - 1:
            self._note_states()
        elif batches == split.common_batches:
            self._seed = torch.initial_seed()

    def after_loader(self, loader: int, is_on_time: bool) -> None:
        """All ranks must call this right after they have met."""
        if not (self._run.splits[loader].is_uneven or self._are_apart):
            return
        own = _GeneratorReport(self._before, self._states() if self._sync.rank == 0 else [], self._seed, is_on_time)
        reports = self._sync.exchange(own)
        # A late rank has drawn for the next loader already, and must not be set back to before that.
        self._are_apart = not all(report.is_on_time for report in reports)
        if self._are_apart:
            return
        first = reports[0]
        if self._sync.rank and own.seed in (None, first.seed):
            generators = own_generators(self.trainer.strategy.root_device)
            for generator, ours, theirs, state in zip(generators, own.before, first.before, first.now, strict=True):
                if ours == theirs:
                    generator.set_state(state)
        self._note_states()

    def _note_states(self) -> None:
        self._before = self._states()
        self._seed = None

    def _states(self) -> list[Any]:
        return [generator.get_state() for generator in own_generators(self.trainer.strategy.root_device)]
