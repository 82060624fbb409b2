"""Avoids the kernels of torch whose higher derivatives are missing or wrong. ``_written_out.py`` links to the causes.

``SafeKernels`` replaces them while ``fn`` runs. ``safe_backward`` corrects a graph that exists already, for ``grad``.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import map_tensors
from lightning_inputgrad._utils.graph import has_saved_tensor_hooks, nodes_leading_to, without_autocast
from lightning_inputgrad._utils.recurrent import RNN_KERNELS, WITHOUT_CUDNN
from lightning_inputgrad.ops import _written_out
from lightning_inputgrad.ops._arguments import HIGHEST_ORDER
from lightning_inputgrad.ops._reverse.layer_norm import fused_instance_norm, fused_layer_norm
from lightning_inputgrad.ops._reverse.logaddexp import fused_logaddexp
from lightning_inputgrad.ops._written_out import affine, affine_by_channel, standardized, widened

# --- As `fn` runs ---

_LAYER_NORMS = {F.layer_norm, torch.layer_norm}
_RMS_NORMS = {getattr(owner, "rms_norm", None) for owner in (F, torch)}  # from torch 2.4 on
_DISTANCES: dict[Any, Callable[..., Tensor]] = {torch.cdist: _written_out.cdist, F.pdist: _written_out.pdist}
_LOGADDEXPS = {torch.logaddexp, Tensor.logaddexp}
UNSAFE = frozenset(
    {
        torch.autograd.grad,
        *_LAYER_NORMS,
        *_RMS_NORMS,
        F.instance_norm,
        *_DISTANCES,
        *_LOGADDEXPS,
        torch.polar,
        *RNN_KERNELS,
    }
)


class SafeKernels(TorchFunctionMode):
    """Makes what runs inside the block differentiable to any order.

    It is quickest for a derivative of that ``order``, and if it ``may_train``, one more by the weights.
    """

    def __init__(self, order: int = HIGHEST_ORDER, may_train: bool = True) -> None:
        self._order = order
        self._may_train = may_train

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return self._call_safely(func, args, kwargs or {}) if func in UNSAFE else func(*args, **kwargs or {})

    def _call_safely(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if func is torch.autograd.grad:  # a force field takes its own forces, and would free the graph that we need
            keeping: dict[str, Any] = {**kwargs, "retain_graph": True}
            return func(*args, **keeping)
        if func in RNN_KERNELS:
            with WITHOUT_CUDNN:
                return func(*args, **kwargs)
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
            return func(*args, **kwargs)
        if func in _LAYER_NORMS:
            result = fused_layer_norm(self._order, self._may_train, *args, **kwargs)
            return _in_place_of(func, _written_out.layer_norm, args, kwargs) if result is None else result
        if func in _RMS_NORMS and not tensors[0].is_cpu:
            return _in_place_of(func, _written_out.rms_norm, args, kwargs)
        if func is F.instance_norm and _uses_own_statistics(*args, **kwargs):
            result = fused_instance_norm(self._order, self._may_train, *args, **kwargs)
            return _in_place_of(func, _written_out.instance_norm, args, kwargs) if result is None else result
        if func in _DISTANCES:
            return _in_place_of(func, partial(_distances, func), args, kwargs)
        if "out" not in kwargs and _are_real_and_alike(*args, *kwargs.values()):
            if func in _LOGADDEXPS:
                result = fused_logaddexp(*args, **kwargs)
                return _in_place_of(func, _written_out.logaddexp, args, kwargs) if result is None else result
            if func is torch.polar:
                return _in_place_of(func, _written_out.polar, args, kwargs)
        return func(*args, **kwargs)


def _uses_own_statistics(input: Tensor, use_input_stats: bool, running_mean: Tensor | None, **_: Any) -> bool:
    """A single number for each channel is left to torch, which refuses it."""
    return use_input_stats and running_mean is None and input.shape[2:].numel() > 1


def _distances(fused: Any, *args: Any, **kwargs: Any) -> Tensor:
    # Torch's own checks of the arguments, and its choice of dtype under autocast.
    sample = fused(*map_tensors(args, _first_rows), **map_tensors(kwargs, _first_rows))
    args, kwargs = map_tensors((args, kwargs), lambda tensor: tensor.to(sample.dtype))
    with without_autocast(sample.device):
        return _DISTANCES[fused](*args, **kwargs)


def _are_real_and_alike(*operands: Any) -> bool:
    dtypes = {getattr(operand, "dtype", None) for operand in operands}
    return dtypes in ({torch.float32}, {torch.float64})


def _first_rows(points: Tensor) -> Tensor:
    return points.detach()[..., :1, :] if points.ndim > 1 else points.detach()


def _in_place_of(fused: Callable[..., Tensor], written_out: Callable[..., Tensor], args: tuple, kwargs: dict) -> Tensor:
    if not has_saved_tensor_hooks():
        return written_out(*args, **kwargs)
    # Activation checkpointing runs this part again without us, and expects what the fused kernel saves.
    fused(*args, **kwargs)
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        return written_out(*args, **kwargs)


# --- In a graph that was recorded already, by replacing what fused nodes return ---


def _redo_layer_norm(node: Any) -> tuple[Tensor, list[Tensor]]:
    inputs = input, weight = _aliases(*torch_private.saved(node, "input", "weight"))
    shape, inverse_deviation = torch_private.saved(node, "normalized_shape", "result2")
    dims = range(-len(shape), 0)
    with torch.no_grad():  # the node does not keep `eps`
        eps = widened(inverse_deviation) ** -2 - widened(input).var(tuple(dims), correction=0, keepdim=True)
    return affine(standardized(input, dims, eps)[0], weight, None), inputs


def _redo_batch_norm(node: Any) -> tuple[Tensor, list[Tensor]] | None:
    if not torch_private.saved(node, "training")[0]:  # with running statistics, torch's derivatives are right
        return None
    # Instance norm runs as a batch norm too.
    inputs = input, weight = _aliases(*torch_private.saved(node, "input", "weight"))
    (eps,) = torch_private.saved(node, torch_private.BATCH_NORM_NODES[type(node).__name__])
    normalized, _, _ = standardized(input, [0, *range(2, input.ndim)], eps)
    return affine_by_channel(normalized, weight, None), inputs


def _redo_attention(node: Any) -> tuple[Tensor, list[Tensor]]:
    inputs = query, key, value = _aliases(*torch_private.saved(node, "query", "key", "value"))
    mask, is_causal, scale = torch_private.saved(node, "attn_mask", "is_causal", "scale")
    key, value = (shared.repeat_interleave(query.shape[1] // shared.shape[1], 1) for shared in (key, value))
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale), inputs


def _redo_cdist(node: Any) -> tuple[Tensor, list[Tensor]]:
    inputs = first, second = _aliases(*torch_private.saved(node, "x1", "x2"))
    (p,) = torch_private.saved(node, "p")
    return _written_out.cdist(first, second, p, "donot_use_mm_for_euclid_dist"), inputs


def _redo_pdist(node: Any) -> tuple[Tensor, list[Tensor]]:
    inputs = _aliases(*torch_private.saved(node, "self"))
    return _written_out.pdist(inputs[0], *torch_private.saved(node, "p")), inputs


def _redo_logaddexp(node: Any) -> tuple[Tensor, list[Tensor]] | None:
    inputs = _aliases(*torch_private.saved(node, "self", "other"))
    return (_written_out.logaddexp(*inputs), inputs) if _are_real_and_alike(*inputs) else None


def _aliases(*tensors: Any) -> list[Any]:
    # One tensor may be query, key and value at once, and each role needs its own gradient.
    return [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]


_REDO = {
    **dict.fromkeys(torch_private.BATCH_NORM_NODES, _redo_batch_norm),
    torch_private.LAYER_NORM_NODE: _redo_layer_norm,
    torch_private.CPU_ATTENTION_NODE: _redo_attention,
    torch_private.CDIST_NODE: _redo_cdist,
    torch_private.PDIST_NODE: _redo_pdist,
    torch_private.LOGADDEXP_NODE: _redo_logaddexp,
}


def _replace_gradients(output: Tensor, inputs: list[Tensor], fused: tuple, incoming: tuple) -> tuple | None:
    # A bias is not among the inputs. Its fused gradient is a plain sum, and right.
    needed = [index for index in range(len(inputs)) if fused[index] is not None]
    if not needed or incoming[0] is None:
        return None
    gradients = torch.autograd.grad(output, [inputs[index] for index in needed], incoming[0], create_graph=True)
    new = dict(zip(needed, gradients, strict=True))
    return tuple(new.get(index, old) for index, old in enumerate(fused))


@contextmanager
def safe_backward(nodes: Sequence[Any], inputs: Sequence[Tensor]) -> Iterator[None]:
    """Make a backward pass through ``nodes`` to ``inputs`` inside the block differentiable to any order."""
    fused = [node for node in nodes if type(node).__name__ in _REDO]
    if fused:  # a node off the way may have been freed, which autograd does not mind
        on_the_way = nodes_leading_to(inputs, nodes)
        fused = [node for node in fused if node in on_the_way]
    with ExitStack() as hooks:
        for node in fused:
            # Redone now: under activation checkpointing, a backward pass can read a saved tensor only once.
            if redone := _REDO[type(node).__name__](node):
                hooks.enter_context(node.register_hook(partial(_replace_gradients, *redone)))
        yield
