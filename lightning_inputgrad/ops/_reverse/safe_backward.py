"""Replacing the results of fused nodes while a backward pass runs, for a graph that was recorded already."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad.ops._written_out import affine, cdist, pdist, per_channel, standardized, widened


def _redo_layer_norm(node: Any) -> tuple[Tensor, list[Tensor]]:
    inputs = input, weight = _aliases(*torch_private.saved(node, "input", "weight"))
    shape, inverse_deviation = torch_private.saved(node, "normalized_shape", "result2")
    dims = range(-len(shape), 0)
    with torch.no_grad():  # the node does not keep `eps`
        eps = widened(inverse_deviation) ** -2 - widened(input).var(tuple(dims), correction=0, keepdim=True)
    return affine(standardized(input, dims, eps), weight, None), inputs


def _redo_batch_norm(node: Any) -> tuple[Tensor, list[Tensor]]:
    # Instance norm runs as a batch norm too.
    inputs = input, weight = _aliases(*torch_private.saved(node, "input", "weight"))
    (eps,) = torch_private.saved(node, torch_private.BATCH_NORM_NODES[type(node).__name__])
    normalized = standardized(input, [0, *range(2, input.ndim)], eps)
    return affine(normalized, per_channel(weight, input), None), inputs


def _redo_attention(node: Any) -> tuple[Tensor, list[Tensor]]:
    inputs = query, key, value = _aliases(*torch_private.saved(node, "query", "key", "value"))
    mask, is_causal, scale = torch_private.saved(node, "attn_mask", "is_causal", "scale")
    key, value = (shared.repeat_interleave(query.shape[1] // shared.shape[1], 1) for shared in (key, value))
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale), inputs


def _redo_cdist(node: Any) -> tuple[Tensor, list[Tensor]]:
    inputs = first, second = _aliases(*torch_private.saved(node, "x1", "x2"))
    return cdist(first, second, *torch_private.saved(node, "p")), inputs


def _redo_pdist(node: Any) -> tuple[Tensor, list[Tensor]]:
    inputs = _aliases(*torch_private.saved(node, "self"))
    return pdist(inputs[0], *torch_private.saved(node, "p")), inputs


def _aliases(*tensors: Any) -> list[Any]:
    # One tensor may be query, key and value at once, and each role needs its own gradient.
    return [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]


_REDO = {
    **dict.fromkeys(torch_private.BATCH_NORM_NODES, _redo_batch_norm),
    torch_private.LAYER_NORM_NODE: _redo_layer_norm,
    torch_private.CPU_ATTENTION_NODE: _redo_attention,
    torch_private.CDIST_NODE: _redo_cdist,
    torch_private.PDIST_NODE: _redo_pdist,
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
