"""Applying a pointwise function to a jet and pulling a gradient back through it, op by op or as one kernel."""

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward import fusing, jets
from lightning_inputgrad.ops._forward.jets import Jet
from lightning_inputgrad.ops._forward.slopes import Quadratic, Slopes
from lightning_inputgrad.ops._forward.streams import Streams


def apply(slopes: Slopes, streams: Streams, fused: bool, x: Tensor, overwrite: bool) -> Tensor:
    if torch.is_grad_enabled():  # autograd follows this replay, and needs each stream as it was
        parts = [torch.empty_like(part) for part in x]
        _forward(slopes, streams, list(x), parts)
        return torch.stack(parts)
    if fused:
        out = x if overwrite and x.is_contiguous() else x.clone(memory_format=torch.contiguous_format)
        fusing.kernel(_forward_in_place, fusing.quickest(slopes, x), streams, x.dtype, x.device, jets=1)(out)
        return out
    out = x if overwrite else torch.empty_like(x)
    if isinstance(slopes, Quadratic):  # saves a copy of the value
        jets.chain(streams, slopes.from_value(slopes.function(x[0], out=out[0]), streams.order), x, out)
    else:
        _forward(slopes, streams, x, out)
    return out


def pull_back(slopes: Slopes, streams: Streams, fused: bool, kept: Tensor, gradient: Tensor) -> Tensor:
    """``kept`` is the result if the function is ``Quadratic``, and otherwise its argument."""
    if not fused:
        _backward(slopes, streams, kept, gradient)
        return gradient
    gradient = gradient.contiguous()
    fusing.kernel(_backward, slopes, streams, kept.dtype, kept.device, jets=2)(kept.contiguous(), gradient)
    return gradient


def _forward(slopes: Slopes, streams: Streams, x: Jet, out: Jet) -> None:
    values = slopes(x[0], max(streams.order, 1))
    jets.chain(streams, values, x, out)
    out[0].copy_(values[0])


def _forward_in_place(slopes: Slopes, streams: Streams, x: Jet) -> None:
    _forward(slopes, streams, x, x)


def _backward(slopes: Slopes, streams: Streams, kept: Jet, gradient: Jet) -> None:
    if isinstance(slopes, Quadratic):
        first = slopes.from_value(kept[0], 1)[1]
        slope = jets.quadratic_jet(streams, first, slopes.linear, slopes.square, kept)
    else:
        slope = jets.slope_jet(streams, slopes(kept[0], streams.order + 1), kept)
    jets.chain_adjoint(streams, slope, gradient)
