"""Layer norm by torch's fused kernels, with right derivatives of any order all the same.

The fused kernels give the first two derivatives, in a half to nine tenths of the time that the written-out layer takes.
Only the graph of the second is wrong, since it takes the statistics for constants. So hooks replace that graph with a
node that writes the layer out if a third derivative ever reaches it. See
https://github.com/pytorch/pytorch/issues/175754.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.graph import can_correct_by_hooks
from lightning_inputgrad.ops._written_out import affine_by_channel, standardized

Tensors = Sequence[Any]  # with `None` for a missing weight or gradient
# Where the gradient of the output, the input and the weight stand among the inputs of the fused backward kernel.
_POSITIONS = (0, 1, 4)


def fused_layer_norm(
    order: int,
    may_train: bool,
    /,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor | None:
    """``None`` if the layer is better written out at once, for a derivative of that ``order`` by its input."""
    trains = may_train and (weight is None or weight.requires_grad)  # a guess, on which only the speed depends
    if order > (1 if trains else 2) or not can_correct_by_hooks(input):
        return None
    result = F.layer_norm(input, normalized_shape, weight, bias, eps)
    if result.grad_fn is None or type(result.grad_fn).__name__ != torch_private.LAYER_NORM_NODE:
        return None
    result.grad_fn.register_hook(partial(_after_first, partial(_first_derivatives, tuple(normalized_shape), eps)))
    return result


def fused_instance_norm(
    order: int,
    may_train: bool,
    /,
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **_: Any,
) -> Tensor | None:
    """Like ``fused_layer_norm``. Without running statistics, it is a layer norm of each channel."""
    normalized = fused_layer_norm(order, may_train, input, input.shape[2:], eps=eps)
    return None if normalized is None else affine_by_channel(normalized, weight, bias).to(input.dtype)


def _first_derivatives(shape: tuple[int, ...], eps: float, seed: Tensor, input: Tensor, weight: Any) -> Tensors:
    """By the input, the weight and the bias."""
    dims = tuple(range(-len(shape), 0))
    mean = partial(torch.mean, dim=dims, keepdim=True)
    normalized, _, inverse_deviation = standardized(input, dims, eps)
    scaled = seed if weight is None else seed * weight
    by_input = inverse_deviation * (scaled - mean(scaled) - normalized * mean(scaled * normalized))
    return by_input, (seed * normalized).sum_to_size(shape), seed.sum_to_size(shape)


# The hooks ask for their node. One that held it would keep the whole graph alive until the garbage collector runs.


def _after_first(first: Callable[..., Tensors], fused: Tensors, incoming: Tensors) -> Tensors | None:
    gradients = [gradient for gradient in fused if gradient is not None]
    if not torch.is_grad_enabled() or not gradients:
        return None
    if type(node := gradients[0].grad_fn).__name__ == torch_private.LAYER_NORM_BACKWARD_NODE:
        node.register_hook(partial(_after_second, first))
        return None
    # As for a batch of gradients, whose nodes are out of reach.
    written_out = first(incoming[0], *torch_private.saved(torch_private.running_node(), "input", "weight"))
    return tuple(None if old is None else new for old, new in zip(fused, written_out, strict=True))


def _after_second(first: Callable[..., Tensors], fused: Tensors, incoming: Tensors) -> Tensors | None:
    if not torch.is_grad_enabled():
        return None

    def second(*tensors: Any) -> Tensors:
        return _pull_back(first, tensors[: len(_POSITIONS)], tensors[len(_POSITIONS) :], create_graph=True)

    inputs = *torch_private.saved(torch_private.running_node(), "grad_out", "input", "weight"), *incoming
    values = [fused[position] for position in _POSITIONS]
    takes_no_custom_function = torch_private.is_transformed() or any(map(torch_private.is_batched, incoming))
    results = second(*inputs) if takes_no_custom_function else _Deferred.apply(second, values, *inputs)
    new = dict(zip(_POSITIONS, results, strict=True))
    return tuple(None if old is None else new.get(position, old) for position, old in enumerate(fused))


class _Deferred(torch.autograd.Function):
    """Takes the ``values`` of ``function(*inputs)``, and calls it only for a derivative."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensors], values: Tensors, *inputs: Any) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        ctx.function = function
        return tuple([None if value is None else value.detach() for value in values])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            return None, None, *_pull_back(ctx.function, ctx.saved_tensors, gradients, create_graph)


def _pull_back(function: Callable[..., Tensors], inputs: Tensors, seeds: Tensors, create_graph: bool) -> Tensors:
    """The gradient of each input for itself, although one may be computed from another."""
    aliases = {position: tensor.view_as(tensor) for position, tensor in enumerate(inputs) if _has_graph(tensor)}
    outputs = function(*(aliases.get(position, tensor) for position, tensor in enumerate(inputs)))
    used = [
        (output, seed) for output, seed in zip(outputs, seeds, strict=True) if seed is not None and _has_graph(output)
    ]
    found = {}
    if used:
        outputs, seeds = zip(*used, strict=True)
        gradients = torch.autograd.grad(
            outputs, [*aliases.values()], seeds, create_graph=create_graph, allow_unused=True
        )
        found = dict(zip(aliases, gradients, strict=True))
    return [found.get(position) for position in range(len(inputs))]


def _has_graph(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad
