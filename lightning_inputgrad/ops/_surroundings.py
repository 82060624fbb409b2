"""Sets up the state of torch in which an operator runs ``fn``, and repairs it after a Ctrl-C."""

import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.patching import SharedSetting, called_from_user_code, switched
from lightning_inputgrad.ops._forward.recorder import running

Operator = TypeVar("Operator", bound=Callable[..., Any])

# Compiled code has no second derivative: https://github.com/pytorch/pytorch/issues/91469. Torch has stances from 2.6
# on.
UNCOMPILED = SharedSetting(partial(getattr(torch.compiler, "set_stance", nullcontext), "force_eager"))
# Nor has fused attention: https://github.com/pytorch/pytorch/issues/116350.
_MATH = torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp
_FUSED_OFF = [(switch, False) for switch in torch_private.FUSED_ATTENTION]
MATH_ATTENTION = SharedSetting(partial(switched, (_MATH, True), *_FUSED_OFF))


class _Nesting(threading.local):
    """How many functions of operators this thread is inside."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


nesting = _Nesting()


def public_operator(function: Operator) -> Operator:
    """Keeps the compiler out of a public function, and leaves torch as it was if the call is interrupted.

    A Ctrl-C can arrive at the start of any ``__exit__``, which then never runs. A mode that stayed on would break the
    next optimizer step.
    """

    @torch.compiler.disable
    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if nesting.depth:
            return function(*args, **kwargs)
        before = torch_private.ThreadState.now()
        try:
            return function(*args, **kwargs)
        except (KeyboardInterrupt, SystemExit) as error:
            # A context whose exit was cut short ends when its last reference goes, which is in one of these frames.
            for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))[1:]):
                if not called_from_user_code(frame) or frame.f_globals["__name__"] == "contextlib":
                    frame.clear()
            nesting.depth = 0
            running.recorder = None
            UNCOMPILED.leave()
            MATH_ATTENTION.leave()
            before.restore()
            raise

    return cast(Operator, wrapper)


def is_capturing(device: torch.device) -> bool:
    """While a CUDA graph is captured, nothing may wait for the device, and no kernel really runs."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_capture(name: str, device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(
            f"{name} reads values from the device, so it cannot be captured in a CUDA graph. Call it outside."
        )
