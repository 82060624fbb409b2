"""``InputGradStrategyMixin``."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import LBFGS, Optimizer

from lightning_inputgrad._adapters.coordinator import Coordinator
from lightning_inputgrad._adapters.options import STAGES, HasOptions, Inputs, Options
from lightning_inputgrad._adapters.scope import EvaluationScope
from lightning_inputgrad._core.mode import refuse_sharded


class InputGradStrategyMixin(HasOptions):
    """Adds to a strategy all that ``InputGradCallback`` does, plus exact distributed evaluation and clear failures.

    List it before the strategy. Under DDP, ``find_unused_parameters`` defaults to ``True`` unless ``static_graph`` is
    set, because a loss made of derivatives leaves the last bias without a gradient.

    Args:
        inputs: As for ``InputGradCallback``.
        keep_trainable: As for ``InputGradCallback``.
        stages: As for ``InputGradCallback``.
        exact_sharding: Evaluate each sample once. ``False`` keeps Lightning's padding, for steps that call collectives.
        sync_timeout: How long a rank may make no progress before the others raise ``RankSyncError``.
        **kwargs: Passed on to the strategy.

    Example:
        >>> from pytorch_lightning import Trainer
        >>> from pytorch_lightning.strategies import DDPStrategy
        >>> class MyStrategy(InputGradStrategyMixin, DDPStrategy): ...
        >>> trainer = Trainer(accelerator="cpu", devices=2, strategy=MyStrategy(sync_timeout=timedelta(minutes=2)))
    """

    _coordinator: Coordinator | None = None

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
        **kwargs: Any,
    ) -> None:
        refuse_sharded(type(self))
        if not isinstance(exact_sharding, bool):
            raise TypeError(f"Expected `exact_sharding` to be True or False, but got {exact_sharding!r}.")
        if not isinstance(sync_timeout, timedelta):
            raise TypeError(f"Expected `sync_timeout` such as `timedelta(minutes=5)`, but got {sync_timeout!r}.")
        if sync_timeout <= timedelta(0):
            raise ValueError(f"Expected `sync_timeout` to be positive, but got {sync_timeout!r}.")
        self._inputgrad_options = Options.parse(inputs, keep_trainable, stages)
        self._exact_sharding, self._sync_timeout = exact_sharding, sync_timeout
        if hasattr(type(self), "configure_ddp") and not kwargs.get("static_graph"):
            kwargs.setdefault("find_unused_parameters", True)
        super().__init__(*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        earlier = cls.__mro__[: cls.__mro__.index(InputGradStrategyMixin)]
        if any(base.__name__ == "Strategy" and not issubclass(base, InputGradStrategyMixin) for base in earlier):
            raise TypeError(
                f"`InputGradStrategyMixin` has no effect after the strategy. Write "
                f"`class {cls.__name__}(InputGradStrategyMixin, DDPStrategy)`."
            )

    def setup(self, trainer: Any) -> None:  # the Trainer of either Lightning package
        super().setup(trainer)  # type: ignore[misc]
        self._inputgrad_trainer = trainer
        if scope := EvaluationScope.of(trainer):
            scope.check()
            attached = scope.attach()
            if trainer.world_size > 1:
                self._coordinator = Coordinator(scope, self._exact_sharding, self._sync_timeout)
                self._coordinator.attach(attached)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        def closure_with_mean_loss() -> Any:
            # DDP averages the gradients only. A line search on each rank's own loss would part the weights.
            loss = closure()
            if loss is None:
                return None
            own = loss.detach().clone() if isinstance(loss, torch.Tensor) else torch.tensor(loss, dtype=torch.float64)
            total = own.to(self.root_device)
            torch.distributed.all_reduce(total)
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
        self._coordinator = None
        if trainer := vars(self).pop("_inputgrad_trainer", None):
            EvaluationScope.detach(trainer)
