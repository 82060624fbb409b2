"""``stop_at_shortest=True``: ending a training epoch on all ranks when the first one runs out of batches."""

import math
import warnings
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from typing_extensions import override

from lightning_inputgrad._adapters.participant import Participant, Proceed
from lightning_inputgrad._ranks.diagnosis import named
from lightning_inputgrad._ranks.rendezvous import RankSyncError, Rendezvous
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import replaced


class ShortestTraining(Participant):
    """Makes the loaders end together, so that Lightning derives all else as it would in one process."""

    def __init__(self, trainer: Trainer, rendezvous: Rendezvous) -> None:
        super().__init__(trainer)
        self._rendezvous = rendezvous
        self._is_new = self._has_warned = False

    @override
    def around_setup_training_data(self, proceed: Proceed) -> None:
        with replaced(self.trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True):
            proceed()
        if self._is_new:
            self._is_new, fit_loop = False, self.trainer.fit_loop
            loader = _CommonBatches(lightning_private.training_loader(fit_loop), self)
            has_batch = lightning_private.reroute_training_batches(fit_loop, loader)
            if lightning_private.has_looked_ahead(fit_loop) and not loader.agree(has_batch):
                lightning_private.drop_look_ahead(fit_loop)

    @override
    def around_training_limits(self, proceed: Proceed) -> None:
        # Now, because the validation interval and `estimated_stepping_batches` follow from the limits.
        proceed()
        self._is_new, fit_loop = True, self.trainer.fit_loop
        loader = lightning_private.training_loader(fit_loop)
        length = (min if lightning_private.combined(fit_loop).mode == "min_size" else max)(loader.limits)
        lengths = self._rendezvous.gather("the counting of training batches", length, patient=True)
        self.account_for([length > 0 for length in lengths], is_first=True)
        if min(lengths) < max(lengths) < math.inf:
            self._warn(f"The ranks have {lengths} training batches")
        loader.limits = [min(limit, *lengths) for limit in loader.limits]

    def exchange(self, has_batch: bool) -> list[bool]:
        flags = torch.zeros(self._rendezvous.world_size, dtype=torch.int32, device="cpu")
        flags[self._rendezvous.rank] = has_batch
        flags = flags.to(self.trainer.strategy.root_device)
        dist.all_reduce(flags)
        return list(map(bool, flags.tolist()))

    def account_for(self, has_batch: list[bool], is_first: bool) -> None:
        """Raise or warn if only some ranks have a batch."""
        if any(has_batch) and not all(has_batch):
            ranks = named(rank for rank, flag in enumerate(has_batch) if not flag)
            if is_first:
                raise RankSyncError(
                    f"There is no training batch on {ranks}, so `stop_at_shortest=True` would train on nothing. Give "
                    "every rank some data, or use fewer ranks."
                )
            self._warn(f"The training batches ran out first on {ranks}")

    def _warn(self, finding: str) -> None:
        if not self._has_warned and self._rendezvous.rank == 0:
            warnings.warn(f"{finding}, so `stop_at_shortest=True` drops the surplus of the other ranks.", stacklevel=2)
        self._has_warned = True


class _CommonBatches:
    """Stands in for the ``CombinedLoader`` of training, and yields a batch only if every rank has one."""

    def __init__(self, loader: Any, training: ShortestTraining) -> None:
        self._loader, self._training = loader, training
        # A loader that resumes from its own state may rightly have nothing left of its epoch.
        self._is_first = not (
            training.trainer.ckpt_path and any(hasattr(part, "state_dict") for part in loader.flattened)
        )
        self._has_ended = False

    def __iter__(self) -> "_CommonBatches":
        iter(self._loader)
        self._is_first, self._has_ended = True, False
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if not self._has_ended:
            item = next(self._loader, None)
            if self.agree(item is not None):
                return item
        raise StopIteration

    def agree(self, has_batch: bool) -> bool:
        everyones = self._training.exchange(has_batch)
        self._training.account_for(everyones, self._is_first)
        self._is_first, self._has_ended = False, not all(everyones)
        return not self._has_ended

    def reset(self) -> None:
        self._loader.reset()
