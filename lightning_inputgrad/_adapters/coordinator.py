"""Keeping the ranks in step through one Trainer call."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from pytorch_lightning import Trainer
from typing_extensions import override

from lightning_inputgrad._adapters.participant import Participant, Proceed
from lightning_inputgrad._ranks.rendezvous import Rendezvous
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import replaced
from lightning_inputgrad._utils.signals import is_handling_signal


class Coordinator(Participant):
    """Puts a meeting before the strategy's collectives, and passes a failure on to every rank."""

    def __init__(self, trainer: Trainer, timeout: timedelta, guards_evaluation: bool) -> None:
        super().__init__(trainer)
        self.rendezvous = Rendezvous(timeout, trainer.strategy.root_device)
        self._guards_evaluation = guards_evaluation
        self._is_reporting = self._has_finished = False
        self._place = ""

    def admit(self, kind: str, meets_in_training: bool, details: str = "") -> bool:
        """Prepare for one of the strategy's collectives. Returns ``False`` if the others will not join it."""
        rendezvous, position = self.rendezvous, self.rendezvous.position
        purpose = f"`{kind}`{details}{self._place}"
        if rendezvous.has_stopped:  # `on_exception` hooks may save a checkpoint
            return rendezvous.all_stopped()
        # A meeting in each training batch would slow it down. The watchdog frees a rank that waits there.
        if not position.in_evaluation and not (
            meets_in_training and (kind == "barrier" or not position.in_training_batch)
        ):
            rendezvous.note_call(purpose)
        elif is_handling_signal():
            # Each rank was interrupted somewhere else, and none needs to wait for rank 0's checkpoint.
            return kind != "barrier"
        else:
            rendezvous.meet(purpose, patient=not position.in_evaluation)
        return True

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
                    self._finish()
                raise
            self._finish()
            return result

    def _finish(self) -> None:
        self.rendezvous.meet("the end of the Trainer call", patient=True)
        self._has_finished = True

    @override
    def around_training_batch(self, proceed: Proceed, fetcher: Any) -> None:
        position = self.rendezvous.position
        position.training_batches += 1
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
                self.rendezvous.meet("the start of the evaluation")
            return proceed()

    @override
    def around_setup_data(self, proceed: Proceed) -> None:
        with replaced(self.rendezvous.position, "in_evaluation", self._guards_evaluation):
            proceed()

    @override
    def around_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        self.rendezvous.advance()
        self._place = f" in batch {index} of loader {loader}"
        proceed(batch, index, loader, iterator)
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
