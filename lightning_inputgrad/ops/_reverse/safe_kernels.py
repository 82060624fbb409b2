"""Written-out forms of fused kernels whose higher derivatives are missing or wrong in torch.

Fused attention and cuDNN's RNNs have no second derivative. The fused normalisations treat their saved statistics as
constants from the third derivative on, and so in the parameter gradient of a Laplacian.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import tensors_in
from lightning_inputgrad._utils.graph import has_saved_tensor_hooks, nodes_behind
from lightning_inputgrad._utils.patching import SharedSetting, replaced


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    with torch.no_grad():  # torch's own checks of the arguments, and its choice of dtype under autocast
        dtype = F.layer_norm(input[:0] if input.ndim > len(normalized_shape) else input, normalized_shape, weight).dtype
    return _affine(_standardized(input, range(-len(normalized_shape), 0), eps), weight, bias).to(dtype)


def _instance_norm(
    input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, **_: Any
) -> Tensor:
    standardized = _standardized(input, range(2, input.ndim), eps)
    return _affine(standardized, _per_channel(weight, input), _per_channel(bias, input)).to(input.dtype)


def _per_channel(parameter: Tensor | None, input: Tensor) -> Tensor | None:
    return None if parameter is None else parameter.view(-1, *[1] * (input.ndim - 2))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _standardized(tensor: Tensor, dims: Sequence[int], eps: Tensor | float) -> Tensor:
    tensor, dims = _widened(tensor), tuple(dims)
    centred = tensor - tensor.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()


def _affine(tensor: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = tensor if weight is None else tensor * weight
    return scaled if bias is None else scaled + bias


class SafeKernels(TorchFunctionMode):
    """Makes what runs inside the block differentiable by ``x`` to any order, row by row, or says why it is not."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self._x = x

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func not in _WATCHED:
            return func(*args, **kwargs)
        if func in _RNNS:
            with _WITHOUT_CUDNN:
                return func(*args, **kwargs)
        if func is F.layer_norm or func is torch.layer_norm:
            return _in_place_of(func, _layer_norm, args, kwargs)
        if func is F.instance_norm and kwargs["use_input_stats"] and kwargs["running_mean"] is None:
            return _in_place_of(func, _instance_norm, args, kwargs)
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
_RNNS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_WATCHED = {*_BACKWARD_PASSES, *_NORMS, *_RNNS}
_WITHOUT_CUDNN = SharedSetting(partial(replaced, torch.backends.cudnn, "enabled", False))


def _in_place_of(fused: Callable[..., Tensor], written_out: Callable[..., Tensor], args: tuple, kwargs: dict) -> Tensor:
    if not has_saved_tensor_hooks():
        return written_out(*args, **kwargs)
    # Activation checkpointing runs this part again without us, and expects what the fused kernel saves.
    fused(*args, **kwargs)
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        return written_out(*args, **kwargs)


# For a graph that was recorded already, the fused node's result is replaced while backward runs.


def _redo_layer_norm(node: Any) -> tuple[Tensor, list[Tensor]]:
    inputs = input, weight = _aliases(*torch_private.saved(node, "input", "weight"))
    shape, inverse_deviation = torch_private.saved(node, "normalized_shape", "result2")
    dims = range(-len(shape), 0)
    with torch.no_grad():  # the node does not keep `eps`
        eps = _widened(inverse_deviation) ** -2 - _widened(input).var(tuple(dims), correction=0, keepdim=True)
    return _affine(_standardized(input, dims, eps), weight, None), inputs


def _redo_batch_norm(node: Any) -> tuple[Tensor, list[Tensor]]:
    # Instance norm runs as a batch norm too.
    inputs = input, weight = _aliases(*torch_private.saved(node, "input", "weight"))
    (eps,) = torch_private.saved(node, torch_private.BATCH_NORM_NODES[type(node).__name__])
    standardized = _standardized(input, [0, *range(2, input.ndim)], eps)
    return _affine(standardized, _per_channel(weight, input), None), inputs


def _redo_attention(node: Any) -> tuple[Tensor, list[Tensor]]:
    inputs = query, key, value = _aliases(*torch_private.saved(node, "query", "key", "value"))
    mask, is_causal, scale = torch_private.saved(node, "attn_mask", "is_causal", "scale")
    key, value = (shared.repeat_interleave(query.shape[1] // shared.shape[1], 1) for shared in (key, value))
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale), inputs


def _aliases(*tensors: Any) -> list[Any]:
    # One tensor may be query, key and value at once, and each role needs its own gradient.
    return [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]


_REDO = {
    **dict.fromkeys(torch_private.BATCH_NORM_NODES, _redo_batch_norm),
    torch_private.LAYER_NORM_NODE: _redo_layer_norm,
    torch_private.CPU_ATTENTION_NODE: _redo_attention,
}


def _replace_gradients(output: Tensor, inputs: list[Tensor], fused: tuple, incoming: tuple) -> tuple | None:
    # A bias is not among the inputs. Its fused gradient is a plain sum, and right.
    needed = [index for index in range(len(inputs)) if fused[index] is not None]
    if not needed or incoming[0] is None:
        return None
    gradients = torch.autograd.grad(output, [inputs[index] for index in needed], incoming[0], create_graph=True)
    return tuple(map(dict(zip(needed, gradients, strict=True)).get, range(len(fused)), fused))


@contextmanager
def safe_backward(nodes: Iterable[Any]) -> Iterator[None]:
    """Make a backward pass through ``nodes`` inside the block differentiable to any order."""
    with ExitStack() as hooks:
        for node in nodes:
            redo = _REDO.get(type(node).__name__)
            uses_running_statistics = redo is _redo_batch_norm and not torch_private.saved(node, "training")[0]
            if redo and not uses_running_statistics:
                # Redone now: under activation checkpointing, a backward pass can read a saved tensor only once.
                hooks.enter_context(node.register_hook(partial(_replace_gradients, *redo(node))))
        yield
