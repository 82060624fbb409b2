"""The tensors that ``fn`` runs on while it is recorded. They behave like real ones, but hold no data."""

from typing import Any, NoReturn, Protocol

from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad.ops._forward.layouts import Layout
from lightning_inputgrad.ops._forward.memory import Memory
from lightning_inputgrad.ops._forward.values import Unsupported, Value


class Recording(Protocol):
    def fail(self, reason: str) -> NoReturn:
        """Give up on the forward path, even if ``fn`` catches the exception."""


class Placeholder(torch_private.DispatchOnlyTensor):
    """``value`` holds until the next write to its ``memory``."""

    tape: Recording
    form: Layout
    value: Value
    memory: Memory
    writes: int

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        culprit = next((arg for arg in args if isinstance(arg, cls)), None)
        if culprit is None:
            raise Unsupported("A placeholder was used outside its recording")
        culprit._refuse()  # noqa: SLF001

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        self.tape.fail("`fn` reads the data or the graph of a tensor, sets a hook on it, or uses it in another thread")

    def register_hook(self, hook: Any) -> None:
        if not torch_private.is_fabrics_guard(hook):
            self._refuse()

    # None of these passes through the dispatcher, where the tape would see it.
    register_post_accumulate_grad_hook = retain_grad = backward = _refuse
    numpy = tolist = data_ptr = untyped_storage = __dlpack__ = __deepcopy__ = __reduce_ex__ = _refuse
    __repr__ = _refuse  # type: ignore[assignment]
    grad_fn = property(_refuse)
    data = property(Tensor.detach, _refuse)
