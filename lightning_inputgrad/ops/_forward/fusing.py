"""``fused=True``: compiling a pointwise rule into one kernel that serves every width and number of rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad.ops._forward.slopes import TANH, Slopes
from lightning_inputgrad.ops._forward.streams import Streams

# Compile time grows with the streams, and the gain does not.
MOST_STREAMS = 40
_ADVICE = "Install one, or leave `fused` out: the results are the same."


def check_compiler(device: torch.device) -> None:
    if missing := torch_private.missing_compiler(device):
        raise RuntimeError(f"`fused=True` needs a compiler, and found no {missing}. {_ADVICE}")


@cache
def kernel(
    rule: Callable[..., None], slopes: Slopes, streams: Streams, dtype: torch.dtype, device: torch.device, jets: int
) -> Callable[..., None]:
    """Compile ``rule(slopes, streams, *jets)``, which writes to its last jet. The kernel takes contiguous stacks."""
    count = len(streams)

    def flat(*parts: Tensor) -> tuple:
        rule(slopes, streams, *(list(parts[start : start + count]) for start in range(0, len(parts), count)))
        return ()

    try:
        compiled = torch_private.compile_for_any_length(flat, count * jets, dtype, device)
    except Exception as error:
        raise RuntimeError(f"`fused=True` needs a working compiler, and this one failed. {_ADVICE}") from error

    def run(*stacks: Tensor) -> None:
        # The kernel has no guards, and lengths below 2 were ruled out when it was traced.
        if stacks[0].numel() < 2 * count:
            rule(slopes, streams, *stacks)
        else:
            compiled([part for stack in stacks for part in stack.view(count, -1).unbind()])

    return run


def quickest(slopes: Slopes, x: Tensor) -> Slopes:
    return _QUICK_TANH if slopes is TANH and x.is_cpu and x.dtype == torch.float32 else slopes


def _quick_tanh(v: Tensor) -> Tensor:
    """As exact as torch's in float32. The exponential form would lose digits near zero, so Padé's takes over there."""
    square, magnitude = v * v, v.abs()
    is_small = magnitude < 0.625
    numerator = torch.where(is_small, v * square * (315 + 14 * square), 2)
    denominator = torch.where(is_small, 945 + square * (420 + 15 * square), (2 * magnitude).exp() + 1)
    ratio = numerator / denominator
    return torch.where(is_small, v - ratio, torch.where(v < 0, ratio - 1, 1 - ratio))


_QUICK_TANH = replace(TANH, function=_quick_tanh)
