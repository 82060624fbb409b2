"""``InputGradStrategyMixin``."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, cast

import torch.distributed as dist
from pytorch_lightning import LightningModule
from pytorch_lightning.strategies import ParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from lightning_inputgrad._adapters import loop
from lightning_inputgrad._adapters.collectives import CoordinatedCollectives
from lightning_inputgrad._adapters.coordinator import Coordinator
from lightning_inputgrad._adapters.launching import adapt_launcher
from lightning_inputgrad._adapters.options import STAGES, HasOptions, Inputs, Options, RankOptions, check_timeout
from lightning_inputgrad._adapters.participant import stage_of
from lightning_inputgrad._adapters.participants import participants
from lightning_inputgrad._adapters.scope import check_options
from lightning_inputgrad._core.mode import refuse_sharded
from lightning_inputgrad._ranks.mean_loss import may_read_loss, mean_loss
from lightning_inputgrad._utils.notes import add_note

_MARKED_TWICE = "Expected to mark a variable ready only once"
_MARKED_TWICE_NOTE = (
    "lightning_inputgrad's strategy has `find_unused_parameters=True` by default, under which DDP cannot follow "
    "reentrant checkpointing. Pass `find_unused_parameters=False` to the strategy, or checkpoint with "
    "`use_reentrant=False`."
)


class InputGradStrategyMixin(HasOptions, CoordinatedCollectives):
    """Adds to a strategy all that ``InputGradCallback`` does, plus exact distributed evaluation and clear failures.

    List it before the strategy.

    Args:
        inputs: As for ``InputGradCallback``.
        keep_trainable: As for ``InputGradCallback``.
        stages: As for ``InputGradCallback``.
        exact_sharding: Evaluate each sample once. ``False`` keeps Lightning's padding, for steps that call collectives.
        sync_timeout: How long a rank may make no progress in an evaluation before the others raise ``RankSyncError``.
            The default is nine tenths of the process group's ``timeout``.
        ordered: Evaluate the batches of one process, dealt out whole, and return its list from ``predict``.
        stop_at_shortest: End a training epoch on all ranks when the first one runs out of batches.
        find_unused_parameters: As for DDP. The default is ``True`` unless ``static_graph`` is set, because a loss made
            of derivatives leaves the last bias without a gradient.
        enable_grad: As for ``InputGradCallback``.
        **kwargs: Passed on to the strategy.

    Example:
        >>> from pytorch_lightning import Trainer
        >>> from pytorch_lightning.strategies import DDPStrategy
        >>> class MyStrategy(InputGradStrategyMixin, DDPStrategy): ...
        >>> trainer = Trainer(accelerator="cpu", devices=2, strategy=MyStrategy(sync_timeout=timedelta(minutes=2)))
    """

    # Strategies that were pickled before these options existed lack them.
    _ordered = _stop_at_shortest = False

    def __init__(
        self,
        *args: Any,
        inputs: Inputs = None,
        keep_trainable: str | Sequence[str] = (),
        stages: str | Sequence[str] = STAGES,
        exact_sharding: bool = True,
        sync_timeout: timedelta | None = None,
        ordered: bool = False,
        stop_at_shortest: bool = False,
        # Named here, because `LightningCLI` would otherwise pass DDP's own default.
        find_unused_parameters: bool | None = None,
        enable_grad: bool = True,
        **kwargs: Any,
    ) -> None:
        refuse_sharded(type(self))
        check_timeout(sync_timeout)
        self._inputgrad_options = Options.parse(inputs, keep_trainable, stages, enable_grad)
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

    def _configure_launcher(self) -> None:
        super()._configure_launcher()  # type: ignore[misc]
        adapt_launcher(self, self._ordered)

    def setup_environment(self) -> None:
        self._stock.setup_environment()
        # This early, so that a failure in any `setup` hook reaches the other ranks.
        trainer = self._inputgrad_trainer = cast("LightningModule", self._stock.lightning_module).trainer
        if dist.is_available() and dist.is_initialized() and (trainer.world_size > 1 or self._ordered):
            acts_in_evaluation = HasOptions.combined(trainer, stage_of(trainer)) is not None
            self._coordinator = Coordinator(trainer, self._sync_timeout, acts_in_evaluation)
        loop.attach(trainer, list(participants(trainer, self._coordinator, self._rank_options)))

    def setup(self, trainer: Any) -> None:  # the Trainer of either Lightning package
        self._stock.setup(trainer)
        check_options(trainer)

    def pre_backward(self, closure_loss: Tensor) -> None:
        if self._coordinator is not None:
            self._coordinator.rendezvous.position.backward_passes += 1
        self._stock.pre_backward(closure_loss)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        strategy = cast("ParallelStrategy", self)
        if may_read_loss(optimizer) and strategy.world_size > 1:
            closure = partial(mean_loss, closure, strategy.root_device)
        return self._stock.optimizer_step(optimizer, closure, *args, **kwargs)

    def on_exception(self, exception: BaseException) -> None:
        self._stock.on_exception(exception)
        if _MARKED_TWICE in str(exception) and getattr(self._stock.model, "find_unused_parameters", False):
            add_note(exception, _MARKED_TWICE_NOTE)
        if self._coordinator is not None:
            self._coordinator.fail(exception)
        self._detach()

    def teardown(self) -> None:
        self._detach()
        self._stock.teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_coordinator": None}  # type: ignore[dict-item]

    def _detach(self) -> None:
        coordinator, self._coordinator = self._coordinator, None
        if coordinator is not None:
            coordinator.rendezvous.close()
        if trainer := vars(self).pop("_inputgrad_trainer", None):
            loop.detach(trainer)
