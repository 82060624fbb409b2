"""Private parts of torch, and of the wrappers that torch and Fabric put around a module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from typing_extensions import Self

# --- Modules ---

COMPILED_CHILD = "_orig_mod"
FABRIC_CHILD = "_forward_module"
FABRIC_BACKWARD_GUARD = "_register_backward_hook"  # from Lightning 2.3 on


def child_slots(module: nn.Module) -> dict[str, Any]:
    """The direct children by name. Writing here avoids Fabric's redirection of ``setattr``."""
    return module._modules


def running_statistics(module: nn.Module) -> dict[str, Tensor]:
    """The buffers of batch and instance norm layers, by name."""
    layers = (
        (name, layer) for name, layer in module.named_modules() if isinstance(layer, nn.modules.batchnorm._NormBase)
    )
    return {name: buffer for prefix, layer in layers for name, buffer in layer.named_buffers(prefix)}


def replace_samplers(loader: Any, **samplers: object) -> None:
    """Change the samplers of a copied ``DataLoader``, which forbids assignment and may share its workers."""
    vars(loader).update(samplers, _iterator=None)


# --- Process groups ---

_BROADCAST_BUCKET_BYTES = 250 * 2**20


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def broadcast_coalesced(tensors: list[Tensor], group: Any) -> None:
    """Overwrite ``tensors`` with those of the group's first rank, in one collective for each dtype."""
    dist._broadcast_coalesced(group, tensors, _BROADCAST_BUCKET_BYTES, 0)


def may_wait_for_peers(frame: FrameType, in_training: bool) -> bool:
    """Whether a thread's innermost frame is one from which torch enters a collective."""
    modules = ("torch.distributed", "torch.nn.parallel", *(["torch.autograd"] if in_training else []))
    return frame.f_globals.get("__name__", "").startswith(modules)


# --- Autograd ---

# Class names of nodes. For each batch norm, the name under which it keeps its epsilon.
BATCH_NORM_NODES = {
    "NativeBatchNormBackward0": "eps",
    "CudnnBatchNormBackward0": "epsilon",
    "MiopenBatchNormBackward0": "epsilon",
}
LAYER_NORM_NODE = "NativeLayerNormBackward0"
CPU_ATTENTION_NODE = "ScaledDotProductFlashAttentionForCpuBackward0"
COMPILED_NODE = "CompiledFunctionBackward"


def saved(node: Any, *names: str) -> list[Any]:
    """What an autograd node kept for its backward pass."""
    return [getattr(node, f"_saved_{name}") for name in names]


def has_compiled_backward() -> bool:
    """Whether ``torch.compile`` has made a backward pass in this process."""
    return any(kind.__name__ == COMPILED_NODE for kind in BackwardCFunction.__subclasses__())


@contextmanager
def around_recorded_backward(context: Callable[[tuple], Any]) -> Iterator[None]:
    """Enter ``context(outputs)`` for each backward pass with ``create_graph=True``, however it was started."""
    stock = torch.autograd._engine_run_backward

    @torch.compiler.disable
    def run(outputs: tuple, gradients: tuple, retain_graph: bool, create_graph: bool, *args: Any, **kwargs: Any) -> Any:
        if not create_graph:
            return stock(outputs, gradients, retain_graph, create_graph, *args, **kwargs)
        with context(outputs):
            return stock(outputs, gradients, retain_graph, create_graph, *args, **kwargs)

    torch.autograd._engine_run_backward = run
    try:
        yield
    finally:
        torch.autograd._engine_run_backward = stock


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_still_to_run(node: Any) -> bool:
    """Whether the backward pass that is running now includes ``node``."""
    return torch._C._will_engine_execute_node(node)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that a view was taken from, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def version(tensor: Tensor) -> int:
    """Counts the in-place changes of a tensor."""
    return 0 if tensor.is_inference() else tensor._version


# --- Modes and subclasses ---


def swap_function_mode(kind: type, mode: TorchFunctionMode | None) -> Any:
    """Put ``mode`` in place of the active one of its ``kind``, and return that one.

    It goes beneath the user's modes, which may be entered in one hook and left in another. Torch's default device
    insists on the very bottom.
    """
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
    previous = next((own for own in stack if isinstance(own, kind)), None)
    stack = [own for own in stack if own is not previous]
    if mode is not None:
        stack.insert(bool(stack) and isinstance(stack[0], DeviceContext), mode)
    for own in stack:
        torch.overrides._push_mode(own)
    return previous


class DispatchOnlyTensor(Tensor):
    """Base for a tensor that has a shape but no data, and sees each ATen operation on it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: tuple[int, ...], like: Tensor) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
