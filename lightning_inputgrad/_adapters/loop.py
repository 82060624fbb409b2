"""The only place that patches Lightning's loops.

Hooks would not do: ``Tuner`` removes callbacks, an exception skips the end hooks, and no hook comes before all
callbacks. So for one Trainer call, each method below is patched once, on that Trainer's own objects. The patch calls
``around_<seam>(proceed, *args)`` of each participant that has one, the first in the list outermost.

    trainer_call              training or one evaluation, with all its hooks
      setup_training_data     requests the training loaders
        training_limits       their limits are known, and nothing was derived from them yet
      training_batch          fetches and trains one batch
      checkpoint              collects what a checkpoint holds
      run                     one evaluation
        setup_data            requests the loaders; `fit` also calls this between runs
          prepare_loader      gives one loader its distributed sampler
        reset                 starts the loaders
        start_hooks           `on_*_start` and `on_*_epoch_start`
        batch                 one batch with its hooks
          transfer            moves it to the device
          writer_indices      looks up its indices for prediction writers
          step                `validation_step`, `test_step` or `predict_step`
            log               `self.log`, which hooks call too
        store_logs            adds the values of a loader to the results
        epoch_end             all that follows the batches
          read_logs           `trainer.callback_metrics` and its kin
          close_logs          the epoch-end hooks have run
          end_hooks           `on_*_end`
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any
from weakref import WeakKeyDictionary

from pytorch_lightning import Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._adapters.options import STAGES
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import patched

Proceed = Callable[..., Any]

# Not kept on the callback or the strategy, which must stay picklable and may serve several Trainers.
_attached: WeakKeyDictionary[Trainer, ExitStack] = WeakKeyDictionary()


def stage_of(trainer: Trainer) -> str:
    """The evaluation stage of the current Trainer call."""
    return next((stage for stage in STAGES if trainer.state.fn == stage), "validate")


class Participant:
    """Has one job in the loops, for one Trainer call."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer: Any = trainer
        self.stage = stage_of(trainer)
        self.loop = lightning_private.evaluation_loop(trainer, self.stage)

    def ddp_wrapper(self) -> DistributedDataParallel | None:
        model = self.trainer.strategy.model
        return model if isinstance(model, DistributedDataParallel) else None


def attach(trainer: Trainer, participants: Sequence[Participant]) -> None:
    detach(trainer)
    stack = _attached[trainer] = ExitStack()
    for seam, (owner, method) in lightning_private.seams(trainer, stage_of(trainer)).items():
        wrappers = [wrapper for own in participants if (wrapper := getattr(own, f"around_{seam}", None))]
        if wrappers:
            chain = reduce(lambda proceed, wrapper: partial(wrapper, proceed), wrappers[::-1], getattr(owner, method))
            stack.enter_context(patched(owner, method, partial(_call, chain)))


def detach(trainer: Trainer) -> None:
    _attached.pop(trainer, ExitStack()).close()


def _call(chain: Proceed, _: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    return chain(*args, **kwargs)  # which ends in the original already
