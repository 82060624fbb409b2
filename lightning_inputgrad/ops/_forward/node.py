"""A whole replay as one node of autograd's graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.graph import spare_hooks_behind, without_autocast
from lightning_inputgrad.ops._forward import analysis
from lightning_inputgrad.ops._forward.replay import Replay


def propagate(replay: Replay, sources: Sequence[Tensor], with_graph: bool) -> Sequence[Tensor]:
    """``sources`` are ``x`` and the constants. With a graph they must be copies that nothing changes later."""
    # The record holds what function modes did to `fn`. Here they would act twice, and slow each operation down.
    with without_autocast(sources[0].device), torch_private.without_function_modes():
        return _Propagate.apply(replay, *sources) if with_graph else replay.forward(sources, None)[0]


class _Propagate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        detached = [source.detach() for source in sources]
        results, traces = replay.forward(detached, ctx.needs_input_grad[1:] if replay.keeps else None)
        holders = [trace.kept for chunk in traces for trace in chunk if trace is not None]
        # Through `save_for_backward`, so that autograd frees the jets and notices a weight that has changed.
        jets = (tensor for kept in holders for tensor in kept.values())
        ctx.save_for_backward(*sources, *jets, *analysis.inner_weights(replay.program))
        for kept in holders:
            kept.update(dict.fromkeys(kept))  # type: ignore[arg-type]
        ctx.replay, ctx.traces = replay, traces
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        replay, needs = ctx.replay, ctx.needs_input_grad[1:]
        spare_hooks_behind(ctx)
        if all(gradient is None for gradient in gradients):  # `taylor` has answered from its table
            return (None,) * (1 + len(needs))
        saved = iter(ctx.saved_tensors)
        sources = [next(saved) for _ in needs]
        with without_autocast(sources[0].device):
            if (create_graph := torch.is_grad_enabled()) or any(map(torch_private.is_batched, gradients)):
                with torch.enable_grad():
                    return None, *_recorded_gradients(replay, sources, gradients, needs, create_graph)
            traces = [
                [trace and trace._replace(kept={key: next(saved) for key in trace.kept}) for trace in chunk]
                for chunk in ctx.traces
            ]
            return None, *replay.backward(sources, gradients, needs, traces)


def _recorded_gradients(
    replay: Replay, sources: list[Tensor], gradients: Sequence[Tensor | None], needs: Sequence[bool], create_graph: bool
) -> list[Tensor | None]:
    """By autograd, for what the adjoints cannot do: a graph of the gradients, or many of them under ``vmap``."""
    pairs = zip(replay.recorded(sources), gradients, strict=True)
    used = [(result, gradient) for result, gradient in pairs if gradient is not None and result.requires_grad]
    if not used:
        return [None] * len(needs)
    results, seeds = zip(*used, strict=True)
    inputs = [source for source, flag in zip(sources, needs, strict=True) if flag]
    found = iter(torch.autograd.grad(results, inputs, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if flag else None for flag in needs]
