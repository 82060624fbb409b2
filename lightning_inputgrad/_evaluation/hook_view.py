"""How a frozen model looks to hooks: as it would without us.

Hooks need grad mode on, so that they can differentiate by inputs, and therefore frozen parameters. Yet many choose
parameters by ``requires_grad``, write to them in place or call ``numpy()``, all of which assume the opposite.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_inputgrad._evaluation.freezing import Freeze, Original
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.patching import SharedSetting, overridden

_FLAG: Any = Tensor.requires_grad
_GRAD: Any = Tensor.grad
_SETTERS = (_FLAG.__set__, Tensor.requires_grad_)
_NEED_THE_FLAG = (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook)
_EXPORTS = {"numpy", "__array__", "__dlpack__", "__deepcopy__"}
_WRITING_OPERATORS = {
    "__setitem__",
    *(f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "mod")),
}


class HookView(TorchFunctionMode):
    """Costs a few microseconds for each operation, so steps and data loading stay outside it."""

    def __init__(self, freeze: Freeze) -> None:
        super().__init__()
        self._freeze = freeze

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        return self._call(func, args, kwargs)

    @torch.compiler.disable
    def _call(self, func: Any, args: tuple, kwargs: dict) -> Any:
        name = getattr(func, "__name__", "")
        original = self._freeze.originals.get(id(args[0])) if args else None
        if original is not None:
            if func == _FLAG.__get__:
                return original.requires_grad
            if func == _GRAD.__get__ and original.grad is not None and original.has_no_other_grad():
                return original.grad.clone()  # a copy, because the hook may zero it
            if func in _SETTERS:
                return self._set_flag(original, func, args, kwargs)
            if func in _NEED_THE_FLAG:
                with original.with_users_flag():
                    return func(*args, **kwargs)
        if name in _EXPORTS and (name != "__deepcopy__" or not args[0].is_leaf):
            return func(args[0].detach(), *args[1:], **kwargs)
        is_in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if self._holds_leaf(next(iter((*args, *kwargs.values())), None) if is_in_place else kwargs.get("out")):
            with torch.no_grad():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _set_flag(self, original: Original, setter: Any, args: tuple, kwargs: dict) -> Any:
        # It takes effect as well, since a hook may unfreeze a layer for the steps.
        result = setter(*args, **kwargs)
        original.requires_grad = original.parameter.requires_grad
        return result

    def _holds_leaf(self, target: Any) -> bool:
        """Whether a write to ``target`` would raise in grad mode, or give a frozen parameter a history."""
        if isinstance(target, (list, tuple)):
            return any(map(self._holds_leaf, target))
        if not isinstance(target, Tensor):
            return False
        base = torch_private.base_of(target)
        return id(base) in self._freeze.originals or (base.is_leaf and base.requires_grad)


class using_view:
    """Hooks inside the block get ``view``, or with ``None`` the model as it is."""

    def __init__(self, view: HookView | None) -> None:
        self._view = view

    def __enter__(self) -> None:
        self._previous = torch_private.swap_function_mode(HookView, self._view)

    def __exit__(self, *_: object) -> None:
        torch_private.swap_function_mode(HookView, self._previous)


# --- TorchScript, which writes the flags from C++, where the view does not answer ---

_exported: list[Freeze] = []


@contextmanager
def exporting_with_users_flags(freeze: Freeze) -> Iterator[None]:
    _exported.append(freeze)
    try:
        with _PATCHED_SAVES:
            yield
    finally:
        _exported.remove(freeze)


def _patched_saves() -> AbstractContextManager:
    kind = torch_private.ScriptModule
    names = ("save", "save_to_buffer") if kind else ()
    return overridden(*[(kind, name, _saving_users_flags(vars(kind)[name])) for name in names])


def _saving_users_flags(save: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with using_view(None), ExitStack() as stack:
            for freeze in reversed(_exported):
                for original in freeze.originals.values():
                    if original.parameter.is_leaf:
                        stack.enter_context(original.with_users_flag())
            return save(*args, **kwargs)

    return wrapper


_PATCHED_SAVES = SharedSetting(_patched_saves)
