"""Follows one Trainer call on this rank, so that a failure or a SIGTERM on any rank ends them all.

It is the outermost participant, so every error passes through it. ``failures/watchdog.py`` shows what happens then.
"""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer

from lightning_inputgrad._distributed.failures.diagnosis import Failure
from lightning_inputgrad._distributed.failures.rank_sync import RankSync, RankSyncError
from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import overridden, patched, replaced

_log = logging.getLogger("lightning_inputgrad")


class Coordinator(Participant):
    """Notes this rank's progress, meets at the start of an evaluation and the end of the call, and reports errors."""

    def __init__(self, trainer: Trainer, timeout: timedelta | None, guards_evaluation: bool) -> None:
        super().__init__(trainer)
        self.sync = RankSync.open(None if timeout is None else timeout.total_seconds(), trainer.strategy.root_device)
        self._position = self.sync.position
        self._guards_evaluation = guards_evaluation
        self._is_reporting = self._has_finished = self._has_sigterm = False

    def close(self) -> None:
        self.sync.close()

    def around_trainer_call(self, proceed: Proceed) -> Any:
        with self._reporting():
            try:
                result = proceed()
            except SystemExit as leaving:
                # A rank may leave in `on_train_end`. Lightning's exception for SIGTERM is a subclass.
                if type(leaving) is SystemExit and not leaving.code:
                    self._finish()
                raise
            self._position.is_finishing = True
            self._raise_if_terminated()
            self._finish()
            return result

    def _finish(self) -> None:
        if not self._position.is_finishing:
            store = self.sync.store
            store.ask(partial(store.write, {"leaving": str(self.sync.rank).encode()}), self.sync.limit())
        self._position.in_last_meeting = True
        self.sync.meet("the end of the Trainer call")
        self._has_finished = True

    # --- Training ---

    def around_train_batch(self, proceed: Proceed, fetcher: Any) -> None:
        position = self._position
        position.training_batches += 1
        position.is_finishing = False
        self.sync.advance()
        position.in_training_batch = True
        try:
            proceed(fetcher)
        finally:
            position.in_training_batch = False

    def around_backward(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        self._position.backward_passes += 1
        return proceed(*args, **kwargs)

    def around_train_end(self, proceed: Proceed) -> None:
        # Tuner ends a training of its own in the middle of a call, so the next batch takes this back.
        self._position.is_finishing = True
        proceed()

    # --- Evaluation ---

    def around_run(self, proceed: Proceed) -> Any:
        if not self._guards_evaluation:
            return proceed()
        with self._reporting():
            self._raise_if_terminated()
            log_dir = self.sync.gather("the start of the evaluation", self._own_log_dir())[0]
            with replaced(self._position, "in_evaluation", True), self._answering_log_dir(log_dir):
                return proceed()

    def _own_log_dir(self) -> str | None:
        with patched(self.trainer.strategy, "broadcast", lambda _, path: path):
            return self.trainer.log_dir if self.sync.rank == 0 else None

    def _answering_log_dir(self, log_dir: str | None) -> Any:
        """``trainer.log_dir`` is a broadcast, and a step may read it on some ranks only."""
        kind = type(self.trainer)
        stock = kind.log_dir.fget
        answer = property(lambda trainer: log_dir if trainer is self.trainer else stock(trainer))
        return overridden((kind, "log_dir", answer))

    def around_validation_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        self.sync.advance()
        proceed(batch, index, loader, iterator)
        self._raise_if_terminated()
        self.sync.advance()

    # --- SIGTERM ---

    def around_sigterm(self, proceed: Proceed, number: int, frame: Any) -> None:
        """Lightning's own handler broadcasts, which pairs with whatever collective the other ranks are in."""
        _log.info("[rank: %d] Received SIGTERM.", self.sync.rank)
        if not self._has_sigterm and self.trainer.strategy.launcher is not None:
            self.trainer.strategy.launcher.kill(number)
        self._has_sigterm = True

    def around_sigterm_broadcast(self, proceed: Proceed) -> None:
        """It passes on only the signal of rank 0. Ours takes its place, later in the batch."""

    def around_batch_trained(self, proceed: Proceed) -> None:
        """All ranks learn of a signal at once, before the hooks that may save a checkpoint because of it."""
        proceed()
        is_terminated = self._has_sigterm
        # Older versions do not wait for the device in each batch. There the others learn of it as of a failure.
        if lightning_private.broadcasts_sigterm(self.trainer):
            signals = torch.tensor(int(is_terminated), device=self.trainer.strategy.root_device)
            dist.all_reduce(signals)
            is_terminated = bool(signals)
        if is_terminated:
            lightning_private.mark_sigterm(self.trainer)

    def _raise_if_terminated(self) -> None:
        if self._has_sigterm or self.trainer.received_sigterm:
            lightning_private.mark_sigterm(self.trainer)
            raise lightning_private.sigterm_exception(self.trainer)

    # --- Failures ---

    def around_exception(self, proceed: Proceed, error: BaseException) -> None:
        proceed(error)
        self._report(error)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Report at once, because callbacks may run collectives in `on_exception`, which precedes the strategy's."""
        is_outermost = not self._is_reporting
        try:
            with replaced(self, "_is_reporting", True):
                yield
        except BaseException as error:
            if is_outermost and not lightning_private.is_tuner_exit(error):
                self._report(error)
                self._raise_cause_of(error)
                self._set_exit_code(error)
            raise

    def _set_exit_code(self, error: BaseException) -> BaseException:
        """Lightning's parent process waits for ever for the results of forked ranks that all exit with code 0.

        Only the first rank gets another code, because the parent then stops the others, and that one writes the files.
        """
        is_first_worker = lightning_private.is_fresh_worker(self.trainer.strategy) and self.trainer.local_rank == 0
        if is_first_worker and isinstance(error, SystemExit) and not error.code:
            error.code = 128 + signal.SIGTERM
        return error

    def _report(self, error: BaseException) -> None:
        if self._has_finished:
            return
        rank = self.sync.rank
        launcher = self.trainer.strategy.launcher
        if isinstance(error, lightning_private.sigterm_exception(self.trainer)):
            failure = Failure(f"Rank {rank} is ending because of SIGTERM.", is_sigterm=True)
        elif isinstance(error, RankSyncError):
            failure = self.sync.watchdog.failure or Failure(str(error))
        else:
            failure = Failure.of(error, rank)

        def kill_children() -> None:
            # Lightning's subprocess launcher would leave a blocked child behind when its parent ends.
            if launcher is not None:
                launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))

        self.sync.report(failure, kill_children)

    def _raise_cause_of(self, error: BaseException) -> None:
        failure = self.sync.watchdog.failure
        was_cut_short = self.sync.was_cut_short(error)
        if failure is not None and failure.is_sigterm and (was_cut_short or isinstance(error, RankSyncError)):
            lightning_private.mark_sigterm(self.trainer)
            raise self._set_exit_code(lightning_private.sigterm_exception(self.trainer)()) from None
        if was_cut_short:
            self.sync.raise_if_failed()
