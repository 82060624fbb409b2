"""``PlotCallback`` brings the figures of ``ResidualMap`` and ``Parity`` to the loggers."""

import posixpath
from typing import Any
from urllib.parse import quote

from fsspec.core import url_to_fs  # type: ignore[import-untyped]
from pytorch_lightning import LightningModule, Trainer
from torchmetrics import MetricCollection

from lightning_inputgrad._upstream import torchmetrics_private
from lightning_inputgrad._upstream.packages import AnyCallback
from lightning_inputgrad.metrics import Parity, ResidualMap
from lightning_inputgrad.metrics._drawing import new_figure


class PlotCallback(AnyCallback):
    """After a validation or a test, plots and resets each ``ResidualMap`` and ``Parity`` that it has updated.

    A figure has the name of its metric's attribute as its title, and shows the data of all ranks. It goes to
    TensorBoard, Weights & Biases and MLflow. Without one of those, it becomes a PNG file in ``plots/`` under
    ``trainer.log_dir``. It needs matplotlib.

    Args:
        every_n_epochs: How often to plot during ``fit``.

    Examples:
        >>> trainer = Trainer(callbacks=[PlotCallback(every_n_epochs=10)])
    """

    def __init__(self, every_n_epochs: int = 1) -> None:
        super().__init__()
        if isinstance(every_n_epochs, bool) or not isinstance(every_n_epochs, int) or every_n_epochs < 1:
            raise ValueError(f"Expected `every_n_epochs` to be a positive integer, but got {every_n_epochs!r}.")
        new_figure()  # if matplotlib is missing, say so now
        self.every_n_epochs = every_n_epochs
        # By name: the figures of this evaluation, each metric's updates when we last looked, and those that grew.
        self._figures: dict[str, Any] = {}
        self._updates: dict[str, Any] = {}
        self._updated: set[str] = set()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._figures = {}
        self._updates = {name: _state_of(metric) for name, metric in _plotted(pl_module).items()}
        self._updated = set()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The model's own hook comes next, and may reset the metrics.
        self._draw(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Or it has updated them.
        self._draw(trainer, pl_module)
        for name, metric in _plotted(pl_module).items():
            if name in self._updated:
                metric.reset()
        figures = self._figures
        self._figures = {}
        self._updates = {}
        if figures:
            _publish(trainer, figures)

    on_test_start = on_validation_start
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def _draw(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_skipped = trainer.state.fn == "fit" and (trainer.current_epoch + 1) % self.every_n_epochs != 0
        draws = not (is_skipped or trainer.sanity_checking or trainer.fast_dev_run)  # type: ignore[attr-defined]
        for name, metric in _plotted(pl_module).items():
            is_new = metric.update_called and _state_of(metric) is not self._updates.get(name)
            self._updates[name] = _state_of(metric)
            if not trainer.strategy.reduce_boolean_decision(is_new, all=False):
                continue
            self._updated.add(name)
            if draws:
                # A rank without new updates would answer from its cache while the others wait for it.
                torchmetrics_private.set_computed(metric, None)
                metric.compute()
                self._updates[name] = _state_of(metric)
            if draws and trainer.is_global_zero:
                self._figures[name] = metric.plot()[0]
                self._figures[name].suptitle(name, parse_math=False)
            elif draws:
                self._figures[name] = None


def _state_of(metric: ResidualMap | Parity) -> object:
    """An object that each update replaces. A count would miss a reset that is followed by as many updates."""
    return metric.rows


def _plotted(model: LightningModule) -> dict[str, ResidualMap | Parity]:
    modules = list(model.named_modules())
    for _, module in modules:
        if isinstance(module, MetricCollection):
            # A collection updates only one of its metrics that have equal states. This call tells the others.
            module.values(copy_state=False)
    return {name: module for name, module in modules if isinstance(module, (ResidualMap, Parity))}


def _publish(trainer: Trainer, figures: dict[str, Any]) -> None:
    folder = trainer.log_dir  # this is a broadcast, in which all ranks must take part
    step = trainer.global_step
    if not trainer.is_global_zero:
        return
    for name, figure in figures.items():
        file_name = f"{quote(name, safe='')}-{'test' if trainer.testing else 'validation'}-step={step}.png"
        taken = [_log(logger, name, file_name, figure, step) for logger in trainer.loggers]
        if not any(taken):
            files, path = url_to_fs(str(folder or trainer.default_root_dir))
            files.makedirs(posixpath.join(path, "plots"), exist_ok=True)
            with files.open(posixpath.join(path, "plots", file_name), "wb") as file:
                figure.savefig(file, format="png")


def _log(logger: Any, name: str, file_name: str, figure: Any, step: int) -> bool:
    """Whether the logger takes figures. Each Lightning package has its own classes, so they go by name."""
    kinds = {kind.__name__ for kind in type(logger).__mro__}
    if "TensorBoardLogger" in kinds:
        logger.experiment.add_figure(name, figure, step, close=False)
        logger.experiment.flush()
    elif "WandbLogger" in kinds:
        # W&B makes a path of the key.
        logger.log_image(quote(name, safe=""), [figure], step=step)
    elif "MLFlowLogger" in kinds:
        logger.experiment.log_figure(logger.run_id, figure, f"plots/{file_name.replace('%', '_')}")
    else:
        return False
    return True
