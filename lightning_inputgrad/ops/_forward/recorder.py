"""Runs ``fn`` on placeholders, in such a way that the run can be dropped and leaves no trace.

A placeholder has the type and the shape of a real tensor, but no data. Whatever ``fn`` computes without its input is
computed for real. ``Tape`` and ``Follower`` say what happens to the rest. This module holds the guards that they share.
"""

import gc
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.overrides import TorchFunctionMode

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.patching import called_from_user_code
from lightning_inputgrad.ops._forward.effects import Effects
from lightning_inputgrad.ops._forward.memory import Layout
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._protocol import Unsupported

T = TypeVar("T")
PLAIN_TYPES = (Tensor, nn.Parameter)
# The attribute in which a placeholder carries what its recorder knows of it.
STATE = "_inputgrad_placeholder"


class Recording(NamedTuple):
    """A program, and the tensors that its constants stand for in this call."""

    program: Program
    constants: list[Tensor]


class _Running(threading.local):
    recorder: "Recorder | None" = None


running = _Running()


class _Leftover(torch_private.DataLessTensor):
    """What a placeholder turns into if it outlives its recording."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "This tensor has no data. `fn` stored it while lightning_inputgrad was tracing `fn`, and stored the real "
            "one after it. Store intermediate results in a list, a tuple or an attribute, or return them."
        )


class _PythonCalls(TorchFunctionMode):
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return self._recorder.call(func, args, kwargs or {})


class Recorder(torch_private.DispatchMode):
    """The guards of one run. A subclass sees each of torch's Python functions, and each ATen operation."""

    def __init__(self, effects: Effects) -> None:
        super().__init__()
        # The tensors that hold no real data.
        self.made: list[weakref.ref[Tensor]] = []
        self._effects = effects
        self._failure: str | None = None
        # The storages of the real tensors that `fn` has made, and those of them that it has not used as constants.
        self._fresh: set[int] = set()
        self._writable: set[int] = set()
        # Each constant as it was used: its storage, its address, and a copy if NumPy could rewrite it unnoticed.
        self._uses: list[tuple[Tensor, Any, int, Tensor | None]] = []

    def call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def python_calls(self) -> TorchFunctionMode:
        """Inside this block, torch's Python functions go through ``call``."""
        return _PythonCalls(self)

    def placeholder(self, state: object, layout: Layout, device: torch.device, requires_grad: bool = False) -> Tensor:
        tensor = torch_private.data_less_plain_tensor(_Leftover, *layout, device, requires_grad)
        self.adopt(tensor, state)
        return tensor

    def adopt(self, tensor: Tensor, state: object) -> None:
        setattr(tensor, STATE, state)
        self.made.append(weakref.ref(tensor))

    def fail(self, reason: str) -> NoReturn:
        # Kept, because `fn` may catch the exception and take another route than it would with real data.
        self._failure = self._failure or reason + users_line(sys._getframe())  # noqa: SLF001
        raise Unsupported(self._failure) from None

    def guarded(self, run: Callable[[], T]) -> T:
        """Raises ``Unsupported`` unless the recording holds. ``run`` must let go of its placeholders."""
        running.recorder = self
        try:
            # Activation checkpointing would run parts of `fn` again later, on placeholders.
            no_checkpoints = torch.autograd.graph.disable_saved_tensors_hooks("saved tensors have hooks")
            with register_module_buffer_registration_hook(_refuse_buffer), no_checkpoints, self:
                result = run()
        except Exception as error:
            # If the fault is in `fn` itself, the run on real data raises it again, unchanged.
            self._failure = self._failure or f"`fn` raised {error!r} on a placeholder"
            traceback.clear_frames(error.__traceback__)
        finally:
            running.recorder = None
        if escaped := [tensor for made in self.made if (tensor := made()) is not None]:
            _take_back(escaped)
            self._failure = self._failure or "`fn` keeps an intermediate result, or returns one without a derivative"
        if self._failure:
            raise Unsupported(self._failure)
        for tensor, storage, address, copy in self._uses:
            is_same = storage.resizable() if copy is None else torch.equal(tensor, copy)
            if not is_same or tensor.data_ptr() != address:
                raise Unsupported("`fn` gives a tensor other data, or hands it to NumPy, after using it")
        return result

    def use(self, tensor: Tensor) -> None:
        """Call when a real tensor meets a placeholder. Its data is read later, and must be the same then."""
        if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested:
            raise Unsupported("it uses a tensor subclass or a sparse tensor")
        storage = tensor.untyped_storage()
        if self._writable:
            self._writable.discard(torch_private.key_of(storage))
        copy = None
        if not storage.resizable():  # torch pins the size of memory that it has ever shared with NumPy
            with torch_private.without_dispatch_modes():
                copy = tensor.detach().clone()
        self._uses.append((tensor, storage, tensor.data_ptr(), copy))

    def run_for_real(
        self, func: Any, operation: torch_private.OperationInfo, args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        if operation.is_view and operation.name != "lift_fresh":
            return func(*args, **kwargs)
        for position, name in operation.written:
            for target in tensors_among([args[position] if position < len(args) else kwargs.get(name)]):
                if storage_of(target) not in self._writable:
                    self.fail(f"{func}: it changes a tensor that `fn` did not make or has used already")
        if operation.is_random:
            self._effects.before_drawing(arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Generator))
        result = func(*args, **kwargs)
        if "empty" in operation.name and isinstance(result, Tensor):
            result.zero_()  # left-over NaNs would pass for computed ones
        given = set(map(storage_of, tensors_among((*args, *kwargs.values())))) if operation.name != "lift_fresh" else ()
        made = set(map(storage_of, tensors_among([result]))).difference(given)
        self._fresh |= made
        self._writable |= made
        return result


def _refuse_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    if running.recorder is not None:
        running.recorder.fail(f"`fn` assigns to the buffer {name!r}")


def _take_back(escaped: list[Tensor]) -> None:
    """Remove placeholders from the lists in which ``fn`` has collected them. Its next run appends the real tensors."""
    for tensor in escaped:
        vars(tensor).pop(STATE, None)
        if torch_private.has_no_data(tensor):
            tensor.__class__ = _Leftover
    pending: list[Any] = escaped
    while pending:
        ids = set(map(id, pending))
        holders = [holder for holder in gc.get_referrers(*pending) if holder is not pending and holder is not escaped]
        pending = [holder for holder in holders if isinstance(holder, tuple)]
        for holder in [holder for holder in holders if isinstance(holder, (list, deque))]:
            for position in reversed([position for position, item in enumerate(holder) if id(item) in ids]):
                del holder[position]
        del holders


def users_line(frame: FrameType) -> str:
    """Names the innermost line of the user's code in the running ``fn``."""
    for outer, line in traceback.walk_stack(frame):
        if outer.f_code is Recorder.guarded.__code__:
            break
        if called_from_user_code(outer):
            return f" (line {line} of {outer.f_code.co_filename})"
    return ""


def tensors_among(args: Sequence[Any]) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif isinstance(arg, (list, tuple)):
            yield from tensors_among(arg)


def storage_of(tensor: Tensor) -> int:
    """The same for all tensors that share memory, for as long as one of them lives."""
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
    return torch_private.key_of(tensor.untyped_storage()) if is_plain else id(tensor)
