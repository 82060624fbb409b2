"""Applying a pointwise function to a jet and pulling a gradient back through it, op by op or with ``fused=True``."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from lightning_inputgrad._upstream import inductor_private
from lightning_inputgrad.ops._forward import jets
from lightning_inputgrad.ops._forward.jets import Jet
from lightning_inputgrad.ops._forward.slopes import TANH, Quadratic, Slopes
from lightning_inputgrad.ops._forward.streams import Streams

# Compile time grows with the streams, and the gain does not.
_MOST_FUSED_STREAMS = 40
# From here on, tanh rounds to 1 in float32.
_SATURATED = 9.5


def push(slopes: Slopes, streams: Streams, x: Jet, out: Jet) -> None:
    """Write the jet of ``f(x)`` to ``out``, which may be ``x``."""
    values = slopes(x[0], max(streams.order, 1))
    jets.chain(streams, values, x, out)
    out[0].copy_(values[0])


def pull(slopes: Slopes, streams: Streams, kept: Jet, gradient: Jet) -> None:
    """The adjoint of ``push``, in place. ``kept`` is the result of a ``Quadratic``, and otherwise the argument."""
    if isinstance(slopes, Quadratic):
        first = slopes.from_value(kept[0], 1)[1]
        slope = jets.quadratic_jet(streams, first, slopes.linear, slopes.square, kept)
    else:
        slope = jets.slope_jet(streams, slopes(kept[0], streams.order + 1), kept)
    jets.chain_adjoint(streams, slope, gradient)


def apply(slopes: Slopes, streams: Streams, fused: bool, x: Tensor) -> Tensor:
    if torch.is_grad_enabled():  # autograd follows this replay, and needs each stream as it was
        parts = [torch.empty_like(part) for part in x]
        push(slopes, streams, list(x), parts)
        return torch.stack(parts)
    if fused and len(streams) <= _MOST_FUSED_STREAMS:
        if slopes is TANH and x.is_cpu and x.dtype == torch.float32:
            slopes = _TANH_BY_FRACTION
        out = x.clone(memory_format=torch.contiguous_format)
        compiled(_push_in_place, slopes, streams, x.dtype, x.device, jets=1)(out)
    else:
        out = torch.empty_like(x)
        push(slopes, streams, x, out)
    return out


def pull_back(slopes: Slopes, streams: Streams, fused: bool, kept: Tensor, gradient: Tensor) -> Tensor:
    if fused and len(streams) <= _MOST_FUSED_STREAMS:
        gradient = gradient.contiguous()
        compiled(pull, slopes, streams, kept.dtype, kept.device, jets=2)(kept.contiguous(), gradient)
    else:
        pull(slopes, streams, kept, gradient)
    return gradient


@lru_cache(256)
def compiled(
    rule: Callable[..., None], slopes: Slopes, streams: Streams, dtype: torch.dtype, device: torch.device, jets: int
) -> Callable[..., None]:
    """``rule(slopes, streams, *jets)`` as one loop, for contiguous jets of every width and number of rows."""
    count = len(streams)

    def flat(*parts: Tensor) -> tuple:
        rule(slopes, streams, *(list(parts[start : start + count]) for start in range(0, len(parts), count)))
        return ()

    try:
        loop = inductor_private.compile_for_any_length(flat, count * jets, dtype, device)
    except Exception as error:
        raise RuntimeError(
            "`fused=True` needs a working C++ compiler, or Triton on a GPU, and compiling failed. Install one, or "
            "leave `fused` out: the results are the same."
        ) from error

    def run(*stacks: Tensor) -> None:
        # The loop has no guards. It was traced for lengths from 2 on, and a GPU's for aligned memory.
        length = stacks[0].numel() // count
        if length < 2 or (device.type != "cpu" and any(stack.data_ptr() % 16 or length % 4 for stack in stacks)):
            rule(slopes, streams, *stacks)
        else:
            loop([length, *(part for stack in stacks for part in stack.unbind())])

    return run


def _push_in_place(slopes: Slopes, streams: Streams, x: Jet) -> None:
    push(slopes, streams, x, x)


def tanh_by_fraction(v: Tensor) -> Tensor:
    """One division and no call to a library. That makes a fused evaluation in float32 1.1 to 1.4 times as fast.

    Lambert's continued fraction gives ``tanh(v / 2) = p / q``, and doubling the angle shrinks its error.
    """
    half = v.clamp(-_SATURATED, _SATURATED) * 0.5
    square = half * half
    p = half * (135135 + square * (17325 + square * (378 + square)))
    q = 135135 + square * (62370 + square * (3150 + square * 28))
    # The divisor is p * p + q * q. In this form the rounding of `twice` cancels near 1, and the result stays below it.
    twice, gap = 2 * p * q, q - p.abs()
    return twice / (twice.abs() + gap * gap)


_TANH_BY_FRACTION = replace(TANH, function=tanh_by_fraction)
