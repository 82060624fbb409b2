"""Private parts of Lightning. Its objects arrive as arguments, so that this serves both of its packages."""

import importlib
from collections import UserList
from collections.abc import Iterable
from typing import Any

from torch import Tensor

STORE_LOADER_OUTPUTS = "_store_dataloader_outputs"
PREPARE_LOADER = "_prepare_dataloader"


def step_method(stage: str) -> str:
    """The loop's method that takes ``(batch, batch_idx, dataloader_idx, dataloader_iter)``."""
    return "_predict_step" if stage == "predict" else "_evaluation_step"


def end_method(stage: str) -> str:
    """The loop's method that calls the ``on_*_end`` hooks."""
    return "_on_predict_end" if stage == "predict" else "_on_evaluation_end"


def batch_limits(loop: Any, stage: str) -> list[float]:
    """The loop's own, mutable list of how many batches it takes from each loader."""
    return loop.max_batches if stage == "predict" else loop._max_batches


def loaders_in_sequence(loop: Any) -> int:
    """How many loaders the loop runs one after another; loaders that are zipped count as one."""
    return loop.num_dataloaders if loop._is_sequential else 1


def data_connector(trainer: Any) -> Any:
    return trainer._data_connector


def injects_samplers(trainer: Any) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def recording_batch_sampler(loop: Any, batch_sampler: Iterable[Any]) -> Any:
    """Wrap a batch sampler so that ``BasePredictionWriter`` is told the indices."""
    package = type(loop).__module__.partition(".loops")[0]
    wrapper = importlib.import_module(f"{package}.overrides.distributed")._IndexBatchSamplerWrapper
    # It copies the sampler's `__dict__`, which a plain list of batches lacks.
    return wrapper(batch_sampler if hasattr(batch_sampler, "__dict__") else UserList(batch_sampler))


def logger_connector(trainer: Any) -> Any:
    return trainer._logger_connector


def logged_results(loop: Any) -> Any:
    return loop._results


def logged_entry(results: Any, hook: str, name: str, suffix: int | None) -> Any:
    """The accumulator behind one logged name. It is itself a ``Metric``."""
    return results[f"{hook}.{name}" if suffix is None else f"{hook}.{name}.{suffix}"]


def logged_reduction(entry: Any) -> str:
    return entry.meta.reduce_fx.__name__


def logged_total(entry: Any) -> tuple[Tensor, int]:
    """The accumulated value, and for a mean the number of samples that it must be divided by."""
    return entry.value, int(getattr(entry, "cumulated_batch_size", 1))
