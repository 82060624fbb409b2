"""Running ``fn`` without the kernels whose higher derivatives are missing or wrong in torch."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from lightning_inputgrad._utils.containers import tensors_in
from lightning_inputgrad._utils.graph import has_saved_tensor_hooks, nodes_behind
from lightning_inputgrad._utils.recurrent import RNN_KERNELS, WITHOUT_CUDNN
from lightning_inputgrad.ops import _written_out


class SafeKernels(TorchFunctionMode):
    """Makes what runs inside the block differentiable by ``x`` to any order, row by row, or says why it is not."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self._x = x

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func not in _WATCHED:
            return func(*args, **kwargs)
        if func in RNN_KERNELS:
            with WITHOUT_CUDNN:
                return func(*args, **kwargs)
        if func is F.layer_norm or func is torch.layer_norm:
            return _in_place_of(func, _written_out.layer_norm, args, kwargs)
        if func is F.instance_norm and kwargs["use_input_stats"] and kwargs["running_mean"] is None:
            return _in_place_of(func, _written_out.instance_norm, args, kwargs)
        if (func is F.batch_norm and kwargs["training"]) or func is torch.batch_norm_stats:
            raise ValueError(
                "`fn` uses batch norm in training mode, which mixes rows, so a row has no derivative of its own. "
                "Put the layer in eval mode with running statistics, or use layer norm."
            )
        if func in _BACKWARD_PASSES and not kwargs.get("create_graph") and self._depends_on_x(args[0]):
            warnings.warn(
                "`fn` takes a derivative of its input without `create_graph=True`. That derivative counts as a "
                "constant, so the result lacks its terms. Pass `create_graph=True` there, or use `ops.grad`.",
                stacklevel=2,
            )
        return func(*args, **kwargs)

    def _depends_on_x(self, outputs: Any) -> bool:
        return get_gradient_edge(self._x).node in nodes_behind(*tensors_in(outputs))


_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_NORMS = (F.layer_norm, torch.layer_norm, F.instance_norm, F.batch_norm, torch.batch_norm_stats)
_WATCHED = {*_BACKWARD_PASSES, *_NORMS, *RNN_KERNELS}


def _in_place_of(fused: Callable[..., Tensor], written_out: Callable[..., Tensor], args: tuple, kwargs: dict) -> Tensor:
    if not has_saved_tensor_hooks():
        return written_out(*args, **kwargs)
    # Activation checkpointing runs this part again without us, and expects what the fused kernel saves.
    fused(*args, **kwargs)
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        return written_out(*args, **kwargs)
