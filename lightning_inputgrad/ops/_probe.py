"""The experiments of ``check``: running ``fn`` many times on a sample of the points, and leaving no trace."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from lightning_inputgrad._utils import seeding
from lightning_inputgrad._utils.graph import without_autocast
from lightning_inputgrad.ops._arguments import Indices
from lightning_inputgrad.ops._dispatch import Function
from lightning_inputgrad.ops._forward.recorder import Effects
from lightning_inputgrad.ops._history import modules_of
from lightning_inputgrad.ops._points import Points
from lightning_inputgrad.ops._protocol import Index
from lightning_inputgrad.ops._reverse.autograd import ReversePass
from lightning_inputgrad.ops._reverse.differences import STEPS, disagreeing
from lightning_inputgrad.ops._reverse.inspection import couples_points, halves, uneven_weights

# More outputs are mixed into this many.
_MOST_OUTPUTS = 4
# The columns in which a sample looks for extreme points.
_COLUMNS_SEARCHED = 8


class Probe:
    """``fn`` on some of the user's points, as a function from the matrix ``x`` to a real matrix."""

    def __init__(self, fn: Function, points: Points, state: "Unchanged", numbers: Tensor | None = None) -> None:
        self._fn, self._points, self._state = fn, points, state
        self.x = points.matrix(points.tensors).detach().clone()
        self._all_leading = points.leading
        # The flat position that each point has in the user's tensors.
        self._numbers = torch.arange(points.count, device="cpu").view(points.leading) if numbers is None else numbers
        self._precision = max(torch.finfo(self.x.dtype).eps, torch.finfo(torch.float32).eps)

    def sample(self, count: int, with_extremes: bool = False) -> "Probe":
        """About that many points. Singularities tend to lie at the extremes: on the boundary, or nearest to zero."""
        points, x = self._points, self.x
        if points.count <= count:
            return self
        per_row = points.count // points.rows
        spread = torch.rand(points.rows, generator=torch.Generator().manual_seed(0), device="cpu")
        rows = spread.topk(min(max(count // per_row, 2), points.rows)).indices
        if with_extremes:
            columns = x[:, :_COLUMNS_SEARCHED]
            extremes = [columns.argmin(0), columns.argmax(0), columns.abs().argmin(0), x.norm(dim=1).argmin()[None]]
            rows = torch.cat([rows, torch.cat(extremes).cpu() // per_row])
        rows = rows.unique()
        tensors = [tensor.index_select(points.axis, rows.to(x.device)) for tensor in points.tensors]
        probe = Probe(self._fn, points.like(tensors), self._state, self._numbers.index_select(points.axis, rows))
        probe._all_leading = self._all_leading
        try:
            probe.value(probe.x)
        except Exception:  # it may close over data for each point
            return self
        return probe

    def first_of(self, is_chosen: Tensor) -> int | tuple[int, ...]:
        number = self._points.matrix([self._numbers])[is_chosen.cpu()].min()
        position = tuple(map(int, np.unravel_index(int(number), self._all_leading)))
        return position[0] if len(position) == 1 else position

    def _call(self, fn: Function, x: Tensor) -> Tensor:
        # A copy, since `fn` may write to its argument.
        y = self._points.call(fn, x.clone())
        self._precision = max(self._precision, torch.finfo(y.dtype).eps)
        y = torch.view_as_real(y.resolve_conj()).flatten(1) if y.is_complex() else y
        if y.shape[1] <= _MOST_OUTPUTS:
            return y
        return torch.stack([part.sum(1) for part in (y * uneven_weights(y)).tensor_split(_MOST_OUTPUTS, 1)], 1)

    def partials(self, x: Tensor, indices: Indices) -> dict[Index, Tensor]:
        with self._state.restoring_modules():
            engine = ReversePass(self._fn, self._call, x, allow_graph=False, inspects=False)
            with without_autocast(x.device):
                return dict(zip(indices, engine.partials(indices), strict=True))

    def value(self, x: Tensor) -> Tensor:
        return self.partials(x, ((),))[()]

    def _differ(self, first: Tensor, second: Tensor) -> Tensor:
        """For each point. A GPU need not repeat a sum bit for bit."""
        finite = first.double().nan_to_num(0, 0, 0)
        tolerance = 100 * self._precision * finite.abs().amax(0)
        return ((first.double() - second.double()).abs() > tolerance).any(1)

    def is_random(self) -> bool:
        first = self.value(self.x)
        return any(self._differ(first, self.value(self.x)).any() for _ in range(2))

    def is_coupled(self) -> bool:
        x = self.x.clone().requires_grad_()
        with self._state.restoring_modules(), suppress(RuntimeError):
            if couples_points(x, self._call(self._fn, x)):
                return True
        # Statistics that were detached show only in the values.
        value, moved = self.value(self.x), self.x + self._spreads() / 2
        with suppress(Exception):  # the moved points may lie outside the domain
            for stays in halves(x):
                if (self._differ(value, self.value(torch.where(stays, self.x, moved))) & stays[:, 0]).any():
                    return True
        return False

    def _spreads(self) -> Tensor:
        """The scale of each column."""
        finite = self.x.double().nan_to_num(0, 0, 0)
        spreads, sizes = finite.std(0, correction=0), finite.abs().amax(0)
        spreads = torch.where(spreads > 1e-3 * self._precision * sizes, spreads, sizes)
        return torch.where(spreads > 0, spreads, 1).to(self.x.dtype)

    def mismatches(self, indices: Indices) -> dict[Index, Any]:
        """A point for each derivative that is not the slope of the one below it."""
        here, spreads, found = self.partials(self.x, indices), self._spreads(), {}
        least_change = self._precision * here[()].double().nan_to_num(0, 0, 0).abs().amax(0)
        for column in sorted({index[-1] for index in indices if index}):
            chosen = [index for index in indices if index[-1:] == (column,)]
            lower = tuple(index[:-1] for index in chosen)
            shifts = [sign * step * spreads[column] for step in STEPS for sign in (1, -1)]
            distances, samples = zip(*(self._shifted(column, shift, lower, here) for shift in shifts), strict=True)
            for index in chosen:
                changes = torch.stack([sample[index[:-1]] for sample in samples]).double() - here[index[:-1]].double()
                slopes = (changes / torch.stack(distances)).unflatten(0, (len(STEPS), 2))
                rounding = self._precision * here[index[:-1]].double().abs() / torch.stack(distances)[::2].abs()
                # Each order loses about a digit.
                negligible = least_change / (spreads[list(index)].double() / 10).prod()
                if (is_bad := disagreeing(here[index].double(), slopes, rounding, negligible)).any():
                    found[index] = self.first_of(is_bad)
        return found

    def _shifted(self, column: int, shift: Tensor, indices: Indices, like: dict[Index, Tensor]) -> tuple[Tensor, dict]:
        """How far each point has really moved, and the derivatives there."""
        x = self.x.clone()
        x[:, column] += shift
        distances = (x.double() - self.x.double())[:, column, None]
        try:
            return distances, self.partials(x, indices)
        except Exception:  # outside the domain
            return distances, {index: like[index] * math.nan for index in indices}


class Unchanged(TorchFunctionMode):
    """Puts back the state of each module and each generator that ``fn`` uses inside the block."""

    def __init__(self, fn: Function, device: torch.device) -> None:
        super().__init__()
        self._fn, self._device = fn, device
        self._stack = ExitStack()
        self._generators: set[torch.Generator] = set()

    def __enter__(self) -> "Unchanged":
        self._stack.enter_context(seeding.restoring(seeding.global_generators(self._device)))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._stack.close()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if (generator := (kwargs or {}).get("generator")) is not None and generator not in self._generators:
            self._generators.add(generator)
            self._stack.enter_context(seeding.restoring([seeding.of_torch("the user's", generator)]))
        return func(*args, **kwargs or {})

    @contextmanager
    def restoring_modules(self) -> Iterator[None]:
        """Around each call, so that running statistics and counters do not make two calls differ."""
        effects = Effects(self._device)
        seen: set[nn.Module] = set()
        buffers: list[tuple[Tensor, Tensor]] = []

        def watch(outer: nn.Module, _: Any = None) -> None:
            if outer not in seen:
                modules = set(outer.modules()) - seen
                seen.update(modules)
                effects.watch_attributes(modules)
                for module in modules:
                    plain = (buffer for buffer in module.buffers(recurse=False) if not nn.parameter.is_lazy(buffer))
                    buffers.extend((buffer.data, buffer.clone()) for buffer in plain if not buffer.is_inference())

        for module in modules_of(self._fn):
            watch(module)
        with register_module_forward_pre_hook(watch):
            try:
                yield
            finally:
                effects.undo()
                for data, old in buffers:  # past the version counter, which a pending backward pass would check
                    data.copy_(old)
