"""Recording what ``fn`` does to its input, without computing it.

``fn`` runs once, on a placeholder with the shape and strides of all rows. So it never sees a chunk, and whatever it
derives from the number of rows, or holds for each row, is right. The placeholder requires grad, as the input does under
the other engine.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.graph import leaves_behind
from lightning_inputgrad.ops._forward import analysis
from lightning_inputgrad.ops._forward.draws import Draws
from lightning_inputgrad.ops._forward.layouts import Layout, layouts_of_result
from lightning_inputgrad.ops._forward.memory import Memory
from lightning_inputgrad.ops._forward.placeholders import Placeholder
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.rules import generic, rule_of
from lightning_inputgrad.ops._forward.rules.operands import detached
from lightning_inputgrad.ops._forward.rules.registry import Rule
from lightning_inputgrad.ops._forward.values import COMPLEX, Unsupported, Value


def record(fn: Callable[[Tensor], Tensor], x: Tensor, rows: int, draws: Draws) -> Program:
    """Raises ``Unsupported`` if ``fn`` cannot be carried forward. It has then changed no tensor that outlives it."""
    tape = Tape(x, rows, draws)
    tape.follow(fn)
    if any(tensor() is not None for tensor in tape.made):
        raise Unsupported("`fn` keeps an intermediate result, which must be a real tensor")
    analysis.improve(tape.program)
    return tape.program


def _tensors_among(args: Sequence[Any]) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif isinstance(arg, (list, tuple)):
            yield from _tensors_among(arg)


class Tape(torch_private.DispatchMode):
    def __init__(self, x: Tensor, rows: int, draws: Draws) -> None:
        super().__init__()
        self.program, self._input_layout = Program(x, rows), Layout.of(x)._replace(offset=0)
        self.made: list[weakref.ref[Tensor]] = []
        self._draws = draws
        self._failure: str | None = None
        # Real tensors by their storage: those that `fn` has made, has used as constants, and has assigned into.
        self._fresh: set[int] = set()
        self._used: set[int] = set()
        self._adopted: dict[int, tuple[Memory, Any]] = {}

    def fail(self, reason: str) -> NoReturn:
        # Kept, because `fn` may catch the exception and take another route than it would with real data.
        self._failure = self._failure or reason
        raise Unsupported(self._failure) from None

    def follow(self, fn: Callable[[Tensor], Tensor]) -> None:
        program = self.program
        x = self._placeholder(program.values[0], self._input_layout).requires_grad_()
        self._input = weakref.ref(x)
        try:
            # Activation checkpointing would run parts of `fn` again later, on placeholders.
            with torch.autograd.graph.disable_saved_tensors_hooks("saved tensors have hooks"), self:
                output = fn(x)
        except Exception as error:
            # If the fault is in `fn` itself, the run on real data raises it again, unchanged.
            self.fail(f"`fn` raised {error!r} on a placeholder")
        if self._failure:
            self.fail(self._failure)
        value = self._value_of(output) if isinstance(output, Tensor) and self._is_traced(output) else None
        if value is None or not value.degree:
            self.fail("the result is not a tensor computed from the input")
        if len(value.shape) != 2 or value.shape[0] != program.points or (value.axis, value.laps) != (0, 1):
            self.fail("the result has its points in another order than the input")
        bases = (torch_private.base_of(constant.original) for constant in program.constants)
        if any(leaf is x for leaf in leaves_behind(*(base for base in bases if not base.is_leaf))):
            self.fail("a custom autograd function hides how a tensor depends on the input")
        program.finish(value)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        operation = torch_private.describe(func)
        if operation.is_view and operation.name != "lift_fresh" and type(args[0]) is not Placeholder:
            return func(*args, **kwargs)
        if operation.name == "detach":  # autograd calls this too, for each result that it saves
            source = args[0]
            return self._placeholder(source.value, source.form, self._memory_of(source), source.writes)
        tensors = list(_tensors_among((*args, *kwargs.values())))
        if not any(map(self._is_traced, tensors)):
            return self._run_for_real(func, operation, args, kwargs)
        try:
            return self._record(func, operation, args, kwargs, tensors)
        except Exception as error:
            self.fail(f"{func}: {error}")

    def _is_traced(self, tensor: Tensor) -> bool:
        return type(tensor) is Placeholder or bool(self._adopted and _storage_of(tensor) in self._adopted)

    def _run_for_real(self, func: Any, operation: torch_private.Operation, args: tuple, kwargs: dict[str, Any]) -> Any:
        for position, name in operation.written:
            for target in _tensors_among([args[position] if position < len(args) else kwargs.get(name)]):
                if _storage_of(target) in self._used or _storage_of(target) not in self._fresh:
                    self.fail(f"{func}: it changes a tensor that `fn` did not make or has used already")
        if operation.is_random:
            self._draws.note(arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Generator))
        result = func(*args, **kwargs)
        if "empty" in operation.name and isinstance(result, Tensor):
            result.zero_()  # left-over NaNs would pass for hidden ones
        self._fresh.update(map(_storage_of, _tensors_among([result])))
        return result

    def _record(self, func: Any, operation: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        program, rule = self.program, rule_of(operation)
        if torch_private.is_in_backward():
            raise Unsupported("it is part of a derivative that `fn` takes itself")
        if not torch.is_grad_enabled() or torch_private.is_in_custom_forward():
            raise Unsupported("it runs under `no_grad` or in a custom autograd function")
        if rule is None:
            raise Unsupported("it has no forward rule")
        if rule.is_factory:
            stand_in = Layout.of(args[0]).empty(program.device)
            return self._run_for_real(func, operation, (stand_in, *args[1:]), kwargs)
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
                elif type(arg) not in (Tensor, nn.Parameter) or arg.layout != torch.strided or arg.is_nested:
                    raise Unsupported("it uses a tensor subclass or a sparse tensor")
                else:
                    self._used.add(_storage_of(arg))
            operands.append(arg)
        return operands

    def _memory_of(self, tensor: Tensor) -> Memory:
        if not isinstance(tensor, Placeholder):
            return self._adopted[_storage_of(tensor)][0]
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
        if is_cut and tensor.requires_grad and value.degree:
            raise Unsupported("it uses a detached tensor that requires grad again")
        return detached(self.program, value) if is_cut else value

    def _adopt(self, target: Tensor) -> None:
        """``fn`` assigns into a real tensor, such as ``torch.zeros(N, 3)``. From now on that stands for a value."""
        program, base, key = self.program, torch_private.base_of(target), _storage_of(target)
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
        if changes_layout or memory is getattr(self._input(), "memory", None):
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


def _storage_of(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return torch_private.storage_key(tensor) if is_plain else id(tensor)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
