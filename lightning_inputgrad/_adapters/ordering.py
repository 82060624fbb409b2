"""``ordered=True``: giving each batch the number that it has in one process."""

from contextlib import ExitStack
from typing import Any

from pytorch_lightning import Trainer
from typing_extensions import override

from lightning_inputgrad._adapters.loaders import Loaders
from lightning_inputgrad._adapters.participant import Participant, Proceed
from lightning_inputgrad._ranks.fingerprints import fingerprint
from lightning_inputgrad._ranks.gathering import ordered_batches
from lightning_inputgrad._ranks.plan import Numbering
from lightning_inputgrad._ranks.rendezvous import RankSyncError, Rendezvous
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import patched

# For each stream that all ranks read: its first batch, and how many it has had.
Readings = dict[int, tuple[bytes, int]]


class Ordering(Participant):
    """Batch ``i`` runs on rank ``i % world_size``."""

    def __init__(self, trainer: Trainer, rendezvous: Rendezvous, loaders: Loaders) -> None:
        super().__init__(trainer)
        self._rendezvous, self._loaders = rendezvous, loaders
        self._readings: Readings = {}
        self._has_compared = self._has_stopped_early = False
        self._index_in_loader = self._shown_index = 0

    @override
    def around_run(self, proceed: Proceed) -> Any:
        self._readings, self._has_compared, self._has_stopped_early = {}, False, False
        with ExitStack() as stack:
            if bar := self.trainer.progress_bar_callback:
                hook = f"on_{'validation' if self.stage == 'validate' else self.stage}_batch_end"
                stack.enter_context(patched(bar, hook, self._show_progress))
            return proceed()

    @override
    def around_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        if iterator is not None:
            raise ValueError(
                "`ordered=True` cannot deal out batches that a step takes from `dataloader_iter` itself. Let the step "
                "take a batch, or remove the option."
            )
        assert self._loaders.plan is not None
        numbering, rank, world_size = (
            self._loaders.plan.numbering[loader],
            self._rendezvous.rank,
            self._rendezvous.world_size,
        )
        if numbering is Numbering.SHARED:
            self._readings[loader] = (self._readings[loader][0] if index else fingerprint(batch)), index + 1
        self._compare_first_batches()
        number = index if numbering is Numbering.SHARED else index * world_size + rank
        limit = self._loaders.limit
        if number % world_size != rank or (isinstance(limit, int) and number >= limit):
            return
        self._index_in_loader = self._shown_index = index
        if numbering is not Numbering.SPLIT:
            # Only rank 0 draws the bar, so each of its batches stands for a whole round.
            counts = self.loop.max_batches
            total = counts[loader] if lightning_private.combined(self.loop).mode == "sequential" else max(counts)
            self._shown_index = min(number + world_size, total) - 1
        try:
            proceed(batch, number, loader, iterator)
        except StopIteration:
            self._has_stopped_early = True
            raise
        ordered_batches.append((loader, number))

    @override
    def around_writer_indices(self, proceed: Proceed, index: int, loader: int) -> Any:
        return proceed(self._index_in_loader, loader)

    @override
    def around_epoch_end(self, proceed: Proceed) -> Any:
        self._compare_first_batches()
        return proceed()

    def compare_whole_streams(self) -> None:
        self._compare("the end of the streams", only_common=False)

    def _show_progress(
        self, hook: Proceed, trainer: Any, module: Any, output: Any, batch: Any, _: int, *rest: int
    ) -> None:
        hook(trainer, module, output, batch, self._shown_index, *rest)

    def _compare_first_batches(self) -> None:
        if not self._has_compared:
            self._has_compared = True
            self._compare("the first batch", only_common=True)

    def _compare(self, purpose: str, only_common: bool) -> None:
        everyones, stops = zip(*self._rendezvous.meet(purpose, (self._readings, self._has_stopped_early)), strict=True)
        if any(stops):  # a step has ended the loop on its rank, so the lengths tell nothing
            return
        for loader in sorted(set().union(*everyones)):
            if len({readings.get(loader) for readings in everyones if loader in readings or not only_common}) > 1:
                raise RankSyncError(
                    f"Loader {loader} is a stream that differs between the ranks, so `ordered=True` cannot deal out "
                    "its batches. If each rank already reads its own share, pass "
                    "`Trainer(use_distributed_sampler=False)`. Otherwise make it the same on every rank."
                )
