"""Recording what ``fn`` does to its input, without computing it.

``fn`` runs once, on a placeholder with the shape and strides of all rows. So it never sees a chunk, and whatever it
derives from the number of rows, or holds for each row, is right. The placeholder requires grad, as the input does under
the other engine.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad.ops._forward.memory import Layout, Memory, layouts_of_result
from lightning_inputgrad.ops._forward.program import COMPLEX, Program, Value
from lightning_inputgrad.ops._forward.recorder import Effects, Recorder, Recording, storage_of, tensors_among
from lightning_inputgrad.ops._forward.rules import generic, rule_of
from lightning_inputgrad.ops._forward.rules.operands import detached
from lightning_inputgrad.ops._forward.rules.registry import Rule
from lightning_inputgrad.ops._points import Points
from lightning_inputgrad.ops._protocol import Unsupported


def record(fn: Callable[..., list[Tensor]], points: Points, x: Tensor, joins: bool, effects: Effects) -> Recording:
    """Record ``fn`` on the ``points``, whose matrix is ``x``. If it ``joins``, its members make one output.

    Raises ``Unsupported`` if ``fn`` cannot be carried forward.
    """
    program = Program(points.count, points.width, points.rows, x.dtype, x.device)
    tape = Tape(program, effects)
    program.finish(tape.guarded(lambda: tape.follow(fn, points, Layout.of(x)._replace(offset=0), joins)))
    constants = [program.tensors[source.slot] for source in program.sources[1:]]
    program.tensors.clear()
    return Recording(program, constants)


class Placeholder(torch_private.DataLessTensor):
    """Behaves like a real tensor, but holds no data. ``value`` holds until the next write to its ``memory``."""

    tape: "Tape"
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


class Tape(Recorder):
    def __init__(self, program: Program, effects: Effects) -> None:
        super().__init__(effects)
        self.program = program
        # The real tensors that `fn` has assigned into, by their storage.
        self._adopted: dict[int, tuple[Memory, Any]] = {}
        self._read_only: list[Memory] = []

    def follow(self, fn: Callable[..., list[Tensor]], points: Points, layout: Layout, joins: bool) -> list[Value]:
        """The outputs."""
        program = self.program
        x = self._placeholder(program.values[0], layout).requires_grad_()
        self._input = weakref.ref(x)
        arguments = points.arguments(x)
        self._read_only = list(map(self._memory_of, arguments))
        program.arguments = [self._value_of(argument).slot for argument in arguments]
        members = fn(*arguments)
        if not all(map(self._is_traced, members)) and not joins:
            self.fail("a result is not computed from the input")
        matrices = [points.matrix(members)] if joins else [points.matrix([member]) for member in members]
        if not all(self._is_traced(matrix) and self._value_of(matrix).degree for matrix in matrices):
            self.fail("a result is not computed from the input")
        program.members = [self._value_of(member).slot for member in (matrices if joins else members)]
        outputs = list(map(self._value_of, matrices))
        if any((output.axis, output.laps) != (0, 1) for output in outputs):
            self.fail("a result has its points in another order than the input")
        return outputs

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        operation = torch_private.describe(func)
        if operation.is_view and type(args[0]) is not Placeholder:
            return self.run_for_real(func, operation, args, kwargs)
        if operation.name == "detach":  # autograd calls this too, for each result that it saves
            source = args[0]
            return self._placeholder(source.value, source.form, self._memory_of(source), source.writes)
        tensors = list(tensors_among((*args, *kwargs.values())))
        if not any(map(self._is_traced, tensors)):
            return self.run_for_real(func, operation, args, kwargs)
        try:
            return self._record(func, operation, args, kwargs, tensors)
        except Exception as error:
            self.fail(f"{func}: {error}")

    def _is_traced(self, tensor: Tensor) -> bool:
        return type(tensor) is Placeholder or bool(self._adopted and storage_of(tensor) in self._adopted)

    def _record(self, func: Any, operation: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        program, rule = self.program, rule_of(operation)
        if torch_private.is_in_backward():
            raise Unsupported("it is part of a derivative that `fn` takes itself")
        self.check_grad_mode()
        if rule is None:
            raise Unsupported("it has no forward rule")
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
        if operation.is_view and args[0].memory.content is None and args[0].writes != args[0].memory.writes:
            # After a write, autograd repeats the steps to a view. This result fails only if it is read.
            stale = [self._placeholder(args[0].value, layout, args[0].memory, -1) for layout in layouts]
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
        if rule.primitive and not is_plain:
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
            operands.append(arg)
        return operands

    def _memory_of(self, tensor: Tensor) -> Memory:
        if not isinstance(tensor, Placeholder):
            return self._adopted[storage_of(tensor)][0]
        if tensor.tape is not self:
            raise Unsupported("it uses a placeholder of another call")
        return tensor.memory

    def _value_of(self, tensor: Tensor) -> Value:
        memory = self._memory_of(tensor)
        if isinstance(tensor, Placeholder) and tensor.writes == memory.writes:
            value = tensor.value
        else:
            value = memory.read(self.program, Layout.of(tensor))
        # However it came to be a leaf, autograd does not look behind it.
        is_cut = tensor.is_leaf and not (tensor is self._input() and tensor.requires_grad)
        if is_cut and tensor.requires_grad and (value.degree or not value.has_gradient):
            raise Unsupported("it uses a detached tensor that requires grad again")
        return detached(self.program, value) if is_cut else value

    def _adopt(self, target: Tensor) -> None:
        """``fn`` assigns into a real tensor, such as ``torch.zeros(N, 3)``. From now on that stands for a value."""
        program, base, key = self.program, torch_private.base_of(target), storage_of(target)
        if (
            key not in self._fresh
            or base.requires_grad
            or not base.ndim
            or len(base) not in (program.rows, program.points)
        ):
            raise Unsupported("it writes to a tensor that `fn` did not make with one row for each input row")
        content = program.constant(base.clone(), base.ndim, 0)
        # The storage is kept, so that no other gets its key.
        self._adopted[key] = Memory(content, Layout.of(base)), base.untyped_storage()
        self.made.append(weakref.ref(base))

    def _write(self, target: Tensor, value: Value, changes_layout: bool) -> Tensor:
        memory = self._memory_of(target)
        if changes_layout or memory in self._read_only:
            raise Unsupported("it changes a layout or the input in place")
        if memory.has_gradient and not target.requires_grad:
            raise Unsupported("it writes behind autograd's back")
        memory.write(self.program, Layout.of(target), value)
        if isinstance(target, Placeholder):
            target.value, target.writes = value, memory.writes
        return target

    def _placeholder(self, value: Value, layout: Layout, memory: Memory | None = None, writes: int = 0) -> Placeholder:
        placeholder = Placeholder(*layout, self.program.device)
        placeholder.tape, placeholder.value, placeholder.writes = self, value, writes
        placeholder.form, placeholder.memory = layout, memory or Memory(value, layout)
        self.made.append(weakref.ref(placeholder))
        return placeholder


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
