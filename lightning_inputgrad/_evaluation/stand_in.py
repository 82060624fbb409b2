"""A stand-in for the gradient that a frozen parameter would have had.

An optimizer skips a parameter whose ``.grad`` is ``None``, so a program that trains in an evaluation would silently
stand still. The stand-in raises instead, and names ``keep_trainable``.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from lightning_inputgrad._upstream.torch_private import DataLessTensor, describe
from lightning_inputgrad._utils.containers import map_tensors

_MESSAGE = (
    "This program uses the gradient of a parameter that lightning_inputgrad had frozen, so it was never computed. To "
    "train or to read such gradients during an evaluation, name the parameters in `keep_trainable`, such as "
    "`keep_trainable='*'`. An optimizer that is built or zeroed before the forward pass also thaws its parameters."
)
_ALIASES = {"detach", "alias"}
_COPIES = {"clone", "_to_copy"}
_OVERWRITES = {"zero", "_foreach_zero", "fill", "copy"}


class _Content:
    """What a stand-in shares with its aliases, such as ``grad.data``. It has a value once it has been overwritten."""

    def __init__(self, parameter: nn.Parameter | None) -> None:
        self.parameter = None if parameter is None else weakref.ref(parameter)
        self.value: Tensor | None = None


class MissingGradient(DataLessTensor):
    """Can be zeroed, overwritten, copied and moved. Reading it raises, where ``None`` would be passed over silently."""

    content: _Content

    @classmethod
    def attach_to(cls, parameter: nn.Parameter) -> None:
        is_attached = isinstance(parameter.grad, cls) and parameter.grad.content.value is None
        if not is_attached and parameter.layout == torch.strided:
            dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
            parameter.grad = cls._like(parameter, _Content(parameter), dtype)

    @classmethod
    def _like(cls, tensor: Tensor, content: _Content, dtype: Any = None, device: Any = None) -> "MissingGradient":
        stand_in = cls(tensor.shape, tensor.stride(), 0, dtype or tensor.dtype, device or tensor.device)
        stand_in.content = content
        return stand_in

    def value(self) -> Tensor:
        if self.content.value is None:
            raise RuntimeError(_MESSAGE)
        return self.content.value

    def become_zero(self) -> None:
        self.content.value = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        parameter = None if self.content.parameter is None else self.content.parameter()
        if parameter is not None and getattr(parameter.grad, "content", None) is self.content:
            parameter.grad = self.content.value

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        name = describe(func).name
        target = args[0]
        kwargs = kwargs or {}
        if name in _ALIASES:
            return cls._like(target, target.content)
        if name in _COPIES and target.content.value is None:
            return cls._like(target, _Content(None), kwargs.get("dtype"), kwargs.get("device"))
        if name in _OVERWRITES or (func is torch.ops.aten.mul_.Tensor and _is_zero(args[1])):
            for tensor in target if isinstance(target, (list, tuple)) else [target]:
                if isinstance(tensor, cls):
                    tensor.become_zero()
        args, kwargs = map_tensors((args, kwargs), lambda tensor: tensor.value() if isinstance(tensor, cls) else tensor)
        return func(*args, **kwargs or {})

    # Torch would refuse these for any subclass, without the cause.

    def numpy(self, **options: Any) -> Any:
        return self.value().numpy(**options)

    def tolist(self) -> Any:
        return self.value().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"MissingGradient(shape={tuple(self.shape)})"


def _is_zero(factor: Any) -> bool:
    return isinstance(factor, (int, float)) and factor == 0
