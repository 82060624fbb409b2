"""The only place that patches Lightning's loops.

Hooks would not do: ``Tuner`` removes callbacks, an exception skips the end hooks, and no hook comes before all
callbacks. So for one Trainer call, each seam that ``Participant`` declares is patched once, on that Trainer's own
objects.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from pytorch_lightning import Trainer

from lightning_inputgrad._adapters.participant import Participant, Proceed, stage_of
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import patched

# Not kept on the callback or the strategy, which must stay picklable and may serve several Trainers.
_attached: WeakKeyDictionary[Trainer, ExitStack] = WeakKeyDictionary()


def attach(trainer: Trainer, participants: Sequence[Participant]) -> None:
    """Route each seam through the participants that override it, the first one outermost."""
    detach(trainer)
    stack = _attached[trainer] = ExitStack()
    for seam, (owner, method) in lightning_private.seams(trainer, stage_of(trainer)).items():
        declared = vars(Participant)[f"around_{seam}"]
        chain = original = getattr(owner, method)
        for participant in reversed(participants):
            wrapper = getattr(participant, declared.__name__)
            if wrapper.__func__ is not declared:
                chain = partial(wrapper, chain)
        if chain is not original:
            stack.enter_context(patched(owner, method, partial(_call, chain)))


def detach(trainer: Trainer) -> None:
    _attached.pop(trainer, ExitStack()).close()


def _call(chain: Proceed, _: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    return chain(*args, **kwargs)  # which ends in the original already
