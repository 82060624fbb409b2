"""Applying a pointwise function to a jet and pulling a gradient back through it, op by op or as one kernel."""

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward import fusing, jets, tanh
from lightning_inputgrad.ops._forward.jets import Jet
from lightning_inputgrad.ops._forward.slopes import Quadratic, Slopes
from lightning_inputgrad.ops._forward.streams import Streams


def apply(slopes: Slopes, streams: Streams, fused: bool, x: Tensor, overwrite: bool) -> Tensor:
    if torch.is_grad_enabled():  # autograd follows this replay, and needs each stream as it was
        parts = [torch.empty_like(part) for part in x]
        _forward(slopes, streams, list(x), parts)
        return torch.stack(parts)
    if fused:
        slopes = tanh.for_kernel(slopes, x)
        out = x if overwrite else x.clone()
        out = out if out.is_contiguous() or out.mT.is_contiguous() else out.contiguous()
        kernel = fusing.kernel(_forward_in_place, slopes, streams, x.dtype, x.device, jets=1)
        kernel(out if out.is_contiguous() else out.mT)
    elif isinstance(slopes, Quadratic):
        out = x if overwrite else x.clone()
        _forward_quadratic(slopes, streams, out)
    else:
        out = x if overwrite else torch.empty_like(x)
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


def _forward_quadratic(function: Quadratic, streams: Streams, x: Tensor) -> None:
    """In place, with two passes over memory less than ``_forward``. Most networks spend their time here."""
    parts = x.unbind()
    value = function.function(parts[0], out=parts[0])
    if streams.order > 2:
        return jets.chain(streams, function.from_value(value, streams.order), x, x)
    # f'' = (linear + 2 * square * f) * f', so the first derivative can be applied to all streams at the end.
    for (_, stream), (factor, bell) in jets.bell_values(streams, parts, 2).items():
        if function.square:
            parts[stream].addcmul_(value, bell, value=2 * function.square * factor)
        if function.linear:
            parts[stream].add_(bell, alpha=function.linear * factor)
    x[1:].mul_(function.from_value(value, 1)[1])
    return None


def _forward_in_place(slopes: Slopes, streams: Streams, x: Jet) -> None:
    _forward(slopes, streams, x, x)


def _backward(slopes: Slopes, streams: Streams, kept: Jet, gradient: Jet) -> None:
    if isinstance(slopes, Quadratic):
        first = slopes.from_value(kept[0], 1)[1]
        slope = jets.quadratic_jet(streams, first, slopes.linear, slopes.square, kept)
    else:
        slope = jets.slope_jet(streams, slopes(kept[0], streams.order + 1), kept)
    jets.chain_adjoint(streams, slope, gradient)
