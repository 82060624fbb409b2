"""Watches ``fn`` for steps that cut its input off from the graph, which autograd would silently take for constants."""

from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import tensors_in
from lightning_inputgrad._utils.graph import leaves_behind, nodes_behind, refusing_derivative
from lightning_inputgrad.ops._reverse.safe_kernels import UNSAFE, SafeKernels

_DATA: Any = Tensor.data
_CUTTING = {
    *(Tensor.detach, Tensor.detach_, torch.detach, torch.tensor, _DATA.__get__),
    *(Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.item),
}
_SPECIAL = {function for name in torch.special.__all__ if callable(function := getattr(torch.special, name))}
_BATCH_NORMS = {F.batch_norm, torch.batch_norm_stats}
_BACKWARD_PASSES = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_WATCHED = frozenset({*UNSAFE, *_CUTTING, *_SPECIAL, *_BATCH_NORMS, *_BACKWARD_PASSES})

_DETACHED = (
    "`fn` cuts its argument off from the graph, by `detach()`, `.data`, NumPy or `no_grad`, so the derivatives through "
    "that part would be zero. Use the argument as it is: it requires grad already."
)
_WITHOUT_GRAPH = (
    "`fn` takes a derivative of its input without `create_graph=True`, so the result would lack that derivative's "
    "terms. Pass `create_graph=True` there, or use `ops.grad`. If it is meant as a constant, detach it."
)


class Inspection(SafeKernels):
    """Runs ``fn`` with safe kernels, and watches for what autograd would silently take for a constant."""

    def __init__(self, x: Tensor, order: int, may_train: bool) -> None:
        super().__init__(order, may_train)
        self._x = x
        # Some of them, at which the next search can stop.
        self._nodes_from_x = {x.grad_fn}
        # What has the values of `x` in it, but not its graph.
        self._cut_off: WeakValueDictionary[int, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func not in _WATCHED and self._cut_off is None and torch.is_grad_enabled():
            return func(*args, **kwargs or {})
        kwargs = kwargs or {}
        is_unseen = not torch.is_grad_enabled() and not torch_private.is_in_custom_forward()
        cuts = (is_unseen or func in _CUTTING) and self._is_from_x(args)
        if func in _BATCH_NORMS and kwargs.get("training", True):
            raise ValueError(
                "`fn` uses batch norm in training mode, so its points depend on each other. Put the layer in eval mode "
                "with running statistics, or use layer norm."
            )
        if func in _BACKWARD_PASSES and not kwargs.get("create_graph") and self._is_from_x(args[0]):
            if func is not torch.autograd.grad:
                raise RuntimeError(_WITHOUT_GRAPH)
            gradients = self._call_safely(func, args, kwargs)
            return tuple(refusing_derivative(_WITHOUT_GRAPH, gradient, self._x) for gradient in gradients)
        result = self._call_safely(func, args, kwargs) if func in UNSAFE else func(*args, **kwargs)
        if func in _SPECIAL and not result.requires_grad and self._is_from_x(args):
            return refusing_derivative(_no_derivative(func), result, self._x)
        if cuts and self._cut_off is None:
            self._cut_off = WeakValueDictionary()
        if self._cut_off is not None and isinstance(result, Tensor) and result.is_leaf:
            operands = [operand for arg in args for operand in (arg if isinstance(arg, (list, tuple)) else [arg])]
            if cuts or any(id(operand) in self._cut_off for operand in operands):
                self._cut_off[id(result)] = result
        return result

    def check_result(self, y: Tensor) -> None:
        """Stopping one gradient on purpose is fine. Stopping all, or starting a new graph from ``x``, is not meant."""
        cut_off = self._cut_off
        if cut_off is not None and (not self._is_from_x(y) or any(id(leaf) in cut_off for leaf in leaves_behind(y))):
            raise RuntimeError(_DETACHED)

    def _is_from_x(self, data: Any) -> bool:
        tensors = [tensor for tensor in tensors_in(data) if tensor.requires_grad]
        x = self._x
        if any(tensor is x for tensor in tensors):
            return True
        for node in nodes_behind(*tensors):
            if node in self._nodes_from_x or getattr(node, "variable", None) is x:
                if len(tensors) == 1:
                    self._nodes_from_x.add(tensors[0].grad_fn)
                return True
        return False


def _no_derivative(function: Any) -> str:
    return (
        f"Torch has no derivative for `torch.{function.__name__.replace('_', '.', 1)}`. Wrap it in a "
        "`torch.autograd.Function` whose `backward` gives its derivative. If it is meant as a constant, detach it."
    )
