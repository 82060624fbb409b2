"""What the tape has learnt about ``fn``, in a form that later calls can check quickly.

The tape costs a millisecond or two, because it applies a rule to each ATen operation. So it also lists the Python calls
that led to those operations. For ``torch.tanh(F.linear(x, w, b))`` that script reads::

    F.linear(placeholder 0, a (64, 2) tensor, a (64,) tensor) -> placeholder 1
    torch.tanh(placeholder 1) -> placeholder 2

If ``fn`` makes the same calls again, the tape would build the same program. ``Follower`` checks just that, and needs to
know none of torch's functions. The real tensors and numbers in the calls are the script's *inputs*, and may change.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad.ops._forward.memory import Layout
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.recorder import STATE, tensors_among
from lightning_inputgrad.ops._forward.rules.registry import Rule
from lightning_inputgrad.ops._protocol import Unsupported

_LITERALS = {bool, str, type(None), type(Ellipsis), torch.dtype, torch.device, torch.memory_format, torch.layout}


class TorchCall(NamedTuple):
    """One call of a torch function that got a placeholder."""

    # The function, and its arguments without their values.
    key: tuple
    # The Python numbers among the arguments, or `None` if the only one is an input.
    numbers: tuple | None
    # A `New` placeholder, the `Same` tensor as an argument, a `Real` tensor, a plain value, or a sequence of those.
    result: Any
    # Whether it assigns into the real tensor that is its first argument.
    adopts: bool = False


class New(NamedTuple):
    layout: Layout
    requires_grad: bool


class Same(NamedTuple):
    position: int


class Real(NamedTuple):
    """As from ``zeros_like``. The call is made for real, on an empty tensor of this layout."""

    layout: Layout


class Input(NamedTuple):
    """Stands for the script's input of that number."""

    number: int


class Derived(NamedTuple):
    """Stands for a result of an ATen operation on inputs, such as the reciprocal of a variance."""

    func: Any
    args: list
    kwargs: dict
    position: int


def _value_of(source: Any, inputs: list[Any]) -> Any:
    if type(source) is Input:
        return inputs[source.number]
    if type(source) is Derived:
        result = source.func(*_value_of(source.args, inputs), **source.kwargs)
        return result if isinstance(result, Tensor) else result[source.position]
    return [_value_of(item, inputs) for item in source] if type(source) is list else source


@dataclass
class Script:
    """The calls of ``fn`` for inputs of one shape, and the program that they make."""

    points: int
    calls: list[TorchCall]
    program: Program
    # What each constant of the program is.
    constants: list[Input | Derived | Tensor]
    # Inputs whose values have gone into the program, such as indices, by their number.
    fixed: dict[int, Tensor]

    def constants_for(self, inputs: list[Any]) -> list[Tensor]:
        return _value_of(self.constants, inputs)

    def resized(self, other: "Script", points: int) -> "Script | None":
        """The script for a number of ``points`` between ours and the ``other``'s, if only the sizes follow from it."""

        def scaled(ours: Any, theirs: Any) -> Any:
            if isinstance(ours, (tuple, list)) and type(ours) is type(theirs) and len(ours) == len(theirs):
                parts = [one if one == two else scaled(one, two) for one, two in zip(ours, theirs, strict=True)]
                return getattr(type(ours), "_make", type(ours))(parts)
            is_proportional = type(ours) is type(theirs) is int and ours * other.points == theirs * self.points
            if not is_proportional or ours * points % self.points:
                raise Unsupported
            return ours * points // self.points

        with suppress(Unsupported, RuntimeError):  # the second comes from comparing tensors that are no single numbers
            if not self.fixed and self.constants == other.constants:
                return replace(self, points=points, calls=scaled(self.calls, other.calls))
        return None


def describe_call(func: Any, args: tuple, kwargs: dict, tensors: list[Tensor], numbers: list[Any]) -> tuple:
    """The key of a call. Its real tensors and its numbers are appended to the two lists."""
    modes = torch.is_grad_enabled(), torch_private.is_autocast_on(), torch_private.is_in_custom_forward()
    return func, modes, tuple(kwargs), _described((*args, *kwargs.values()) if kwargs else args, tensors, numbers)


def _described(items: Sequence[Any], tensors: list[Tensor], numbers: list[Any]) -> tuple:
    key: list[Any] = []
    for item in items:
        kind = type(item)
        if isinstance(item, Tensor):
            if (state := getattr(item, STATE, None)) is not None:
                key.append(state.number)
            else:
                tensors.append(item)
                key.append((item.shape, item.stride(), item.dtype, item.device, item.requires_grad))
        elif kind in _LITERALS:
            key.append((item,))
        elif isinstance(item, (int, float, complex)):
            numbers.append(item)
            key.append(kind)
        elif kind is slice:
            key.append((slice, _described((item.start, item.stop, item.step), tensors, numbers)))
        elif isinstance(item, (list, tuple)):
            key.append((kind, _described(item, tensors, numbers)))
        else:
            key.append(object())  # it equals nothing, so no later call follows the script
    return tuple(key)


class ScriptWriter:
    """Takes notes for the tape. Whatever a later call could not repeat sets ``obstacle``, and the tape goes on."""

    def __init__(self) -> None:
        self.obstacle: str | None = None
        self._placeholders = 0
        self._calls: list[TorchCall] = []
        self._inputs = 0
        # Where each real tensor of the running call comes from, by its id. Holding the tensor keeps that id taken.
        self._origins: dict[int, tuple[Any, Tensor]] = {}
        self._constants: dict[int, Any] = {}
        self._fixed: dict[int, Tensor] = {}
        # What the running call has done.
        self.operations: list[Rule] = []
        self._adopts = False
        self._has_side_effect = False

    def give_up(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def _number(self, tensor: Tensor) -> None:
        getattr(tensor, STATE).number = self._placeholders
        self._placeholders += 1

    def note_arguments(self, arguments: list[Tensor]) -> None:
        self._calls.append(TorchCall((), (), self._result(arguments, [])))

    def note_call(self, func: Any, args: tuple, kwargs: dict, program: Program, run: Callable[[], Any]) -> Any:
        """Make the call by ``run``, and note it."""
        tensors: list[Tensor] = []
        numbers: list[Any] = []
        key = describe_call(func, args, kwargs, tensors, numbers)
        self._origins = {}
        for tensor in tensors:
            self._add_input(tensor)
        if len(self._origins) < len(tensors) or not (getattr(func, "__module__", None) or "torch").startswith("torch"):
            self.give_up(f"{func} is not torch's own, or gets one tensor twice")
        given = list(tensors_among(args))
        self.operations = []
        self._adopts = self._has_side_effect = False
        first_slot = len(program.values)
        result = run()
        new = [slot for slot in range(first_slot, len(program.values)) if slot in program.tensors]
        for slot in new:
            tensor = program.tensors[slot]
            self._constants[slot] = self._origins.get(id(tensor), (tensor,))[0]
        # An operation such as `x * 0.5` makes a constant of its number, and does nothing else with it.
        is_single = len(self.operations) == 1
        number_slots = [slot for slot in new if slot in program.operand_numbers]
        takes_any_number = is_single and [program.operand_numbers[slot] for slot in number_slots] == numbers != []
        if takes_any_number:
            self._constants[number_slots[0]] = self._new_input()
        if is_single and self.operations[0].is_factory and not hasattr(result, STATE):
            described = Real(Layout.of(args[0]))
        else:
            described = self._result(result, given)
            if self._has_side_effect:
                self.give_up(f"{func} draws random numbers, or writes to a tensor")
        self._calls.append(TorchCall(key, None if takes_any_number else tuple(numbers), described, self._adopts))
        return result

    def note_adoption(self, target: Tensor, before: Tensor, is_first_argument: bool) -> None:
        """``fn`` assigns into the real tensor ``target``, of which ``before`` is a copy."""
        if not is_first_argument:
            self.give_up("it assigns through a view of a real tensor")
        self._adopts = True
        self._add_input(before)
        self._number(target)

    def _add_input(self, tensor: Tensor) -> None:
        self._origins[id(tensor)] = self._new_input(), tensor

    def _new_input(self) -> Input:
        self._inputs += 1
        return Input(self._inputs - 1)

    def note_operand(self, tensor: Tensor) -> None:
        if id(tensor) not in self._origins:
            self.give_up("it uses a tensor that was not passed to it from Python")

    def note_operation(self, func: Any, args: tuple, kwargs: dict, result: Any) -> None:
        """A real operation inside a call, as when a layer transposes its weight."""
        operation = torch_private.describe(func)
        self._has_side_effect |= bool(operation.written) or operation.is_random
        results = list(tensors_among([result]))
        if (not results and list(tensors_among(args))) or list(tensors_among(list(kwargs.values()))):
            self.give_up(f"{func} reads a value")
        sources = [] if operation.name == "lift_fresh" else self._sources_of(args)
        is_constant = all(
            isinstance(self._sources_of(tensor), Tensor) for tensor in tensors_among(args if sources else ())
        )
        for position, tensor in enumerate(results):
            self._origins[id(tensor)] = tensor if is_constant else Derived(func, sources, kwargs, position), tensor

    def _sources_of(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            self.note_operand(item)
            return self._origins.get(id(item), (None,))[0]
        return list(map(self._sources_of, item)) if isinstance(item, (list, tuple)) else item

    def fix(self, tensor: Tensor) -> None:
        """The values of this tensor decide which steps the program has."""
        origin = self._sources_of(tensor)
        if type(origin) is Input and tensor.is_cpu:
            self._fixed[origin.number] = tensor.detach().clone()
        elif not isinstance(origin, Tensor):
            self.give_up("its steps depend on the values of a tensor")

    def _result(self, result: Any, given: list[Tensor]) -> Any:
        if isinstance(result, Tensor):
            for position, tensor in enumerate(given):
                if tensor is result:
                    return Same(position)
            if hasattr(result, STATE):
                self._number(result)
                return New(Layout.of(result), result.requires_grad)
            self.give_up("it returns a real tensor")
        elif isinstance(result, (tuple, list)) and list(tensors_among(result)):
            return [type(result), *(self._result(item, given) for item in result)]
        elif not isinstance(result, (int, float, tuple, *_LITERALS)):
            self.give_up("it returns an object")
        return result

    def note_members(self, members: list[Tensor]) -> None:
        """They are what ``fn`` has returned."""
        self._calls.append(TorchCall(describe_call(None, tuple(members), {}, [], []), (), None))

    def script(self, program: Program) -> Script | str:
        """The script, or the reason why there is none."""
        if self.obstacle:
            return self.obstacle
        constants = [self._constants.get(source.slot, program.tensors[source.slot]) for source in program.sources[1:]]
        return Script(program.points, self._calls, program, constants, self._fixed)
