"""Private parts of torch."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from typing_extensions import Self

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


FABRIC_CHILD = "_forward_module"
FABRIC_BACKWARD_GUARD = "_register_backward_hook"  # from Lightning 2.3 on


def child_slots(module: nn.Module) -> dict[str, Any]:
    """The direct children by name. Writing here avoids Fabric's redirection of ``setattr``."""
    return module._modules
