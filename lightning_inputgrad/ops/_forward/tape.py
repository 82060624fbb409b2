"""Recording what ``fn`` does to its input, without computing it.

``fn`` runs once, on a placeholder with the shape of all rows. So it never sees a chunk, and whatever it derives from
the number of rows, or holds for each row, is right.
"""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad.ops._forward.jets import Chunk, Jet, Unsupported
from lightning_inputgrad.ops._forward.rules import RULES
from lightning_inputgrad.ops._forward.rules.elementwise import ELEMENTWISE
from lightning_inputgrad.ops._forward.rules.rearranging import VIEWING

# These read the shape of their argument and nothing else.
_FACTORIES = {"empty_like", "full_like", "new_empty", "new_full", "new_ones", "new_zeros", "ones_like", "zeros_like"}


class Slot(NamedTuple):
    """Stands for a jet among a step's arguments. Slot 0 is the input."""

    number: int


class Step(NamedTuple):
    rule: Callable[..., Jet | list[Jet]]
    args: list[Any]
    kwargs: dict[str, Any]
    reads: list[int]
    writes: range


def fill(args: list[Any], jets: Any) -> list[Any]:
    """Put the jets in place of their slots."""
    return [jets[arg.number] if type(arg) is Slot else fill(arg, jets) if type(arg) is list else arg for arg in args]


class _Placeholder(torch_private.DispatchOnlyTensor):
    tape: "Tape"
    slot: int
    shares_memory: bool

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        flat = (item for arg in (*args, *kwargs.values()) for item in (arg if isinstance(arg, list) else [arg]))
        tape = next(item.tape for item in flat if isinstance(item, cls))
        try:
            return tape.record(func, args, kwargs)
        except Exception as error:
            # Kept, because `fn` may catch the exception and take another route than it would with real data.
            tape.failure = tape.failure or f"{func}: {error}"
            raise Unsupported(tape.failure) from None


@cache
def _parse(func: Any) -> tuple[str, bool]:
    name = func.overloadpacket.__name__ if func.namespace == "aten" else str(func)
    return name.removesuffix("_"), name.endswith("_")


class Tape:
    """The steps from the input to the output of ``fn``. Raises ``Unsupported`` if they cannot be carried forward."""

    def __init__(self, fn: Callable[[Tensor], Tensor], x: Tensor, allow_graph: bool) -> None:
        self.steps: list[Step] = []
        self.failure: str | None = None
        self._x, self._allow_graph = x, allow_graph
        # Each rule is tried on the value of one row, which checks its arguments and yields the shape.
        self.samples: list[Jet] = []
        self._placeholders: list[weakref.ref[_Placeholder]] = []
        self._constants: list[tuple[Tensor, int]] = []
        self.output = self._trace(fn)
        self.columns = self.samples[self.output].shape[1]
        if any(placeholder() is not None for placeholder in self._placeholders):
            raise Unsupported("`fn` keeps an intermediate result, which must be a real tensor")
        if any(torch_private.version(constant) != version for constant, version in self._constants):
            raise Unsupported("`fn` changes a constant in place after using it")

    def _trace(self, fn: Callable[[Tensor], Tensor]) -> int:
        sample = Jet(self._x.new_ones(1, 1, self._x.shape[1]), Chunk(0, 1, len(self._x), summed=0))
        try:
            output = fn(self._placeholder(sample, shares_memory=True))
        except Exception as error:
            # If the fault is in `fn` itself, the run on real data raises it again, unchanged.
            raise Unsupported(self.failure or f"`fn` raised {error!r} on a placeholder") from None
        if self.failure:
            raise Unsupported(self.failure)
        if not isinstance(output, _Placeholder) or output.tape is not self:
            raise Unsupported("the result is not a tensor computed from the input")
        if output.ndim != 2 or len(output) != len(self._x) or not output.shape[1]:
            raise Unsupported("the result is not of shape (N, C)")
        return output.slot

    def record(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name, in_place = _parse(func)
        if name in _FACTORIES:
            return func(self._x.new_empty(()).expand(args[0].shape), *args[1:], **kwargs)
        if name not in RULES:
            raise Unsupported("it has no forward rule")
        if not torch.is_grad_enabled():
            raise Unsupported("it runs under `no_grad` or in a custom autograd function")
        if in_place and getattr(args[0], "shares_memory", True):
            raise Unsupported("it writes to memory that another tensor shares")
        reads: list[int] = []
        slots = self._slots(args, reads)
        arguments = fill(slots, self.samples)
        result = arguments[0] if name in ELEMENTWISE else RULES[name](*arguments, **kwargs)
        first = len(self.samples)
        samples = result if isinstance(result, list) else [result]
        outputs = [self._placeholder(sample, shares_memory=name in VIEWING) for sample in samples]
        self.steps.append(Step(RULES[name], slots, kwargs, reads, range(first, len(self.samples))))
        if name in VIEWING:
            args[0].shares_memory = True
        if in_place:
            if args[0].shape != outputs[0].shape:
                raise Unsupported("it changes a shape in place")
            args[0].slot = first
            return args[0]
        return outputs if isinstance(result, list) else outputs[0]

    def _slots(self, args: tuple | list, reads: list[int]) -> list[Any]:
        slots: list[Any] = []
        for arg in args:
            if isinstance(arg, _Placeholder):
                if arg.tape is not self:
                    raise Unsupported("it uses a placeholder of another call")
                reads.append(arg.slot)
                arg = Slot(arg.slot)
            elif isinstance(arg, (list, tuple)):
                arg = self._slots(arg, reads)
            elif isinstance(arg, Tensor):
                self._note_constant(arg)
            slots.append(arg)
        return slots

    def _note_constant(self, constant: Tensor) -> None:
        if constant.requires_grad and self._allow_graph:
            raise Unsupported("it uses a tensor that requires grad, so the result needs a graph")
        if constant.ndim and torch.promote_types(constant.dtype, self._x.dtype) != self._x.dtype:
            raise Unsupported("it changes the dtype")
        self._constants.append((constant, torch_private.version(constant)))

    def _placeholder(self, sample: Jet, shares_memory: bool) -> _Placeholder:
        if sample.stack.dtype != self._x.dtype:
            raise Unsupported("it changes the dtype")
        placeholder = _Placeholder(sample.shape, like=self._x)
        placeholder.tape, placeholder.slot, placeholder.shares_memory = self, len(self.samples), shares_memory
        self.samples.append(sample.kept())
        self._placeholders.append(weakref.ref(placeholder))
        return placeholder
