"""The process-wide settings under which ``fn`` runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_inputgrad._utils.patching import SharedSetting


@contextmanager
def _twice_differentiable() -> Iterator[None]:
    """Neither fused attention nor compiled code has a second derivative."""
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if hasattr(torch.compiler, "set_stance"):  # from torch 2.6 on
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


TWICE_DIFFERENTIABLE = SharedSetting(_twice_differentiable)
