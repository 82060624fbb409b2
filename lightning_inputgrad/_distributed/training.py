"""Keeps the ranks in step during training, where PINNs and force fields tend to part them.

A loss of derivatives leaves parameters unused, a line search reads each rank's own loss, and a timed validation goes by
each rank's own clock. On request, epochs of different lengths also end together.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_inputgrad._distributed.failures.diagnosis import named
from lightning_inputgrad._distributed.failures.rank_sync import RankSync, RankSyncError, SingleRank
from lightning_inputgrad._distributed.unused_parameters import UnusedParameters
from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import replaced


class Training(Participant):
    """Makes the ranks take the steps that one process would."""

    def __init__(self, trainer: Trainer, sync: RankSync | SingleRank) -> None:
        super().__init__(trainer)
        self._sync = sync
        self._unused: UnusedParameters | None = None

    def close(self) -> None:
        if self._unused is not None:
            self._unused.close()

    def around_configure_ddp(self, proceed: Proceed) -> None:
        proceed()
        wrapper = self.ddp_wrapper()
        is_users_choice = lightning_private.was_given_to_ddp(self.trainer.strategy, "find_unused_parameters")
        if wrapper is not None and not (is_users_choice or wrapper.find_unused_parameters or wrapper.static_graph):
            self._unused = UnusedParameters(wrapper, self._sync)

    def around_training_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        if self._unused is None:
            return proceed(*args, **kwargs)
        self._unused.end()
        output = proceed(*args, **kwargs)
        if self.trainer.lightning_module.automatic_optimization:
            self._unused.begin()
        return output

    def around_backward(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        if self._unused is None or self.ddp_wrapper() is None:  # an evaluation hides the wrapper
            return proceed(*args, **kwargs)
        if not self.trainer.lightning_module.automatic_optimization:  # `manual_backward` prepares DDP each time
            self._unused.begin()
        return self._unused.run_backward(partial(proceed, *args, **kwargs))

    def around_optimizer_step(
        self, proceed: Proceed, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        # Of torch's own optimizers only L-BFGS reads the loss. Of the others we cannot know.
        may_read_loss = isinstance(optimizer, LBFGS) or not type(optimizer).__module__.startswith("torch.")
        if may_read_loss and self.trainer.training and self._sync.world_size > 1:
            shared = _SharedLoss(closure, self.trainer.strategy.root_device, isinstance(optimizer, LBFGS))
            result = shared.own_value(proceed(optimizer, shared, *args, **kwargs))
        else:
            result = proceed(optimizer, closure, *args, **kwargs)
        if self._unused is not None:
            self._unused.end()
        return result

    def around_batch_trained(self, proceed: Proceed) -> None:
        if self._unused is not None:
            self._unused.end()
        proceed()

    def around_validation_due(self, proceed: Proceed, fetcher: Any) -> bool:
        """If ``val_check_interval`` is a time, each rank would go by its own clock."""
        is_due = proceed(fetcher)
        if self._sync.world_size == 1 or not lightning_private.validates_by_the_clock(self.trainer):
            return is_due
        votes = torch.tensor(int(is_due), device=self.trainer.strategy.root_device)
        dist.all_reduce(votes)
        return bool(votes)


class _SharedLoss:
    """A closure that gives the optimizer the mean loss of all ranks, and leaves any other result alone.

    DDP averages only the gradients. A line search on each rank's own loss would part the weights.
    """

    def __init__(self, closure: Callable[[], Any], device: torch.device, is_known_to_be_loss: bool) -> None:
        self._closure = closure
        self._device = device
        self._is_known_to_be_loss = is_known_to_be_loss
        # Each mean that was handed out, with the loss that it stands for.
        self._losses: list[tuple[Tensor | float, Any]] = []

    def __call__(self) -> Any:
        loss = self._closure()
        is_scalar_tensor = isinstance(loss, Tensor) and loss.ndim == 0 and loss.is_floating_point()
        is_scalar = is_scalar_tensor or isinstance(loss, float)
        if loss is None or not (is_scalar or self._is_known_to_be_loss):
            return loss
        local = loss.detach() if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
        total = local.to(self._device, copy=True)
        dist.all_reduce(total)
        mean: Any = (total / dist.get_world_size()).to(local.device)
        if not isinstance(loss, Tensor):
            mean = mean.item()
        elif loss.requires_grad:  # some optimizers differentiate it themselves
            with torch.enable_grad():
                mean = mean + (loss - local).nan_to_num(0.0)
        self._losses.append((mean, loss))
        return mean

    def own_value(self, result: Any) -> Any:
        """``optimizer.step`` returns what the closure gave, and the program must get its own value back."""
        return next((loss for mean, loss in self._losses if mean is result), result)


class ShortestTraining(Participant):
    """``stop_at_shortest=True``: the loaders end together, and Lightning derives all else as in one process."""

    def __init__(self, trainer: Trainer, sync: RankSync) -> None:
        super().__init__(trainer)
        self._sync = sync
        self._is_new = self._has_warned = False

    def around_setup_training_data(self, proceed: Proceed) -> None:
        with replaced(self.trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True):
            proceed()
        if self._is_new:
            self._is_new = False
            fit_loop = self.trainer.fit_loop
            loader = _CommonBatches(lightning_private.training_loader(fit_loop), self)
            has_batch = lightning_private.reroute_training_batches(fit_loop, loader)
            if lightning_private.has_looked_ahead(fit_loop) and not loader.agree(has_batch):
                lightning_private.drop_look_ahead(fit_loop)

    def around_training_limits(self, proceed: Proceed) -> None:
        # Now, because the validation interval and `estimated_stepping_batches` follow from the limits.
        proceed()
        self._is_new = True
        fit_loop = self.trainer.fit_loop
        loader = lightning_private.training_loader(fit_loop)
        length = (min if lightning_private.combined(fit_loop).mode == "min_size" else max)(loader.limits)
        lengths = self._sync.gather("the counting of training batches", length)
        self.account_for([length > 0 for length in lengths], is_first=True)
        if min(lengths) < max(lengths) < math.inf:
            self._warn(f"The ranks have {lengths} training batches")
        loader.limits = [min(limit, *lengths) for limit in loader.limits]

    def exchange(self, has_batch: bool) -> list[bool]:
        flags = torch.zeros(self._sync.world_size, dtype=torch.int32, device="cpu")
        flags[self._sync.rank] = has_batch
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
        if not self._has_warned and self._sync.rank == 0:
            warnings.warn(f"{finding}, so `stop_at_shortest=True` drops the surplus of the other ranks.", stacklevel=2)
        self._has_warned = True


class _CommonBatches:
    """Stands in for the ``CombinedLoader`` of training, and yields a batch only if every rank has one."""

    def __init__(self, loader: Any, training: ShortestTraining) -> None:
        self._loader = loader
        self._training = training
        # A loader that resumes from its own state may rightly have nothing left of its epoch.
        resumes = training.trainer.ckpt_path and any(hasattr(part, "state_dict") for part in loader.flattened)
        self._is_first = not resumes
        self._has_ended = False

    def __iter__(self) -> "_CommonBatches":
        iter(self._loader)
        self._is_first = True
        self._has_ended = False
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
        by_rank = self._training.exchange(has_batch)
        self._training.account_for(by_rank, self._is_first)
        self._is_first = False
        self._has_ended = not all(by_rank)
        return not self._has_ended

    def reset(self) -> None:
        self._loader.reset()
