"""Private parts of Lightning. Its objects arrive as arguments, so that this serves both of its packages."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

Seams = dict[str, tuple[Any, str]]

# --- Where the loops can be entered ---


def evaluation_loop(trainer: Any, stage: str) -> Any:
    return trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else getattr(trainer, f"{stage}_loop")


def seams(trainer: Any, stage: str) -> Seams:
    """For each seam that ``Participant`` declares, the object and the method that it stands for."""
    loop, strategy = evaluation_loop(trainer, stage), trainer.strategy
    found = {
        "trainer_call": (trainer, "_run_stage"),
        "checkpoint": (trainer._checkpoint_connector, "dump_checkpoint"),
        "run": (loop, "run"),
        "setup_data": (loop, "setup_data"),
        "prepare_loader": (trainer._data_connector, "_prepare_dataloader"),
        "reset": (loop, "reset"),
        "start_hooks": (loop, "on_run_start"),
        "transfer": (strategy, "batch_to_device"),
        "step": (strategy, "validation_step" if stage == "validate" else f"{stage}_step"),
        "epoch_end": (loop, "on_run_end"),
    }
    if stage == "predict":
        return found | {
            "batch": (loop, "_predict_step"),
            "writer_indices": (loop, "_store_data_for_prediction_writer"),
            "end_hooks": (loop, "_on_predict_end"),
        }
    found |= {
        "batch": (loop, "_evaluation_step"),
        "log": (loop._results, "log"),
        "read_logs": (loop._results, "metrics"),
        "store_logs": (loop, "_store_dataloader_outputs"),
        "close_logs": (trainer._logger_connector, "on_epoch_end"),
        "end_hooks": (loop, "_on_evaluation_end"),
    }
    if trainer.state.fn == "fit":
        found |= {
            "setup_training_data": (trainer.fit_loop, "setup_data"),
            "training_limits": (trainer.fit_loop, "_load_combined_loader_states"),
            "training_batch": (trainer.fit_loop.epoch_loop, "advance"),
            "validation_due": (trainer.fit_loop.epoch_loop, "_should_check_val_fx"),
            "training_end": (trainer.fit_loop, "on_run_end"),
            "load_checkpoint": (trainer._checkpoint_connector, "_restore_modules_and_callbacks"),
        }
        for callback in trainer.callbacks:
            if isinstance(callback, _module(loop, "callbacks").ModelSummary):
                found["model_summary"] = (callback, "_summary")
    return found


def is_tuner_exit(error: BaseException) -> bool:
    """``Tuner`` ends its call on every rank with an exception that is no failure."""
    return type(error).__name__ == "_TunerExitException"


def validates_by_the_clock(trainer: Any) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None  # from Lightning 2.6 on


def _module(beside: Any, name: str) -> Any:
    """A module of the Lightning package that the loop or strategy ``beside`` comes from."""
    is_unified = any(kind.__module__.startswith("lightning.pytorch.") for kind in type(beside).__mro__)
    return importlib.import_module(f"{'lightning.pytorch' if is_unified else 'pytorch_lightning'}.{name}")


# --- Launchers ---

# The method of the Trainer that a launcher is given for `predict`.
PREDICT_IN_WORKER = "_predict_impl"


def starts_fresh_workers(strategy: Any) -> bool:
    """Whether each Trainer call forks or spawns its ranks, and the calling process is none of them."""
    return isinstance(strategy.launcher, _module(strategy, "strategies.launchers")._MultiProcessingLauncher)


def is_interactive(strategy: Any) -> bool:
    return _module(strategy, "trainer.connectors.accelerator_connector")._IS_INTERACTIVE


def misconfiguration(strategy: Any, message: str) -> Exception:
    return _module(strategy, "utilities.exceptions").MisconfigurationException(message)


def drop_launcher(strategy: Any) -> None:
    """``predict`` returns nothing as long as it sees a launcher that ``starts_fresh_workers``."""
    strategy._launcher = None


# --- Loaders ---


class Combined(NamedTuple):
    """The loaders of a loop, and the ``CombinedLoader`` mode in which it runs them."""

    loaders: list[Any]
    mode: str

    @property
    def in_sequence(self) -> int:
        """How many run one after another. Loaders that are zipped count as one."""
        return len(self.loaders) if self.mode == "sequential" else 1


def combined(loop: Any) -> Combined:
    loader = loop._combined_loader
    return Combined([], "sequential") if loader is None else Combined(loader.flattened, loader._mode)


def set_loaders(loop: Any, loaders: list[Any]) -> None:
    """An iterator that has started keeps the list that it found."""
    loop._combined_loader.flattened = loaders


def batch_counts(loop: Any) -> list[float]:
    """The loop's own, mutable list of how many batches it takes from each loader."""
    return loop._max_batches if hasattr(loop, "_max_batches") else loop.max_batches


def limited(loop: Any, length: float, limit: float) -> int:
    """Apply ``limit_*_batches`` to a length, with Lightning's own errors."""
    stage = loop.trainer.state.stage
    return _module(loop, "trainer.connectors.data_connector")._parse_num_batches(stage, length, limit)


def injects_samplers(trainer: Any) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def recording_batch_sampler(loop: Any, batch_sampler: Iterable[Any]) -> Any:
    """Wrap a batch sampler so that ``BasePredictionWriter`` is told the indices. It must have a ``__dict__``."""
    return _module(loop, "overrides.distributed")._IndexBatchSamplerWrapper(batch_sampler)


def training_loader(fit_loop: Any) -> Any:
    return fit_loop._combined_loader


def reroute_training_batches(fit_loop: Any, loader: Any) -> bool:
    """Make a fetcher that has just started read from ``loader``. Returns whether it holds a batch already."""
    fetcher = fit_loop._data_fetcher
    fetcher.setup(loader)
    fetcher.iterator = loader
    return bool(getattr(fetcher, "batches", None))


def has_looked_ahead(fit_loop: Any) -> bool:
    """Whether the fetcher reads a batch ahead, as it does to find the end of a stream."""
    return fit_loop._data_fetcher.length is None and hasattr(fit_loop._data_fetcher, "batches")


def drop_look_ahead(fit_loop: Any) -> None:
    fit_loop._data_fetcher.batches, fit_loop._data_fetcher.done = [], True


# --- Predictions ---


def stored_predictions(loop: Any) -> list[list[Any]]:
    """The loop's own, mutable list for each loader."""
    return loop._predictions


# --- Logged values ---


class LogKey(NamedTuple):
    hook: str
    name: str
    suffix: int | None


class Logs:
    """What ``self.log`` has collected in an evaluation loop. Its methods go past our patches."""

    def __init__(self, loop: Any) -> None:
        self._loop, self._results = loop, loop._results

    @property
    def loader(self) -> int | None:
        return self._results.dataloader_idx

    def entry(self, key: LogKey) -> Any:
        """The accumulator behind one logged name. It is itself a ``Metric``."""
        return self._results[f"{key.hook}.{key.name}" + ("" if key.suffix is None else f".{key.suffix}")]

    def reduction(self, key: LogKey) -> str:
        return self.entry(key).meta.reduce_fx.__name__

    def total(self, key: LogKey) -> tuple[Tensor, int]:
        """The accumulated value, and for a mean the number of samples that it must be divided by."""
        entry = self.entry(key)
        return entry.value, int(getattr(entry, "cumulated_batch_size", 1))

    def log(self, key: LogKey, value: Any, loader: int | None, options: dict[str, Any]) -> None:
        with self._at(loader):
            type(self._results).log(self._results, key.hook, key.name, value, **options)

    def store(self, loader: int | None) -> None:
        """Add the values of one loader to what the Trainer call returns."""
        self._results.dataloader_idx = loader
        type(self._loop)._store_dataloader_outputs(self._loop)

    @contextmanager
    def _at(self, loader: int | None) -> Iterator[None]:
        current, self._results.dataloader_idx = self.loader, loader
        try:
            yield
        finally:
            self._results.dataloader_idx = current
