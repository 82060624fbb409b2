"""Private parts of Lightning. Its objects arrive as arguments, so that this serves both of its packages.

Lightning has no public way to change how its loops split a loader or sync a logged value:
https://github.com/Lightning-AI/pytorch-lightning/issues/5060.
"""

import importlib
from collections import UserList
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

Seams = dict[str, tuple[Any, str]]

_PACKAGES = ("pytorch_lightning.", "lightning.pytorch.")
_COLLECTIVES = ("barrier", "broadcast", "reduce", "reduce_boolean_decision", "all_gather")

# --- Where the loops can be entered ---


def evaluation_loop(trainer: Any, stage: str) -> Any:
    return trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else getattr(trainer, f"{stage}_loop")


def seams(trainer: Any, stage: str) -> Seams:
    """The object and the method behind each seam of this Trainer call, in the order in which they are entered."""
    loop = evaluation_loop(trainer, stage)
    strategy = trainer.strategy
    is_predicting = stage == "predict"
    found = {
        # Places the model and wraps it in DDP, after all `setup` hooks.
        "setup": (strategy, "setup"),
        # Training or one evaluation, with all its hooks.
        "trainer_call": (trainer, "_run_stage"),
        # One evaluation. The batch size finder starts further ones from inside its hooks.
        "run": (loop, "run"),
        # Requests the loaders and counts their batches, unless that has been done. `fit` also calls it between runs.
        "setup_data": (loop, "setup_data"),
        "val_dataloader": (loop._data_source, "dataloader"),
        # Returns a loader with its distributed sampler. Training loaders pass here too.
        "prepare_loader": (trainer._data_connector, "_prepare_dataloader"),
        # Starts iterating over the loaders.
        "reset": (loop, "reset"),
        # Sets eval mode, and calls `on_*_start` and `on_*_epoch_start`.
        "validation_start": (loop, "on_run_start"),
        # One batch with its hooks. The last argument is set if the step fetches for itself.
        "validation_batch": (loop, "_predict_step" if is_predicting else "_evaluation_step"),
        # Returns a batch on the device. Training and the user's own code pass here too.
        "batch_transfer": (strategy, "batch_to_device"),
        "validation_step": (strategy, f"{hook_prefix(stage)}_step"),
        # All that follows the batches. Returns the results of the run.
        "validation_epoch_end": (loop, "on_run_end"),
        # `on_validation_end`, `on_test_end` or `on_predict_end`.
        "validation_end": (loop, "_on_predict_end" if is_predicting else "_on_evaluation_end"),
        # After the `on_exception` hooks of the callbacks.
        "exception": (strategy, "on_exception"),
        # The end of the call, whichever way it went.
        "teardown": (strategy, "teardown"),
        # These can come at any time.
        "save_checkpoint": (trainer._checkpoint_connector, "dump_checkpoint"),
        "sigterm": (trainer._signal_connector, "_sigterm_notifier_fn"),
        **{name: (strategy, name) for name in _COLLECTIVES},
    }
    if is_predicting:
        # Looks up the sample indices of a batch for prediction writers.
        return found | {"writer_indices": (loop, "_store_data_for_prediction_writer")}
    found |= {
        # One `self.log`, from a step or a hook.
        "log": (loop._results, "log"),
        # Computes the logged values, as for `trainer.callback_metrics`.
        "read_logs": (loop._results, "metrics"),
        # Adds the logged values of one loader to the results.
        "store_logs": (loop, "_store_dataloader_outputs"),
        # The epoch-end hooks have run. Training epochs pass here too.
        "close_logs": (trainer._logger_connector, "on_epoch_end"),
    }
    return found | _training_seams(trainer) if trainer.state.fn == "fit" else found


def _training_seams(trainer: Any) -> Seams:
    fit_loop = trainer.fit_loop
    epoch_loop = trainer.fit_loop.epoch_loop
    strategy = trainer.strategy
    found = {
        # Requests the training loaders, unless they need no reloading.
        "setup_training_data": (fit_loop, "setup_data"),
        # The limits of the training loaders are known, and nothing has been derived from them yet.
        "training_limits": (fit_loop, "_load_combined_loader_states"),
        # Fetches and trains one batch. Raises `StopIteration` at the end of the epoch.
        "train_batch": (epoch_loop, "advance"),
        # The forward pass through DDP's wrapper. A closure may repeat it.
        "training_step": (strategy, "training_step"),
        "optimizer_step": (strategy, "optimizer_step"),
        # The backward pass, without its hooks.
        "backward": (strategy.precision_plugin, "backward"),
        # The optimizers have stepped, and `on_train_batch_end` is next.
        "batch_trained": (epoch_loop.batch_progress, "increment_processed"),
        # Returns whether a validation follows this training batch.
        "validation_due": (epoch_loop, "_should_check_val_fx"),
        # Calls `on_train_end`.
        "train_end": (fit_loop, "on_run_end"),
    }
    if hasattr(strategy, "configure_ddp"):
        found["configure_ddp"] = (strategy, "configure_ddp")
    if broadcasts_sigterm(trainer):
        found["sigterm_broadcast"] = (epoch_loop, "_broadcast_sigterm_tensor")
    for callback in trainer.callbacks:
        if isinstance(callback, _module(strategy, "callbacks").ModelSummary):
            # Returns the summary that `fit` prints. It runs the model on its `example_input_array`.
            found["model_summary"] = (callback, "_summary")
    return found


def hook_prefix(stage: str) -> str:
    return "validation" if stage == "validate" else stage


def has_user_hook(trainer: Any, *names: str) -> bool:
    """Whether any hook of these names leads to code that is not Lightning's own."""
    for owner in (trainer.lightning_module, trainer.datamodule, *trainer.callbacks):
        for name in names:
            hook = getattr(owner, name, None)
            if hook is not None and not f"{getattr(hook, '__module__', None)}.".startswith(_PACKAGES):
                return True
    return False


def is_tuner_exit(error: BaseException) -> bool:
    """``Tuner`` ends its call on every rank with an exception that is no failure."""
    return type(error).__name__ == "_TunerExitException"


def validates_by_the_clock(trainer: Any) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None  # from Lightning 2.6 on


def _module(beside: Any, name: str) -> Any:
    """A module of the Lightning package that the loop or strategy ``beside`` comes from."""
    is_unified = any(kind.__module__.startswith("lightning.pytorch.") for kind in type(beside).__mro__)
    return importlib.import_module(f"{'lightning.pytorch' if is_unified else 'pytorch_lightning'}.{name}")


def was_given_to_ddp(strategy: Any, option: str) -> bool:
    return option in getattr(strategy, "_ddp_kwargs", ())


# --- SIGTERM ---


def broadcasts_sigterm(trainer: Any) -> bool:
    """Whether each training batch starts with a collective that passes on rank 0's signal (Lightning 2.5.2)."""
    return hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")


def mark_sigterm(trainer: Any) -> None:
    """Lightning's loops then raise at their next check."""
    trainer._signal_connector.received_sigterm = True


def sigterm_exception(trainer: Any) -> type[SystemExit]:
    return _module(trainer.strategy, "utilities.exceptions").SIGTERMException


# --- Launchers ---

# The method of the Trainer that a launcher is given for `predict`.
PREDICT_IN_WORKER = "_predict_impl"


def starts_fresh_workers(strategy: Any) -> bool:
    """Whether each Trainer call forks or spawns its ranks, and the calling process is none of them."""
    return isinstance(strategy.launcher, _module(strategy, "strategies.launchers")._MultiProcessingLauncher)


def is_fresh_worker(strategy: Any) -> bool:
    """Whether this rank was forked or spawned by its Trainer call, also after ``drop_launcher``."""
    return getattr(strategy, "_start_method", "popen") != "popen"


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


def keeps_loaders(loop: Any) -> bool:
    """Whether ``setup_data`` has nothing to do, as for most validations in ``fit``."""
    return loop._combined_loader is not None and loop.trainer.state.fn == "fit" and not loop._should_reload_val_dl


def is_combined(loop: Any, loaders: Any) -> bool:
    return isinstance(loaders, _module(loop, "utilities").CombinedLoader)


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
    """Wrap a batch sampler so that ``BasePredictionWriter`` is told the indices."""
    batch_sampler = batch_sampler if hasattr(batch_sampler, "__dict__") else UserList(batch_sampler)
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
    fit_loop._data_fetcher.batches = []
    fit_loop._data_fetcher.done = True


# --- Predictions ---


def prediction_writers(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if hasattr(callback, "write_on_batch_end")]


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
        self._loop = loop
        self._results = loop._results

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

    def step_value(self, key: LogKey) -> Tensor:
        return self.entry(key)._forward_cache

    def set_step_value(self, key: LogKey, value: Tensor) -> None:
        self.entry(key)._forward_cache = value

    def log(self, key: LogKey, value: Any, loader: int | None, options: dict[str, Any]) -> None:
        with self._at(loader):
            type(self._results).log(self._results, key.hook, key.name, value, **options)

    def store(self, loader: int | None) -> None:
        """Add the values of one loader to what the Trainer call returns."""
        self._results.dataloader_idx = loader
        type(self._loop)._store_dataloader_outputs(self._loop)

    @contextmanager
    def _at(self, loader: int | None) -> Iterator[None]:
        current = self.loader
        self._results.dataloader_idx = loader
        try:
            yield
        finally:
            self._results.dataloader_idx = current
