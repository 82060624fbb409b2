"""A light recording of ``fn``, for networks that treat each point as one vector of columns.

The tape sees ATen operations, and builds a program in each call. A trace sees torch's Python functions, and only lists
what they do. That list is the key to a program that was built before, for any number of points.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad.ops._forward import slopes, steps
from lightning_inputgrad.ops._forward.program import Program, Value
from lightning_inputgrad.ops._forward.recorder import Effects, Recorder, Recording, tensors_among
from lightning_inputgrad.ops._forward.rules import arithmetic, rearranging
from lightning_inputgrad.ops._points import Points, column_ranges
from lightning_inputgrad.ops._protocol import Shape, Unsupported

_HIGHEST_POWER = 8
_ALL = slice(None)
_SILU = slopes.WRITTEN_OUT["silu"]


class Entry(NamedTuple):
    """One matrix with ``width`` columns. Its slot is its position in the trace.

    The sources are the "input", a constant that is "shared" by all points or "per point", and a layer's "matrix". The
    ``option`` of a constant says whether it requires grad.

    The others are "linear" (whether the matrix is transposed), "pointwise" (the slopes), "add" (the factor of the
    second operand), "multiply", "divide", "slice" (the first column), "join" and "sum".
    """

    kind: str
    width: int
    reads: tuple[int, ...] = ()
    option: Any = None


def trace(fn: Callable[..., list[Tensor]], points: Points, x: Tensor, joins: bool, effects: Effects) -> Recording:
    """Like ``tape.record``, for a CPU. The program is a ``TracedProgram``."""
    _require(points.leading and not x.is_neg(), "`x` is a single point, or a lazy negative")
    tracer = Tracer(points, x.dtype, effects)
    arguments, outputs = tracer.guarded(partial(tracer.follow, fn, joins))
    program = _program_of(tuple(tracer.entries), arguments, outputs, x.dtype)
    return Recording(program, [_number(item, x.dtype) if type(item) is float else item for item in tracer.constants])


@lru_cache(256)
def _number(value: float, dtype: torch.dtype) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu").to(dtype)


class TracedProgram(Program):
    """Its values have a nominal number of points.

    Attributes:
        entries: The trace.
        source_slots: Where the sources stand in it.
        output_slots: Where the outputs do.
    """

    def __init__(
        self, listed: tuple[tuple, ...], arguments: tuple[int, ...], outputs: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        entries = list(map(Entry._make, listed))
        super().__init__(2, entries[0].width, 2, dtype, torch.device("cpu"))
        values = [self.values[0]]
        for entry in entries[1:]:
            values.append(self._value_of(entry, [values[slot] for slot in entry.reads]))
        self.arguments, self.members = ([values[slot].slot for slot in slots] for slots in (arguments, outputs))
        # All sources stay, since the trace is planned as it is.
        sources = self.sources
        self.finish([values[slot] for slot in outputs])
        self.sources, self.entries, self.output_slots = sources, entries, outputs
        self.source_slots = [slot for slot, entry in enumerate(entries) if not entry.reads]

    def _value_of(self, entry: Entry, operands: list[Value]) -> Value:
        kind, width, _, option = entry
        match kind:
            case "shared":
                return self.source((1, width), None, self.dtype, option)
            case "per point":
                return self.source((self.points, width), 0, self.dtype, option)
            case "matrix":
                return self.source(tuple(option[1]), None, self.dtype, option[0])
            case "linear":
                return self.add(steps.Linear(option), operands, (self.points, width), 0)
            case "pointwise":
                return self.add(steps.Pointwise(option, can_fuse=True), operands, (self.points, width), 0)
            case "add":
                return arithmetic.add(self, operands[0], operands[1], option)
            case "multiply":
                return arithmetic.multiply(self, *operands)
            case "divide":
                return arithmetic.divide(self, operands[0], operands[1])
            case "slice":
                return rearranging.sliced(self, operands[0], 1, option, option + width)
            case "join":
                return rearranging.join(self, operands, 1)
            case _:
                return arithmetic.total(self, operands[0], [1], keepdim=True)


_program_of = lru_cache(64)(TracedProgram)


class Proxy(torch_private.DataLessTensor):
    """Has the leading axes of the points and then the ``trailing`` ones, but no data."""

    tracer: "Tracer"
    slot: int
    trailing: Shape
    # Whether a write to it would show in another tensor.
    has_aliases: bool

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        if func in _PROPERTIES:
            with torch_private.without_function_modes():
                return func(*args, **kwargs or {})
        tracer = (args[0] if args and type(args[0]) is cls else _first_proxy(args, kwargs)).tracer
        try:
            tracer.check_grad_mode()
            if func not in _HANDLERS:
                raise Unsupported("the kernel does not have it")
            return _HANDLERS[func](tracer, *args, **kwargs or {})
        except Exception as error:
            tracer.fail(f"{torch.overrides.resolve_name(func) or func}: {error}")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        _first_proxy(args, kwargs).tracer.fail(f"{func}: it is called past Python")


def _first_proxy(args: tuple, kwargs: dict | None) -> Proxy:
    return next(tensor for tensor in tensors_among((*args, *(kwargs or {}).values())) if type(tensor) is Proxy)


def _require(condition: object, reason: str = "the kernel does not have it in this form") -> None:
    if not condition:
        raise Unsupported(reason)


class Tracer(Recorder):
    """Its methods from ``linear`` on stand for torch's functions. They refuse all but the usual forms of those."""

    def __init__(self, points: Points, dtype: torch.dtype, effects: Effects) -> None:
        super().__init__(effects)
        self._points, self._leading, self._dtype = points, points.leading, dtype
        # Plain tuples, which are quicker to make.
        self.entries: list[tuple] = [("input", points.width, (), None)]
        self.constants: list[Any] = []  # tensors and floats

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if any(issubclass(kind, Proxy) for kind in types):
            return NotImplemented
        operation = torch_private.describe(func)
        if "attention" in operation.name:
            self.fail(f"{func}: it has no second derivative")
        return self.run_for_real(func, operation, args, kwargs or {})

    def follow(self, fn: Callable[..., list[Tensor]], joins: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The slots of the arguments, and those of the outputs."""
        points = self._points
        pairs = zip(column_ranges(points.widths), points.input_shapes, strict=True)
        arguments = [self._proxy(self._slice(0, columns), shape, has_aliases=True) for columns, shape in pairs]
        outputs = tuple([self._slot_of(member) for member in fn(*arguments)])
        if joins and len(outputs) > 1:
            outputs = (self._add("join", sum(self._entry(slot).width for slot in outputs), outputs),)
        return tuple([argument.slot for argument in arguments]), outputs

    # --- Entries and proxies ---

    def _add(self, kind: str, width: int, reads: tuple[int, ...] = (), option: Any = None) -> int:
        self.entries.append((kind, width, reads, option))
        return len(self.entries) - 1

    def _entry(self, slot: int) -> Entry:
        return Entry._make(self.entries[slot])

    def _proxy(self, slot: int, trailing: Shape, has_aliases: bool = False) -> Proxy:
        proxy = Proxy.requiring_grad(self._leading + trailing, self._dtype)
        proxy.tracer, proxy.slot, proxy.trailing, proxy.has_aliases = self, slot, trailing, has_aliases
        self.made.append(weakref.ref(proxy))
        return proxy

    def _result(self, kind: str, trailing: Shape, reads: tuple[int, ...], option: Any = None) -> Proxy:
        self.entries.append((kind, math.prod(trailing), reads, option))
        return self._proxy(len(self.entries) - 1, trailing)

    def _view(self, source: Proxy, slot: int, trailing: Shape) -> Proxy:
        source.has_aliases = True
        return self._proxy(slot, trailing, has_aliases=True)

    def _slot_of(self, tensor: Any) -> int:
        if type(tensor) is not Proxy or tensor.tracer is not self:
            raise Unsupported("it needs a tensor that is computed from the input")
        return tensor.slot

    def _width_of(self, tensor: Any, dim: int = -1) -> int:
        """For a function that works along ``dim``, which must be the one axis of columns."""
        self._slot_of(tensor)
        _require(len(tensor.trailing) == 1 and dim in (-1, len(self._leading)))
        return tensor.trailing[0]

    def _slice(self, slot: int, columns: range) -> int:
        _require(len(columns) and columns.step == 1)
        is_whole = len(columns) == self._entry(slot).width
        return slot if is_whole else self._add("slice", len(columns), (slot,), columns.start)

    def _constant(self, tensor: Tensor, kind: str, width: int, option: Any) -> int:
        self.use(tensor)
        if tensor.dtype is not self._dtype or not tensor.is_cpu or tensor.is_neg():
            raise Unsupported("a constant has another dtype or device, or is a lazy negative")
        self.constants.append(tensor)
        return self._add(kind, width, (), option)

    def _operand(self, operand: Any, axes: int) -> tuple[int, Shape]:
        """Its slot and its trailing axes, as it is broadcast against a tensor with that many trailing ``axes``."""
        if type(operand) is Proxy:
            _require(len(operand.trailing) == axes)
            return self._slot_of(operand), operand.trailing
        if not isinstance(operand, Tensor):
            _require(isinstance(operand, Real))
            self.constants.append(float(operand))
            return self._add("shared", 1, (), False), (1,) * axes
        if operand.dtype is not self._dtype and not operand.is_complex():
            _require(not operand.ndim or torch.promote_types(operand.dtype, self._dtype) is self._dtype)
            operand = operand.to(self._dtype)
        count = len(self._leading)
        shape = (1,) * (count + axes - operand.ndim) + tuple(operand.shape)
        leading, trailing = shape[:count], shape[count:]
        _require(len(trailing) == axes and 0 not in trailing)
        if math.prod(leading) == 1:
            return self._constant(operand, "shared", math.prod(trailing), operand.requires_grad), trailing
        _require(leading == self._leading)
        matrix = operand if count == 1 else self._points.matrix([operand.reshape(shape)])
        return self._constant(matrix, "per point", math.prod(trailing), matrix.requires_grad), trailing

    def _binary(self, kind: str, a: Any, b: Any, option: Any = None) -> Proxy:
        axes = len((a if type(a) is Proxy else b).trailing)
        (first, one), (second, other) = self._operand(a, axes), self._operand(b, axes)
        _require(one == other or math.prod(one) == 1 or math.prod(other) == 1)
        return self._result(kind, max(one, other), (first, second), option)

    def in_place(self, target: Any, *args: Any, method: Callable[..., Proxy], **kwargs: Any) -> Proxy:
        self._slot_of(target)
        result = method(self, target, *args, **kwargs)
        _require(not target.has_aliases and result.trailing == target.trailing, "it writes to a view or to the input")
        target.slot = result.slot
        return target

    # --- Arithmetic ---

    def linear(self, input: Any, weight: Tensor, bias: Tensor | None = None, is_transposed: bool = True) -> Proxy:
        shape = weight.shape
        outputs, inputs = shape if is_transposed else shape[::-1]
        reads = self._slot_of(input), self._constant(weight, "matrix", outputs, (weight.requires_grad, shape))
        _require(input.trailing == (inputs,) and outputs and not torch_private.is_autocast_on())
        if bias is None:
            return self._result("linear", (outputs,), reads, is_transposed)
        _require(bias.shape == (outputs,))
        added = self._constant(bias, "shared", outputs, bias.requires_grad)
        return self._result("linear", (outputs,), (*reads, added), is_transposed)

    def matmul(self, input: Any, other: Tensor) -> Proxy:
        return self.linear(input, other, is_transposed=False)

    def addmm(self, bias: Tensor, input: Any, other: Tensor) -> Proxy:
        return self.add(self.matmul(input, other), bias)

    def add(self, input: Any, other: Any) -> Proxy:
        return self._binary("add", input, other, 1)

    def sub(self, input: Any, other: Any) -> Proxy:
        return self._binary("add", input, other, -1) if type(input) is Proxy else self.add(self.neg(other), input)

    def rsub(self, input: Any, other: Any) -> Proxy:
        return self.sub(other, input)

    def mul(self, input: Any, other: Any) -> Proxy:
        return self._binary("multiply", input, other)

    def neg(self, input: Any) -> Proxy:
        return self.mul(input, -1)

    def div(self, input: Any, other: Any) -> Proxy:
        _require(type(other) is not Proxy, "its divisor depends on the input")
        if isinstance(other, Tensor) and other.requires_grad:
            return self.mul(input, other.to(torch.promote_types(other.dtype, self._dtype)).reciprocal())
        return self._binary("divide", input, other)

    def pow(self, input: Any, exponent: Any = 2) -> Proxy:
        _require(isinstance(exponent, Real) and exponent in range(1, _HIGHEST_POWER + 1))
        return self.pointwise(input, slopes.with_options(slopes.power, int(exponent)))

    def sum(self, input: Any, dim: int, keepdim: bool = False) -> Proxy:
        self._width_of(input, dim)
        return self._proxy(self._add("sum", 1, (input.slot,)), (1,) if keepdim else ())

    def mean(self, input: Any, dim: int, keepdim: bool = False) -> Proxy:
        return self.div(self.sum(input, dim, keepdim), input.trailing[0])

    # --- Activations ---

    def pointwise(self, input: Any, function: slopes.Slopes) -> Proxy:
        return self._result("pointwise", input.trailing, (self._slot_of(input),), function)

    def silu(self, input: Any, inplace: bool = False) -> Proxy:
        return self.in_place(input, method=Tracer.silu) if inplace else self.pointwise(input, _SILU)

    def gelu(self, input: Any, approximate: str = "none") -> Proxy:
        _require(approximate in ("none", "tanh"))
        return self.pointwise(input, slopes.with_options(slopes.WRITTEN_OUT["gelu"], approximate))

    def softplus(self, input: Any, beta: float = 1, threshold: float = 20) -> Proxy:
        _require(isinstance(beta, Real) and isinstance(threshold, Real) and beta > 0)
        return self.pointwise(input, slopes.with_options(slopes.softplus, beta, threshold))

    # --- Rearranging ---

    def index(self, input: Any, index: Any) -> Proxy:
        items, count = list(index) if isinstance(index, tuple) else [index], len(self._leading)
        added: Shape = ()
        if items[-1] is None:
            items, added = items[:-1], (1,)
        axes = count + len(input.trailing)
        if items and items[0] is Ellipsis:
            items[:1] = [_ALL] * (axes + 1 - len(items))
        _require(len(items) == axes and all(type(item) is slice and item == _ALL for item in items[:count]))
        if len(items) == count:
            return self._view(input, self._slot_of(input), added)
        columns, last = range(self._width_of(input)), items[-1]
        if type(last) is list and all(type(column) is int for column in last):
            picked = tuple([self._slice(input.slot, columns[column:][:1]) for column in map(columns.__getitem__, last)])
            _require(picked)
            return self._result("join", (len(picked), *added), picked)
        if type(last) is int:
            return self._view(input, self._slice(input.slot, columns[columns[last] :][:1]), added)
        _require(type(last) is slice)
        return self._view(input, self._slice(input.slot, columns[last]), (len(columns[last]), *added))

    def split(self, input: Any, sizes: int | Sequence[int], dim: int = 0) -> tuple[Proxy, ...]:
        width = self._width_of(input, dim)
        if isinstance(sizes, int):
            sizes = [min(sizes, width - start) for start in range(0, width, sizes)]
        _require(list(accumulate(sizes))[-1] == width)
        return tuple([self._view(input, self._slice(input.slot, part), (len(part),)) for part in column_ranges(sizes)])

    def chunk(self, input: Any, chunks: int, dim: int = 0) -> tuple[Proxy, ...]:
        return self.split(input, math.ceil(self._width_of(input, dim) / chunks), dim)

    def unbind(self, input: Any, dim: int = 0) -> tuple[Proxy, ...]:
        return tuple([self._view(part, part.slot, ()) for part in self.split(input, 1, dim)])

    def cat(self, tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None, axes: int = 1) -> Proxy:
        """With no trailing ``axes``, this is ``stack``."""
        _require((dim if axis is None else axis) in (-1, len(self._leading)))
        for tensor in tensors:
            _require(type(tensor) is Proxy or tensor.shape[: tensor.ndim - axes] == self._leading)
        slots = tuple([self._operand(tensor, axes)[0] for tensor in tensors])
        _require(all(self._entry(slot).kind != "shared" for slot in slots))
        return self._result("join", (sum(self._entry(slot).width for slot in slots),), slots)

    def hstack(self, tensors: Sequence[Any]) -> Proxy:
        return self.cat(tensors, 1)

    def reshape(self, input: Any, *shape: Any) -> Proxy:
        lengths, count = tuple(shape[0] if isinstance(shape[0], Sequence) else shape), len(self._leading)
        entries = math.prod(self._leading + input.trailing)
        lengths = tuple([entries // -math.prod(lengths) if length == -1 else length for length in lengths])
        _require(lengths[:count] == self._leading and math.prod(lengths) == entries)
        return self._view(input, self._slot_of(input), lengths[count:])

    def flatten(self, input: Any, start_dim: int = 0, end_dim: int = -1) -> Proxy:
        _require(end_dim == -1)
        return self.reshape(input, *(self._leading + input.trailing)[:start_dim], -1)

    def unsqueeze(self, input: Any, dim: int) -> Proxy:
        _require(dim in (-1, len(self._leading + input.trailing)))
        return self._view(input, self._slot_of(input), (*input.trailing, 1))

    def squeeze(self, input: Any, dim: int | None = None) -> Proxy:
        _require(dim is not None or 1 not in self._leading)
        width = self._width_of(input, -1 if dim is None else dim)
        return self._view(input, input.slot, () if width == 1 else (width,))

    def clone(self, input: Any) -> Proxy:
        return self._proxy(self._slot_of(input), input.trailing)

    def contiguous(self, input: Any) -> Proxy:
        return self._view(input, self._slot_of(input), input.trailing)

    def to(self, input: Any, *args: Any, **kwargs: Any) -> Proxy:
        _require(all(arg in (self._dtype, "cpu", torch.device("cpu")) for arg in (*args, *kwargs.values())))
        return input

    def dropout(self, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Proxy:
        _require(p == 0 or not training, "it is random")
        return input

    def requires_grad_(self, input: Any, requires_grad: bool = True) -> Proxy:
        _require(requires_grad)
        return input

    def filled(self, input: Any, *, value: float) -> Tensor:
        return torch.full(self._leading + input.trailing, value, dtype=self._dtype, device="cpu")


def _functions(names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split() for owner in (torch, Tensor, F) if hasattr(owner, name)]


_PROPERTIES = {
    *_functions("size dim ndimension numel __len__ is_floating_point is_complex"),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")),
}
_BY_NAMES: dict[str, Callable[..., Any]] = {
    **{
        name: partial(Tracer.pointwise, function=slopes.WRITTEN_OUT[name])
        for name in ("tanh", "sigmoid", "sin", "cos", "exp")
    },
    **{name: getattr(Tracer, name) for name in ("linear", "addmm", "sum", "mean", "silu", "gelu", "softplus", "chunk")},
    **{name: getattr(Tracer, name) for name in ("unbind", "hstack", "flatten", "unsqueeze", "squeeze", "clone")},
    **{name: getattr(Tracer, name) for name in ("split", "contiguous", "to", "requires_grad_")},
    "matmul mm __matmul__": Tracer.matmul,
    "add __add__ __radd__": Tracer.add,
    "sub subtract __sub__": Tracer.sub,
    "rsub __rsub__": Tracer.rsub,
    "mul multiply __mul__ __rmul__": Tracer.mul,
    "div divide true_divide __truediv__": Tracer.div,
    "neg __neg__": Tracer.neg,
    "pow square __pow__": Tracer.pow,
    "add_ __iadd__": partial(Tracer.in_place, method=Tracer.add),
    "sub_ __isub__": partial(Tracer.in_place, method=Tracer.sub),
    "mul_ __imul__": partial(Tracer.in_place, method=Tracer.mul),
    "div_ __itruediv__": partial(Tracer.in_place, method=Tracer.div),
    "__getitem__": Tracer.index,
    "cat concat concatenate": Tracer.cat,
    "stack": partial(Tracer.cat, axes=0),
    "reshape view": Tracer.reshape,
    "ones_like": partial(Tracer.filled, value=1),
    "zeros_like": partial(Tracer.filled, value=0),
}
_HANDLERS = {function: handler for names, handler in _BY_NAMES.items() for function in _functions(names)}
_HANDLERS[F.dropout] = Tracer.dropout
_HANDLERS[Tensor.float] = lambda tracer, input: tracer.to(input, torch.float32)
_HANDLERS[Tensor.double] = lambda tracer, input: tracer.to(input, torch.float64)
