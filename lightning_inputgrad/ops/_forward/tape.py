"""Records what ``fn`` does to its input, without computing it.

``fn`` runs once, on a placeholder with the shape and strides of all rows. So it never sees a chunk, and whatever it
derives from the number of rows, or holds for each row, is right. Each ATen operation on a placeholder goes to its rule,
which adds steps to the program. For ``torch.tanh(F.linear(x, w, b))``::

    aten.t(w)                  no placeholder, so it runs for real
    aten.addmm(b, x, w.t())    the rule adds a `Linear` step, with `w` and `b` as constants
    aten.tanh(...)             the rule adds a `Pointwise` step
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.patching import replaced
from lightning_inputgrad.ops._forward.effects import Effects
from lightning_inputgrad.ops._forward.memory import Layout, Memory, layouts_of_result
from lightning_inputgrad.ops._forward.program import COMPLEX, Program, Value
from lightning_inputgrad.ops._forward.recorder import STATE, Recorder, Recording, storage_of, tensors_among, users_line
from lightning_inputgrad.ops._forward.rules import generic, rule_of
from lightning_inputgrad.ops._forward.rules.operands import OperandNumber, detached
from lightning_inputgrad.ops._forward.rules.registry import Rule
from lightning_inputgrad.ops._forward.script import Script, ScriptWriter
from lightning_inputgrad.ops._points import Points
from lightning_inputgrad.ops._protocol import Unsupported

_DATA: Any = Tensor.data
_GRAD_FN: Any = Tensor.grad_fn
# These read the data or the graph of a tensor, and none passes through the dispatcher, where the rules would see it.
_REFUSED = {
    *(Tensor.register_hook, Tensor.register_post_accumulate_grad_hook, Tensor.retain_grad, Tensor.backward),
    *(Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.data_ptr, Tensor.untyped_storage, Tensor.__dlpack__),
    *(Tensor.__deepcopy__, Tensor.__reduce_ex__, Tensor.__repr__, _GRAD_FN.__get__, _DATA.__set__),
}


def record(
    fn: Callable[..., list[Tensor]], points: Points, x: Tensor, joins: bool, effects: Effects
) -> tuple[Recording, Script | str]:
    """Record ``fn`` on the ``points``, whose matrix is ``x``. If it ``joins``, its members make one output.

    Raises ``Unsupported`` if ``fn`` cannot be carried forward. Beside the recording stands a script for later calls,
    or the reason why there is none.
    """
    program = Program(points.count, points.width, points.rows, x.dtype, x.device)
    tape = Tape(program, effects)
    program.finish(tape.guarded(lambda: tape.follow(fn, points, Layout.of(x)._replace(offset=0), joins)))
    constants = [program.tensors[source.slot] for source in program.sources[1:]]
    script = tape.writer.script(program)
    program.forget_tensors()
    return Recording(program, constants), script


@dataclass
class _Traced:
    """What a placeholder stands for. ``value`` holds until the next write to its ``memory``."""

    layout: Layout
    value: Value
    memory: Memory
    writes: int
    # Its place in the script.
    number: int = -1


def _state_of(tensor: Tensor) -> Any:
    return getattr(tensor, STATE, None)


class Tape(Recorder):
    """Builds one ``program`` during one run of ``fn``, and has its ``writer`` note the script of that run."""

    def __init__(self, program: Program, effects: Effects) -> None:
        super().__init__(effects)
        self.program = program
        self.writer = ScriptWriter()
        # The real tensors that `fn` has assigned into, by their storage.
        self._adopted: dict[int, tuple[Memory, Any]] = {}
        self._read_only: list[Memory] = []
        self._is_in_fn = False
        # The arguments of the Python call on a placeholder that is running.
        self._running: tuple | None = None

    def follow(self, fn: Callable[..., list[Tensor]], points: Points, layout: Layout, joins: bool) -> list[Value]:
        """The outputs."""
        program = self.program
        x = self._placeholder(program.values[0], layout).requires_grad_()
        self._input = weakref.ref(x)
        arguments = points.arguments(x)
        self._read_only = list(map(self._memory_of, arguments))
        program.arguments = [self._value_of(argument).slot for argument in arguments]
        self.writer.note_arguments(arguments)
        with self.python_calls(), replaced(self, "_is_in_fn", True):
            members = fn(*arguments)
        self.writer.note_members(members)
        if not all(map(self._is_traced, members)) and not joins:
            self.fail("a result is not computed from the input")
        matrices = [points.matrix(members)] if joins else [points.matrix([member]) for member in members]
        if not all(self._is_traced(matrix) and self._value_of(matrix).degree for matrix in matrices):
            self.fail("a result is not computed from the input")
        if not all(map(_state_of, members)):
            self.writer.give_up("it returns a real tensor")
        program.members = [self._value_of(member).slot for member in (matrices if joins else members)]
        outputs = list(map(self._value_of, matrices))
        if any((output.axis, output.batch_repeats) != (0, 1) for output in outputs):
            self.fail("a result has its points in another order than the input")
        return outputs

    def call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        tensors = list(tensors_among((*args, *kwargs.values())))
        if self._running is not None or not any(map(self._is_traced, tensors)):
            return func(*args, **kwargs)
        if any(self._is_traced(tensor) and not _state_of(tensor) for tensor in tensors):
            self.writer.give_up("it reads an older view of a tensor that it has assigned into")
        run = partial(func, *args, **kwargs)
        if func == _DATA.__get__:
            run = args[0].detach
        elif func is Tensor.register_hook and torch_private.is_fabrics_guard(args[1]):
            return None
        elif func in _REFUSED:
            self.fail("`fn` reads the data or the graph of a tensor, or sets a hook on it")
        first_slot = len(self.program.values)
        with replaced(self, "_running", args):
            result = self.writer.note_call(func, args, kwargs, self.program, run)
        if new_slots := range(first_slot, len(self.program.values)):
            line = users_line(sys._getframe())  # noqa: SLF001
            self.program.origins |= dict.fromkeys(new_slots, f"`{getattr(func, '__name__', func)}`{line}")
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        operation = torch_private.describe(func)
        if operation.name == "detach" and (state := _state_of(args[0])):  # autograd calls this for what it saves
            return self._placeholder(state.value, state.layout, state.memory, state.writes)
        tensors = list(tensors_among((*args, *kwargs.values())))
        if not any(map(self._is_traced, tensors)) or (operation.is_view and not _state_of(args[0])):
            result = self.run_for_real(func, operation, args, kwargs)
            if self._running is not None:
                self.writer.note_operation(func, args, kwargs, result)
                if operation.name == "t" and args[0].ndim == 2:
                    self.program.transposes[id(result)] = args[0], result
            return result
        if self._running is None and self._is_in_fn:
            self.writer.give_up("it calls an operation past Python")
        try:
            with torch_private.without_function_modes():
                return self._record(func, operation, args, kwargs, tensors)
        except Exception as error:
            self.fail(f"{func}: {error}")

    def _is_traced(self, tensor: Tensor) -> bool:
        return hasattr(tensor, STATE) or bool(self._adopted and storage_of(tensor) in self._adopted)

    def _record(self, func: Any, operation: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        program = self.program
        rule = rule_of(operation)
        if torch_private.is_in_backward():
            raise Unsupported("it is part of a derivative that `fn` takes itself")
        if not torch.is_grad_enabled() or torch_private.is_in_custom_forward():
            raise Unsupported("it runs under `no_grad` or in a custom autograd function")
        if rule is None:
            raise Unsupported("it has no forward rule")
        self.writer.operations.append(rule)
        if rule.is_factory:
            stand_in = Layout.of(args[0]).empty(program.device)
            return self.run_for_real(func, operation, (stand_in, *args[1:]), kwargs)
        if operation.written and operation.written[-1][0] and not rule.writes_scratch:
            raise Unsupported("it writes to an argument other than the first")
        if kwargs and kwargs.get("device", program.device) not in (program.device, None):
            raise Unsupported("it changes the device")
        in_place = operation.functional is not func
        if in_place and not self._is_traced(args[0]):
            self._adopt(args[0])
        layouts = [Layout.of(args[0])] if in_place else layouts_of_result(func, args, kwargs)
        state = _state_of(args[0]) if operation.is_view else None
        if state and state.memory.content is None and state.writes != state.memory.writes:
            # After a write, autograd repeats the steps to a view. This result fails only if it is read.
            stale = [self._placeholder(state.value, layout, state.memory, -1) for layout in layouts]
            return stale if rule.returns_list else stale[0]
        follows = _is_inexact(layouts[0].dtype) and any(tensor.requires_grad for tensor in tensors)
        is_complex = layouts[0].dtype.is_complex or any(tensor.is_complex() for tensor in tensors)
        if is_complex and (in_place or not rule.takes_complex):
            raise Unsupported("it has no forward rule for complex numbers")
        values = self._apply_rule(rule, operation.functional, args, kwargs, layouts[0].dtype, follows)
        if follows and layouts[0].dtype not in (program.dtype, COMPLEX[program.dtype]):
            raise Unsupported("it changes the dtype")
        for value, layout in zip(values, layouts, strict=True):
            if isinstance(value, Value) and (
                (value.shape, value.dtype) != (layout.shape, layout.dtype) or 0 in value.shape
            ):
                raise Unsupported("its result is empty, or has another shape or dtype than its rule's")
        if in_place:
            return self._write(args[0], values[0], torch.Tag.inplace_view in func.tags)
        is_view = operation.is_view or rule.is_view
        shared = (memory := self._memory_of(args[0]), memory.writes) if is_view else ()
        pairs = zip(values, layouts, strict=True)
        results = [
            self._placeholder(value, layout, *shared) if isinstance(value, Value) else value.detach()
            for value, layout in pairs
        ]
        return results if len(results) > 1 or rule.returns_list else results[0]

    def _apply_rule(self, rule: Rule, func: Any, args: tuple, kwargs: dict, dtype: torch.dtype, follows: bool) -> list:
        """``follows`` says whether autograd follows the result."""
        program = self.program
        is_plain = not follows and rule.is_pointwise and not rule.is_copy
        if rule.composite and not is_plain:
            had_poles = program.has_poles
            # With autograd, which must follow what the rule does to a weight.
            with torch.overrides.enable_reentrant_dispatch(), self:
                result = rule.composite(*args, **kwargs)
            if rule.is_bounded:
                program.has_poles = had_poles
            if result is not NotImplemented:
                return self._operands(result if isinstance(result, tuple) else [result])
        operands = self._operands(args)
        if rule.reads_constants:
            for tensor in tensors_among(operands):
                if not tensor.requires_grad:  # a trainable one is a table to look up
                    self.writer.fix(tensor)
        if rule.primitive and not is_plain:
            if rule.takes_any_number:
                operands[:2] = [OperandNumber(item) if type(item) in (int, float) else item for item in operands[:2]]
            result = rule.primitive(program, *operands, **kwargs)
            return result if isinstance(result, list) else [result]
        return [generic.apply(program, func, rule, operands, kwargs, dtype, follows)]

    def _operands(self, args: Sequence[Any]) -> list[Any]:
        operands: list[Any] = []
        for arg in args:
            if isinstance(arg, (list, tuple)):
                arg = self._operands(arg)
            elif isinstance(arg, Tensor):
                if self._is_traced(arg):
                    arg = self._value_of(arg)
                else:
                    self.use(arg)
                    self.writer.note_operand(arg)
            operands.append(arg)
        return operands

    def _memory_of(self, tensor: Tensor) -> Memory:
        state = _state_of(tensor)
        return state.memory if state else self._adopted[storage_of(tensor)][0]

    def _value_of(self, tensor: Tensor) -> Value:
        memory = self._memory_of(tensor)
        if (state := _state_of(tensor)) and state.writes == memory.writes:
            value = state.value
        else:
            value = memory.read(self.program, Layout.of(tensor))
        # However it came to be a leaf, autograd does not look behind it.
        is_cut = tensor.is_leaf and not (tensor is self._input() and tensor.requires_grad)
        if is_cut and tensor.requires_grad and (value.degree or not value.has_gradient):
            raise Unsupported("it uses a detached tensor that requires grad again")
        return detached(self.program, value) if is_cut else value

    def _adopt(self, target: Tensor) -> None:
        """``fn`` assigns into a real tensor, such as ``torch.zeros(N, 3)``. From now on that stands for a value."""
        program = self.program
        base = torch_private.base_of(target)
        key = storage_of(target)
        has_rows = base.ndim and len(base) in (program.rows, program.points)
        if key not in self._fresh or base.requires_grad or not has_rows:
            raise Unsupported("it writes to a tensor that `fn` did not make with one row for each input row")
        before = base.clone()
        content = program.constant(before, base.ndim, 0)
        memory = Memory(content, Layout.of(base))
        # The storage is kept, so that no other gets its key.
        self._adopted[key] = memory, base.untyped_storage()
        self.adopt(base, _Traced(memory.layout, content, memory, 0))
        self.writer.note_adoption(
            base, before, is_first_argument=self._running is not None and self._running[0] is base
        )

    def _write(self, target: Tensor, value: Value, changes_layout: bool) -> Tensor:
        memory = self._memory_of(target)
        if changes_layout or memory in self._read_only:
            raise Unsupported("it changes a layout or the input in place")
        if memory.has_gradient and not target.requires_grad:
            raise Unsupported("it writes behind autograd's back")
        memory.write(self.program, Layout.of(target), value)
        if state := _state_of(target):
            state.value = value
            state.writes = memory.writes
        return target

    def _placeholder(self, value: Value, layout: Layout, memory: Memory | None = None, writes: int = 0) -> Tensor:
        state = _Traced(layout, value, memory or Memory(value, layout), writes)
        return self.placeholder(state, layout, self.program.device)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
