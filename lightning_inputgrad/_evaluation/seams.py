"""Wraps methods of a Trainer's own loops and strategy for the length of one call.

Ordinary callback hooks would not do: ``Tuner`` removes callbacks, an exception skips the end hooks, and no hook comes
before those of all other callbacks. A *seam* is a method that we wrap, such as the one that runs a validation step.
``lightning_private.seams`` lists them, each under the name of the hook that it calls or of Lightning's own method.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from pytorch_lightning import Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import patched
from lightning_inputgrad._utils.signals import close_whole, uninterrupted

STAGES = ("validate", "test", "predict")
# Runs the participants further in, and then Lightning's own method.
Proceed = Callable[..., Any]

# Not kept on the callback or the strategy, which must stay picklable and may serve several Trainers.
_attached: WeakKeyDictionary[Trainer, ExitStack] = WeakKeyDictionary()


def stage_of(trainer: Trainer) -> str:
    """The evaluation stage of the current Trainer call."""
    return next((stage for stage in STAGES if trainer.state.fn == stage), "validate")


class Participant:
    """Does one job in one Trainer call. Its method ``around_<seam>(proceed, ...)`` runs in place of that seam.

    The seams with "validation" in their name serve a test and a prediction too.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer: Any = trainer
        self.stage = stage_of(trainer)
        self.loop = lightning_private.evaluation_loop(trainer, self.stage)

    def ddp_wrapper(self) -> DistributedDataParallel | None:
        model = self.trainer.strategy.model
        return model if isinstance(model, DistributedDataParallel) else None

    def close(self) -> None:
        """The Trainer call has ended, whichever way it went."""


def attach(trainer: Trainer, participants: Sequence[Participant]) -> None:
    """Route each seam through the participants that wrap it, the first one outermost, until the call ends."""

    def around_teardown(proceed: Proceed) -> None:
        detach(trainer)
        proceed()

    with uninterrupted():
        stack = _attached[trainer] = ExitStack()
        for participant in participants:
            stack.callback(participant.close)
        for seam, (owner, method) in lightning_private.seams(trainer, stage_of(trainer)).items():
            name = f"around_{seam}"
            wrappers = [getattr(participant, name) for participant in participants if hasattr(participant, name)]
            if seam == "teardown":
                wrappers.append(around_teardown)
            if wrappers:
                stack.enter_context(patched(owner, method, *wrappers))


def detach(trainer: Trainer) -> None:
    if trainer in _attached:
        close_whole(_attached[trainer])
        del _attached[trainer]
