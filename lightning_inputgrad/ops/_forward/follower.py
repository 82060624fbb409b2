"""Runs ``fn`` against the scripts that the tape has written, at a tenth of the tape's cost.

Each call on a placeholder is compared with the script, and answered from it. The first one that no script expects ends
the run, and the tape then records ``fn`` anew.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad.ops._forward.effects import Effects
from lightning_inputgrad.ops._forward.recorder import STATE, Recorder, Recording, storage_of, tensors_among
from lightning_inputgrad.ops._forward.script import New, Real, Same, Script, TorchCall, describe_call
from lightning_inputgrad.ops._points import Points
from lightning_inputgrad.ops._protocol import Unsupported


class _Followed(NamedTuple):
    number: int


def follow(scripts: list[Script], fn: Callable[..., list[Tensor]], points: Points, effects: Effects) -> Recording:
    """Raises ``Unsupported`` unless ``fn`` does what one of the ``scripts`` says."""
    follower = Follower(scripts, effects)
    follower.guarded(lambda: follower.follow(fn, points))
    script = follower.script
    if not all(torch.equal(follower.inputs[number], values) for number, values in script.fixed.items()):
        raise Unsupported("`fn` uses other indices than before")
    return Recording(script.program, script.constants_for(follower.inputs))


class Follower(Recorder):
    """``script`` is one that has matched all calls so far, and ``inputs`` are the tensors and numbers in those."""

    def __init__(self, scripts: list[Script], effects: Effects) -> None:
        super().__init__(effects)
        self.script = scripts[0]
        self.inputs: list[Tensor] = []
        self._scripts = scripts
        self._device = self.script.program.device
        self._position = 0
        self._placeholders = 0
        # The storages of the real tensors that `fn` has assigned into.
        self._adopted: dict[int, Any] = {}

    def follow(self, fn: Callable[..., list[Tensor]], points: Points) -> None:
        arguments = points.with_attributes(self._result(self._next_call((), []).result, ()))
        with self.python_calls():
            members = fn(*arguments)
        self._next_call(describe_call(None, tuple(members), {}, [], []), [])

    def call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        is_ours = args and hasattr(args[0], STATE)
        if not (is_ours or any(hasattr(tensor, STATE) for tensor in tensors_among((*args, *kwargs.values())))):
            return func(*args, **kwargs)
        tensors: list[Tensor] = []
        numbers: list[Any] = []
        call = self._next_call(describe_call(func, args, kwargs, tensors, numbers), numbers)
        if call.adopts:
            before = self._adopt(tensors.pop(0))
            self.inputs += [before, *tensors, before]
        else:
            self.inputs += tensors
        for tensor in tensors:
            self._refuse_adopted(tensor)
            self.use(tensor)
        if call.numbers is None:
            self.inputs.append(_as_tensor(repr(numbers[0]), numbers[0], self.script.program.dtype, self._device))
        if type(call.result) is Real:
            return func(call.result.layout.empty(self._device), *args[1:], **kwargs)
        return self._result(call.result, args)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        operation = torch_private.describe(func)
        for tensor in tensors_among((*args, *(kwargs or {}).values())):
            if hasattr(tensor, STATE):
                self.fail(f"{func}: it is called past Python")
            self._refuse_adopted(tensor)
        if "attention" in operation.name:
            self.fail(f"{func}: it has no second derivative")
        return self.run_for_real(func, operation, args, kwargs or {})

    def _next_call(self, key: tuple, numbers: list[Any]) -> TorchCall:
        position = self._position
        self._position += 1
        for script in (self.script, *self._scripts):
            if script is self.script or script.calls[:position] == self.script.calls[:position]:
                call = script.calls[position]
                if call.key == key and (call.numbers is None or call.numbers == tuple(numbers)):
                    self.script = script
                    return call
        return self.fail("`fn` makes other calls than before")

    def _result(self, result: Any, args: tuple) -> Any:
        kind = type(result)
        if kind is New:
            return self.placeholder(self._new_state(), result.layout, self._device, requires_grad=result.requires_grad)
        if kind is Same:
            return list(tensors_among(args))[result.position]
        return result[0]([self._result(item, args) for item in result[1:]]) if kind is list else result

    def _new_state(self) -> _Followed:
        self._placeholders += 1
        return _Followed(self._placeholders - 1)

    def _adopt(self, target: Tensor) -> Tensor:
        """As on the tape, a real tensor that ``fn`` assigns into becomes a placeholder. Returns a copy of it."""
        if storage_of(target) not in self._fresh or torch_private.base_of(target) is not target:
            self.fail("it writes to a tensor that `fn` did not make")
        before = target.clone()
        self._adopted[storage_of(target)] = target.untyped_storage()
        self.adopt(target, self._new_state())
        return before

    def _refuse_adopted(self, tensor: Tensor) -> None:
        if self._adopted and storage_of(tensor) in self._adopted:
            self.fail("it reads an older view of a tensor that it has assigned into")


@lru_cache(256)
def _as_tensor(text: str, number: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The ``text`` keeps 0.0 and -0.0 apart."""
    with torch_private.without_dispatch_modes():
        return torch.full((), number, dtype=dtype, device=device)
