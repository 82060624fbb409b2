"""``fused=True``: compiling a pointwise rule into one kernel that serves every width and number of rows."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from lightning_inputgrad._upstream import inductor_private
from lightning_inputgrad.ops._forward.slopes import Slopes
from lightning_inputgrad.ops._forward.streams import Streams

# Compile time grows with the streams, and the gain does not.
MOST_STREAMS = 40
_ADVICE = "Install one, or leave `fused` out: the results are the same."


def check_compiler(device: torch.device) -> None:
    if missing := inductor_private.missing_compiler(device):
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
        compiled = inductor_private.compile_for_any_length(flat, count * jets, dtype, device)
    except Exception as error:
        raise RuntimeError(f"`fused=True` needs a working compiler, and this one failed. {_ADVICE}") from error

    def run(*stacks: Tensor) -> None:
        # The kernel has no guards. It was traced for lengths from 2 on, and a GPU's for aligned memory.
        length = stacks[0].numel() // count
        if length < 2 or (device.type != "cpu" and any(stack.data_ptr() % 16 or length % 4 for stack in stacks)):
            rule(slopes, streams, *stacks)
        else:
            compiled([length, *(part for stack in stacks for part in stack.unbind())])

    return run
