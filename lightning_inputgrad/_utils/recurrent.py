"""Keeps recurrent layers off cuDNN, which has no second derivative, and no backward pass in eval mode.

See https://github.com/pytorch/pytorch/issues/5878.
"""

from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_inputgrad._utils.patching import SharedSetting, replaced

RNN_KERNELS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
WITHOUT_CUDNN = SharedSetting(partial(replaced, torch.backends.cudnn, "enabled", False))


class RnnsWithoutCudnn(TorchFunctionMode):
    """A mode, because TorchScript cannot compile a layer whose ``forward`` is patched or hooked."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func not in RNN_KERNELS:
            return func(*args, **kwargs or {})
        with WITHOUT_CUDNN:
            return func(*args, **kwargs or {})
