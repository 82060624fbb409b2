"""Every private name of torch, Lightning and torchmetrics that this package relies on.

``tests/test_upstream.py`` fails by name when one disappears. Lightning's objects arrive as arguments, so that the same
functions serve both of its packages.
"""

import importlib
from collections import UserList
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import Metric
from typing_extensions import Self

# --- torch ---

COMPILED_CHILD = "_orig_mod"
_BROADCAST_BUCKET_BYTES = 250 * 2**20

# Class names of autograd nodes.
BATCH_NORM_NODE = "NativeBatchNormBackward0"
LAYER_NORM_NODE = "NativeLayerNormBackward0"
CPU_ATTENTION_NODE = "ScaledDotProductFlashAttentionForCpuBackward0"
COMPILED_NODE = "CompiledFunctionBackward"


def default_store() -> "dist.Store":
    return dist.distributed_c10d._get_default_store()


def broadcast_coalesced(tensors: list[Tensor], group: Any) -> None:
    """Overwrite ``tensors`` with those of the group's first rank, in one collective for each dtype."""
    dist._broadcast_coalesced(group, tensors, _BROADCAST_BUCKET_BYTES, 0)


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def replace_samplers(loader: Any, **samplers: object) -> None:
    """Change the samplers of a copied ``DataLoader``, which forbids assignment and may share its workers."""
    vars(loader).update(samplers, _iterator=None)


def saved(node: Any, *names: str) -> list[Any]:
    """What an autograd node kept for its backward pass."""
    return [getattr(node, f"_saved_{name}") for name in names]


def version(tensor: Tensor) -> int:
    """Counts the in-place changes of a tensor."""
    return 0 if tensor.is_inference() else tensor._version


class DispatchOnlyTensor(Tensor):
    """Base for a tensor that has a shape but no data, and sees each ATen operation on it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: tuple[int, ...], like: Tensor) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


# --- Fabric ---

FABRIC_CHILD = "_forward_module"
FABRIC_BACKWARD_GUARD = "_register_backward_hook"  # from Lightning 2.3 on


def child_slots(module: nn.Module) -> dict[str, Any]:
    """The direct children by name. Writing here avoids Fabric's redirection of ``setattr``."""
    return module._modules


# --- Lightning's loops ---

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


# --- Lightning's logged values ---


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


# --- torchmetrics ---

SYNC_STATES = "_sync_dist"
CACHED_RESULTS = ("_computed", "_forward_cache")


def set_computed(metric: Metric, value: Tensor | None) -> None:
    """Set what ``compute()`` returns until the next update; ``None`` makes it compute again."""
    metric._computed = value  # type: ignore[assignment]


def state_defaults(metric: Metric) -> dict[str, Any]:
    return metric._defaults


def state_reductions(metric: Metric) -> dict[str, Callable[..., Any] | None]:
    return metric._reductions  # type: ignore[return-value]
