"""Saving TorchScript modules with the user's own ``requires_grad`` flags.

Other exports read the flags through Python, where ``HookView`` answers. TorchScript writes them from C++.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch

from lightning_inputgrad._core.freezing import Freeze
from lightning_inputgrad._core.hook_view import HookView
from lightning_inputgrad._utils.patching import SharedSetting, replaced

_freezes: list[Freeze] = []


@contextmanager
def exporting_thawed(freeze: Freeze) -> Iterator[None]:
    _freezes.append(freeze)
    try:
        with _THAWING_SAVES:
            yield
    finally:
        _freezes.remove(freeze)


@contextmanager
def _thawing_saves() -> Iterator[None]:
    with ExitStack() as stack:
        has_torchscript = hasattr(torch.jit, "script")  # torch 2.16 has none
        for kind in (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule) if has_torchscript else ():
            for name in ("save", "save_to_buffer"):
                stack.enter_context(replaced(kind, name, _thawing(getattr(kind, name))))
        yield


def _thawing(save: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(save)
    def thawing_save(*args: Any, **kwargs: Any) -> Any:
        with HookView.hidden(), ExitStack() as stack:
            for freeze in reversed(_freezes):
                for thawed in freeze.thawed.values():
                    if thawed.parameter.is_leaf:
                        stack.enter_context(replaced(thawed.parameter, "requires_grad", thawed.requires_grad))
            return save(*args, **kwargs)

    return thawing_save


_THAWING_SAVES = SharedSetting(_thawing_saves)
