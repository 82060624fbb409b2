"""``InputGradStrategyMixin``: all that the callback does, for users who prefer to pass a strategy.

A strategy is set up earlier than a callback, and also wraps the launcher of spawned ranks.
"""

import pickle
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning_inputgrad._callback import attach
from lightning_inputgrad._evaluation.mode import refuse_sharded
from lightning_inputgrad._evaluation.seams import STAGES
from lightning_inputgrad._options import HasOptions, Inputs, options_of
from lightning_inputgrad._pickles import migrate_strategy
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import Patch


class InputGradStrategyMixin(HasOptions):
    """Adds ``InputGradCallback`` to a strategy. List it before the strategy.

    Unlike the callback, it also passes on a failure in ``DataModule.setup``, and returns ordered predictions from ranks
    that are spawned or forked.

    Args:
        inputs: As for ``InputGradCallback``.
        keep_trainable: As for ``InputGradCallback``.
        stages: As for ``InputGradCallback``.
        exact_sharding: As for ``InputGradCallback``.
        sync_timeout: As for ``InputGradCallback``.
        ordered: As for ``InputGradCallback``.
        stop_at_shortest: As for ``InputGradCallback``.
        find_unused_parameters: As for DDP. Unused parameters need no flag.
        enable_grad: As for ``InputGradCallback``.
        seed: As for ``InputGradCallback``.
        **kwargs: Passed on to the strategy.

    Examples:
        >>> from pytorch_lightning import Trainer
        >>> from pytorch_lightning.strategies import DDPStrategy
        >>> class MyStrategy(InputGradStrategyMixin, DDPStrategy): ...
        >>> trainer = Trainer(accelerator="cpu", devices=2, strategy=MyStrategy(sync_timeout=timedelta(minutes=2)))
    """

    def __init__(
        self,
        *args: Any,
        inputs: Inputs = None,
        keep_trainable: str | Sequence[str] = (),
        stages: str | Sequence[str] = STAGES,
        exact_sharding: bool | None = None,
        sync_timeout: timedelta | None = None,
        ordered: bool | None = None,
        stop_at_shortest: bool | None = None,
        # Named here, because `LightningCLI` would otherwise pass DDP's own default as if the user had given it.
        find_unused_parameters: bool | None = None,
        enable_grad: bool | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        refuse_sharded(type(self))
        self._set_options(
            inputs,
            keep_trainable,
            stages,
            enable_grad=enable_grad,
            seed=seed,
            ordered=ordered,
            exact_sharding=exact_sharding,
            stop_at_shortest=stop_at_shortest,
            sync_timeout=sync_timeout,
        )
        if find_unused_parameters is not None:
            kwargs["find_unused_parameters"] = find_unused_parameters
        super().__init__(*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        earlier = cls.__mro__[: cls.__mro__.index(InputGradStrategyMixin)]
        if any(base.__name__ == "Strategy" and not issubclass(base, InputGradStrategyMixin) for base in earlier):
            raise TypeError(
                f"`InputGradStrategyMixin` has no effect after the strategy. Write "
                f"`class {cls.__name__}(InputGradStrategyMixin, DDPStrategy)`."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_strategy(state))  # type: ignore[misc]

    def setup_environment(self: Any) -> None:
        super().setup_environment()  # type: ignore[misc]
        # This early, so that a failure in any `setup` hook reaches the other ranks.
        attach(self.lightning_module.trainer)

    def _configure_launcher(self: Any) -> None:
        super()._configure_launcher()  # type: ignore[misc]
        if self.launcher is None:
            return
        if lightning_private.is_interactive(self) and not self.launcher.is_interactive_compatible:
            # Lightning's own error advises a strategy that lacks the plugin.
            raise lightning_private.misconfiguration(
                self,
                "In a notebook or another interactive session, the ranks must be forked. Pass "
                '`strategy=InputGradDDPStrategy(start_method="fork")` to the Trainer.',
            )
        if lightning_private.starts_fresh_workers(self):
            vars(self.launcher)["launch"] = Patch.of(self.launcher, "launch", _launch)


def _launch(launch: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    is_prediction = getattr(function, "__name__", "") == lightning_private.PREDICT_IN_WORKER
    if not (is_prediction and options_of(function.__self__, "predict").ordered):
        return launch(function, *args, **kwargs)
    # In a file: the launcher reads its pipe only after the ranks have ended, so a long list would block them.
    with TemporaryDirectory() as folder:
        file = Path(folder, "predictions.pickle")
        launch(partial(_predict_to, file, function), *args, **kwargs)
        return pickle.loads(file.read_bytes())


def _predict_to(file: Path, predict: Any, *args: Any, **kwargs: Any) -> None:
    trainer = predict.__self__
    lightning_private.drop_launcher(trainer.strategy)
    predictions = predict(*args, **kwargs)
    if trainer.local_rank == 0:
        file.write_bytes(pickle.dumps(predictions))
