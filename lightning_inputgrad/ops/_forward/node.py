"""A whole replay as one node of autograd's graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.graph import without_autocast
from lightning_inputgrad.ops._forward.replay import Replay


def propagate(replay: Replay, x: Tensor, with_graph: bool) -> Sequence[Tensor]:
    # The record holds what function modes did to `fn`. Here they would act twice, and slow each operation down.
    with without_autocast(x.device), torch_private.without_function_modes():
        if not with_graph:
            return replay.forward(x.detach(), None)[0]
        constants = (
            constant.original if constant.value.has_gradient else constant.seen for constant in replay.program.constants
        )
        return _Propagate.apply(replay, x, *constants)


class _Propagate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, x: Tensor, *constants: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        results, traces = replay.forward(x, ctx.needs_input_grad[1:] if replay.keeps else None)
        holders = [trace.kept for chunk in traces for trace in chunk if trace is not None]
        # Through `save_for_backward`, so that autograd frees the jets and notices a weight that has changed.
        watched = [
            constant.original if constant.value.has_gradient or not constant.is_copied else None
            for constant in replay.program.constants
        ]
        ctx.save_for_backward(x, *watched, *(tensor for kept in holders for tensor in kept.values()))
        for kept in holders:
            kept.update(dict.fromkeys(kept))  # type: ignore[arg-type]
        ctx.replay, ctx.traces = replay, traces
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        replay, needs = ctx.replay, ctx.needs_input_grad[1:]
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
            totals = replay.backward(sources[0], gradients, needs, traces)
        pairs = zip(totals, sources, needs, strict=True)
        return (
            None,
            *(
                total.reshape(like.shape).to(like) if total is not None and flag else None
                for total, like, flag in pairs
            ),
        )


def _recorded_gradients(
    replay: Replay, sources: list[Any], gradients: Sequence[Tensor | None], needs: Sequence[bool], create_graph: bool
) -> list[Tensor | None]:
    """By autograd, for what the adjoints cannot do: a graph of the gradients, or many of them under ``vmap``."""
    # Aliases, so that a constant that was computed from another source counts once.
    x, *originals = aliases = [
        source.view_as(source) if flag else source for source, flag in zip(sources, needs, strict=True)
    ]
    constants = [
        original.to(data).reshape(data.shape) if flag else data
        for data, original, flag in zip(replay.data, originals, needs[1:], strict=True)
    ]
    pairs = zip(replay.recorded(x, constants), gradients, strict=True)
    used = [(result, gradient) for result, gradient in pairs if gradient is not None and result.requires_grad]
    if not used:
        return [None] * len(needs)
    results, seeds = zip(*used, strict=True)
    inputs = [alias for alias, flag in zip(aliases, needs, strict=True) if flag]
    found = iter(torch.autograd.grad(results, inputs, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if flag else None for flag in needs]
