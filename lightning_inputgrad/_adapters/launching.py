"""Ranks that are forked or spawned, as in a notebook."""

import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import Patch


def adapt_launcher(strategy: Any, ordered: bool) -> None:
    launcher = strategy.launcher
    if launcher is None:
        return
    if lightning_private.is_interactive(strategy) and not launcher.is_interactive_compatible:
        # Lightning's own error advises a strategy that lacks the plugin.
        raise lightning_private.misconfiguration(
            strategy,
            "In a notebook or another interactive session, the ranks must be forked. Pass "
            '`strategy=InputGradDDPStrategy(start_method="fork")` to the Trainer.',
        )
    if ordered and lightning_private.starts_fresh_workers(strategy):
        vars(launcher)["launch"] = Patch(launcher, "launch", _launch)


def _launch(launch: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if getattr(function, "__name__", "") != lightning_private.PREDICT_IN_WORKER:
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
