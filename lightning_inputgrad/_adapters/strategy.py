"""``InputGradStrategyMixin``."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_inputgrad._adapters import loop
from lightning_inputgrad._adapters.coordinator import Coordinator
from lightning_inputgrad._adapters.options import STAGES, HasOptions, Inputs, Options, RankOptions
from lightning_inputgrad._adapters.participant import stage_of
from lightning_inputgrad._adapters.participants import participants
from lightning_inputgrad._adapters.scope import check_options
from lightning_inputgrad._core.mode import refuse_sharded


class InputGradStrategyMixin(HasOptions):
    """Adds to a strategy all that ``InputGradCallback`` does, plus exact distributed evaluation and clear failures.

    List it before the strategy.

    Args:
        inputs: As for ``InputGradCallback``.
        keep_trainable: As for ``InputGradCallback``.
        stages: As for ``InputGradCallback``.
        exact_sharding: Evaluate each sample once. ``False`` keeps Lightning's padding, for steps that call collectives.
        sync_timeout: How long a rank may make no progress before the others raise ``RankSyncError``.
        ordered: Evaluate the batches of one process, dealt out whole, and return its list from ``predict``.
        stop_at_shortest: End a training epoch on all ranks when the first one runs out of batches.
        find_unused_parameters: As for DDP. The default is ``True`` unless ``static_graph`` is set, because a loss made
            of derivatives leaves the last bias without a gradient.
        **kwargs: Passed on to the strategy.

    Example:
        >>> from pytorch_lightning import Trainer
        >>> from pytorch_lightning.strategies import DDPStrategy
        >>> class MyStrategy(InputGradStrategyMixin, DDPStrategy): ...
        >>> trainer = Trainer(accelerator="cpu", devices=2, strategy=MyStrategy(sync_timeout=timedelta(minutes=2)))
    """

    _coordinator: Coordinator | None = None
    # Strategies that were pickled before these options existed lack them.
    _ordered = _stop_at_shortest = False

    if TYPE_CHECKING:
        # Only a stand-in for whichever strategy follows in the MRO.
        def __getattr__(self, name: str) -> Any: ...

    def __init__(
        self,
        *args: Any,
        inputs: Inputs = None,
        keep_trainable: str | Sequence[str] = (),
        stages: str | Sequence[str] = STAGES,
        exact_sharding: bool = True,
        # Below the process group's 30 minutes, so that the error that names a rank comes first.
        sync_timeout: timedelta = timedelta(minutes=20),
        ordered: bool = False,
        stop_at_shortest: bool = False,
        # Named here, because `LightningCLI` would otherwise pass DDP's own default.
        find_unused_parameters: bool | None = None,
        **kwargs: Any,
    ) -> None:
        refuse_sharded(type(self))
        if not isinstance(sync_timeout, timedelta):
            raise TypeError(f"Expected `sync_timeout` such as `timedelta(minutes=5)`, but got {sync_timeout!r}.")
        if sync_timeout <= timedelta(0):
            raise ValueError(f"Expected `sync_timeout` to be positive, but got {sync_timeout!r}.")
        self._inputgrad_options = Options.parse(inputs, keep_trainable, stages)
        self._exact_sharding, self._sync_timeout = exact_sharding, sync_timeout
        self._ordered, self._stop_at_shortest = ordered, stop_at_shortest
        self._rank_options.check()
        if find_unused_parameters is not None:
            kwargs["find_unused_parameters"] = find_unused_parameters
        elif hasattr(type(self), "configure_ddp") and not kwargs.get("static_graph"):
            kwargs["find_unused_parameters"] = True
        super().__init__(*args, **kwargs)

    @property
    def _rank_options(self) -> RankOptions:
        return RankOptions(self._exact_sharding, self._ordered, self._stop_at_shortest)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        earlier = cls.__mro__[: cls.__mro__.index(InputGradStrategyMixin)]
        if any(base.__name__ == "Strategy" and not issubclass(base, InputGradStrategyMixin) for base in earlier):
            raise TypeError(
                f"`InputGradStrategyMixin` has no effect after the strategy. Write "
                f"`class {cls.__name__}(InputGradStrategyMixin, DDPStrategy)`."
            )

    def setup_environment(self) -> None:
        super().setup_environment()  # type: ignore[misc]
        # This early, so that a failure in any `setup` hook reaches the other ranks.
        trainer = self._inputgrad_trainer = self.lightning_module.trainer
        if dist.is_available() and dist.is_initialized() and (trainer.world_size > 1 or self._ordered):
            acts_in_evaluation = HasOptions.combined(trainer, stage_of(trainer)) is not None
            self._coordinator = Coordinator(trainer, self._sync_timeout, acts_in_evaluation)
        loop.attach(trainer, list(participants(trainer, self._coordinator, self._rank_options)))

    def setup(self, trainer: Any) -> None:  # the Trainer of either Lightning package
        super().setup(trainer)  # type: ignore[misc]
        check_options(trainer)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._coordinator is None or self._coordinator.admit("barrier", meets_in_training=True):
            super().barrier(*args, **kwargs)  # type: ignore[misc]

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self._coordinator is None or self._coordinator.admit("broadcast", meets_in_training=True):
            return super().broadcast(obj, src)  # type: ignore[misc]
        return obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._coordinator is None or self._coordinator.admit("reduce_boolean_decision", meets_in_training=True):
            return super().reduce_boolean_decision(decision, all)  # type: ignore[misc]
        return decision

    def reduce(self, tensor: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._admit_tensor("reduce", tensor, group)
        return super().reduce(tensor, group, *args, **kwargs)  # type: ignore[misc]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        self._admit_tensor("all_gather", tensor, group)
        return super().all_gather(tensor, group, sync_grads)  # type: ignore[misc]

    def _admit_tensor(self, kind: str, tensor: Any, group: Any) -> None:
        coordinator = self._coordinator
        if coordinator is not None and isinstance(tensor, Tensor) and dist.get_world_size(group) == self.world_size:
            details = f" of a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"
            # Training reduces each synced value, which is too often for a meeting.
            if not coordinator.admit(kind, kind == "all_gather", details):
                coordinator.rendezvous.raise_if_failed()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        def closure_with_mean_loss() -> Any:
            # DDP averages the gradients only. A line search on each rank's own loss would part the weights.
            loss = closure()
            if loss is None:
                return None
            own = loss.detach().clone() if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
            total = own.to(self.root_device)
            dist.all_reduce(total)
            return total / self.world_size

        # Of torch's own optimizers only L-BFGS reads the loss. Of the others we cannot know.
        may_read_loss = isinstance(optimizer, LBFGS) or not type(optimizer).__module__.startswith("torch.")
        chosen = closure_with_mean_loss if may_read_loss and self.world_size > 1 else closure
        return super().optimizer_step(optimizer, chosen, *args, **kwargs)  # type: ignore[misc]

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)  # type: ignore[misc]
        if self._coordinator is not None:
            self._coordinator.fail(exception)
        self._detach()

    def teardown(self) -> None:
        self._detach()
        super().teardown()  # type: ignore[misc]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_coordinator": None}  # type: ignore[dict-item]

    def _detach(self) -> None:
        coordinator, self._coordinator = self._coordinator, None
        if coordinator is not None:
            coordinator.rendezvous.close()
        if trainer := vars(self).pop("_inputgrad_trainer", None):
            loop.detach(trainer)
