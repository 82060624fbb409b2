"""Steering eval mode away from kernels that cannot be differentiated."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_inputgrad._utils.patching import patched, replaced


@contextmanager
def differentiable_kernels(module: nn.Module) -> Iterator[None]:
    """Keep derivatives that worked in training working in eval mode with frozen weights."""
    with ExitStack() as stack:
        # Frozen transformer layers would take an inference-only path.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if all(parameter.device.type == "cpu" for parameter in module.parameters()):
            # On a CPU only dropout keeps attention off the fused kernel, which has no second derivative.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        for child in module.modules():
            if isinstance(child, nn.RNNBase):
                stack.enter_context(patched(child, "forward", _without_cudnn))
        yield


def _without_cudnn(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # cuDNN refuses backward in eval mode, and training mode would turn dropout on.
    with replaced(torch.backends.cudnn, "enabled", False):
        return forward(*args, **kwargs)
