"""Keeping the ranks in step through one Trainer call."""

import inspect
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice
from typing import Any

from pytorch_lightning import Trainer
from typing_extensions import override

from lightning_inputgrad._adapters.participant import Participant, Proceed
from lightning_inputgrad._ranks.rendezvous import Rendezvous
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import replaced
from lightning_inputgrad._utils.signals import is_handling_signal

# How many frames lie between `trainer.log_dir` and us at most. Subclasses of the strategy add some.
_DEEPEST_BROADCAST = 8


class Coordinator(Participant):
    """Puts a meeting before the strategy's collectives, and passes a failure on to every rank."""

    def __init__(self, trainer: Trainer, timeout: timedelta | None, guards_evaluation: bool) -> None:
        super().__init__(trainer)
        self.rendezvous = Rendezvous(timeout, trainer.strategy.root_device)
        self._guards_evaluation = guards_evaluation
        self._is_reporting = self._has_finished = False
        self._place = ""
        # How many training batches had run at the last meeting.
        self._batches_at_meeting = 0
        self._log_dir: str | None = None

    def admit(self, kind: str, details: str = "") -> bool:
        """Prepare for one of the strategy's collectives. Returns ``False`` if the others will not join it."""
        rendezvous, position = self.rendezvous, self.rendezvous.position
        purpose = f"`{kind}`{details}{self._place}"
        if rendezvous.has_stopped:  # `on_exception` hooks may save a checkpoint
            return rendezvous.all_stopped()
        if not self._needs_meeting(kind):
            rendezvous.note_call(purpose)
        elif is_handling_signal():
            # Each rank was interrupted somewhere else, and none needs to wait for rank 0's checkpoint.
            return kind != "barrier"
        else:
            self._batches_at_meeting = position.training_batches
            rendezvous.meet(purpose, patient=not position.in_evaluation)
        return True

    def _needs_meeting(self, kind: str) -> bool:
        position = self.rendezvous.position
        if position.in_evaluation or kind == "barrier":
            return True
        # A meeting in each training batch would slow it down. The watchdog frees a rank that waits there.
        if position.in_training_batch:
            return False
        # Each synced value is reduced by itself. Only the first could pair with another rank's surplus batch.
        return kind != "reduce" or position.training_batches > self._batches_at_meeting

    def is_asked_for_log_dir(self) -> bool:
        """Whether a broadcast in an evaluation comes from ``trainer.log_dir``, which a step may read on some ranks."""
        if not self.rendezvous.position.in_evaluation:
            return False
        callers = islice(traceback.walk_stack(inspect.currentframe()), _DEEPEST_BROADCAST)
        return any(
            frame.f_code.co_name == "log_dir" and frame.f_locals.get("self") is self.trainer for frame, _ in callers
        )

    def log_dir(self, local: str | None) -> str | None:
        """That of rank 0, as it was at the start of the evaluation."""
        return local if self.rendezvous.rank == 0 else self._log_dir

    def fail(self, error: BaseException) -> None:
        launcher = self.trainer.strategy.launcher

        def kill_children() -> None:
            # Lightning's subprocess launcher would leave a blocked child behind when its parent ends.
            if launcher is not None:
                launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))

        if not self._has_finished:
            self.rendezvous.report(error, kill_children)

    @override
    def around_trainer_call(self, proceed: Proceed) -> Any:
        with self._reporting():
            try:
                result = proceed()
            except SystemExit as leaving:
                # A rank may leave in `on_train_end`. Lightning's exception for SIGTERM is a subclass.
                if type(leaving) is SystemExit and not leaving.code:
                    self.rendezvous.position.is_leaving = not self.rendezvous.position.is_finishing
                    self._finish()
                raise
            self.rendezvous.position.is_finishing = True
            self._finish()
            return result

    @override
    def around_training_end(self, proceed: Proceed) -> None:
        # Tuner ends a training of its own in the middle of a call, so the next batch takes this back.
        self.rendezvous.position.is_finishing = True
        proceed()

    def _finish(self) -> None:
        self.rendezvous.meet("the end of the Trainer call", patient=True)
        self._has_finished = True

    @override
    def around_training_batch(self, proceed: Proceed, fetcher: Any) -> None:
        position = self.rendezvous.position
        position.training_batches += 1
        position.is_finishing = False
        self.rendezvous.advance()
        position.in_training_batch = True
        try:
            proceed(fetcher)
        finally:
            position.in_training_batch = False

    @override
    def around_run(self, proceed: Proceed) -> Any:
        with self._reporting(), replaced(self.rendezvous.position, "in_evaluation", self._guards_evaluation):
            if self._guards_evaluation:
                log_dir = self.trainer.log_dir if self.rendezvous.rank == 0 else None
                self._log_dir = self.rendezvous.meet("the start of the evaluation", log_dir, unhurried=True)[0]
            return proceed()

    @override
    def around_setup_data(self, proceed: Proceed) -> None:
        position = self.rendezvous.position
        if self._guards_evaluation and not position.in_evaluation:
            self.rendezvous.meet("the set-up of the evaluation", unhurried=True)
        with replaced(position, "in_evaluation", self._guards_evaluation):
            proceed()

    @override
    def around_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        self.rendezvous.advance()
        self._place = f" in batch {index} of loader {loader}"
        try:
            proceed(batch, index, loader, iterator)
        finally:  # `StopIteration` ends the batches, and the run goes on
            self._place = ""
        self.rendezvous.advance()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Report at once, because callbacks may run collectives in `on_exception`, which precedes the strategy's."""
        is_outermost = not self._is_reporting
        try:
            with replaced(self, "_is_reporting", True):
                yield
        except BaseException as error:
            if is_outermost and not lightning_private.is_tuner_exit(error):
                self.fail(error)
                self.rendezvous.raise_cause_of(error)
            raise
