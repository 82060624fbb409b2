"""Running ``fn`` without the kernels whose higher derivatives are missing or wrong in torch."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_inputgrad._utils.containers import map_tensors, tensors_in
from lightning_inputgrad._utils.graph import has_saved_tensor_hooks, leaves_behind, nodes_behind
from lightning_inputgrad._utils.recurrent import RNN_KERNELS, WITHOUT_CUDNN
from lightning_inputgrad.ops import _written_out


class SafeKernels(TorchFunctionMode):
    """Makes what runs inside the block differentiable to any order. Given ``x``, it also objects to what cannot be."""

    def __init__(self, x: Tensor | None) -> None:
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
        if func in _DISTANCES and any(tensor.requires_grad for tensor in tensors_in((args, kwargs))):
            func(*map_tensors(args, _first_rows), **map_tensors(kwargs, _first_rows))  # torch's own checks
            return _in_place_of(func, _DISTANCES[func], args, kwargs)
        if func in _POINTWISE and "out" not in kwargs and _are_real_and_alike(*args, *kwargs.values()):
            return _in_place_of(func, _POINTWISE[func], args, kwargs)
        if self._x is None:
            return func(*args, **kwargs)
        if (func is F.batch_norm and kwargs["training"]) or func is torch.batch_norm_stats:
            raise ValueError(
                "`fn` uses batch norm in training mode, which mixes rows, so a row has no derivative of its own. "
                "Put the layer in eval mode with running statistics, or use layer norm."
            )
        if func in _BACKWARD_PASSES and not kwargs.get("create_graph") and depends_on(args[0], self._x):
            warnings.warn(
                "`fn` takes a derivative of its input without `create_graph=True`. That derivative counts as a "
                "constant, so the result lacks its terms. Pass `create_graph=True` there, or use `ops.grad`.",
                stacklevel=2,
            )
        return func(*args, **kwargs)


def depends_on(outputs: Any, x: Tensor) -> bool:
    tensors = list(tensors_in(outputs))
    if x.is_leaf:
        return any(leaf is x for leaf in leaves_behind(*tensors))
    return x.grad_fn in nodes_behind(*tensors)


def _are_real_and_alike(*operands: Any) -> bool:
    dtypes = {getattr(operand, "dtype", None) for operand in operands}
    return dtypes in ({torch.float32}, {torch.float64})


def _first_rows(points: Tensor) -> Tensor:
    return points.detach()[..., :1, :] if points.ndim > 1 else points.detach()


_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_NORMS = (F.layer_norm, torch.layer_norm, F.instance_norm, F.batch_norm, torch.batch_norm_stats)
_DISTANCES: dict[Any, Callable[..., Tensor]] = {torch.cdist: _written_out.cdist, F.pdist: _written_out.pdist}
_POINTWISE: dict[Any, Callable[..., Tensor]] = {
    torch.logaddexp: _written_out.logaddexp,
    Tensor.logaddexp: _written_out.logaddexp,
    torch.polar: _written_out.polar,
}
_WATCHED = {*_POINTWISE, *_DISTANCES, *_BACKWARD_PASSES, *_NORMS, *RNN_KERNELS}


def _in_place_of(fused: Callable[..., Tensor], written_out: Callable[..., Tensor], args: tuple, kwargs: dict) -> Tensor:
    if not has_saved_tensor_hooks():
        return written_out(*args, **kwargs)
    # Activation checkpointing runs this part again without us, and expects what the fused kernel saves.
    fused(*args, **kwargs)
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        return written_out(*args, **kwargs)
