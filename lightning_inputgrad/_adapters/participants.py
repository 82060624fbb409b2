"""Who takes part in a Trainer call, and in which order."""

from collections.abc import Iterator

from pytorch_lightning import Trainer

from lightning_inputgrad._adapters.buffers import SharedBuffers
from lightning_inputgrad._adapters.clock import CommonClock
from lightning_inputgrad._adapters.coordinator import Coordinator
from lightning_inputgrad._adapters.loaders import Loaders
from lightning_inputgrad._adapters.logged_values import LoggedValues
from lightning_inputgrad._adapters.options import HasOptions, RankOptions
from lightning_inputgrad._adapters.ordering import Ordering
from lightning_inputgrad._adapters.participant import Participant, stage_of
from lightning_inputgrad._adapters.predictions import Predictions
from lightning_inputgrad._adapters.random_numbers import RandomNumbers
from lightning_inputgrad._adapters.scope import Scope
from lightning_inputgrad._adapters.split_checks import SplitChecks
from lightning_inputgrad._adapters.summary import Summary
from lightning_inputgrad._adapters.synced_metrics import SyncedMetrics
from lightning_inputgrad._adapters.training import ShortestTraining
from lightning_inputgrad._upstream import lightning_private

_DEFAULTS = RankOptions()


def participants(
    trainer: Trainer, coordinator: Coordinator | None = None, ranks: RankOptions = _DEFAULTS
) -> Iterator[Participant]:
    """From the outermost to the innermost. Only the strategy on several ranks has a ``coordinator``."""
    stage, is_fitting = stage_of(trainer), trainer.state.fn == "fit"
    # First, so that it learns of every failure.
    if coordinator is not None:
        yield coordinator
        if is_fitting and ranks.stop_at_shortest:
            yield ShortestTraining(trainer, coordinator.rendezvous)
    options = HasOptions.combined(trainer, stage)
    if is_fitting:
        yield Summary(trainer)
        if trainer.world_size > 1 and lightning_private.validates_by_the_clock(trainer):
            yield CommonClock(trainer)
    if options is None:
        return
    # Before the loaders, which draw from it.
    if is_fitting:
        yield RandomNumbers(trainer)
    if coordinator is not None:
        rendezvous = coordinator.rendezvous
        yield (loaders := Loaders(trainer, rendezvous, ranks))
        # Before all that must not see the batches of other ranks.
        ordering = Ordering(trainer, rendezvous, loaders) if ranks.ordered else None
        if ordering is not None:
            yield ordering
        metrics = SyncedMetrics(trainer, rendezvous)
        # Logged values are merged before the metrics forget their results.
        if stage != "predict":
            yield LoggedValues(trainer, rendezvous, metrics)
        # After the logged values, which first catch up on the meetings of loaders that this rank had no batch of.
        yield SplitChecks(trainer, rendezvous, loaders, ordering)
        yield metrics
    if stage == "predict":
        yield Predictions(trainer, gathers=coordinator is not None and ranks.ordered)
    # Before the scope, which hides the DDP wrapper.
    if trainer.world_size > 1:
        yield SharedBuffers(trainer)
    # Last, so that only the user's code runs in the changed state.
    yield Scope(trainer, options)
