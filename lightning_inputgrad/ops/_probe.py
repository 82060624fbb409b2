"""The experiments of ``check``, each of which runs ``fn`` many times on a sample of the points."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_inputgrad._utils.graph import without_autocast
from lightning_inputgrad.ops._arguments import Indices
from lightning_inputgrad.ops._dispatch import Function
from lightning_inputgrad.ops._points import Points
from lightning_inputgrad.ops._protocol import Index
from lightning_inputgrad.ops._reverse.autograd import ReversePass
from lightning_inputgrad.ops._reverse.coupling import couples_points, halves, uneven_weights
from lightning_inputgrad.ops._reverse.differences import STEPS, disagreeing, precision_of
from lightning_inputgrad.ops._reverse.safe_kernels import SafeKernels
from lightning_inputgrad.ops._unchanged import Unchanged

# More outputs are mixed into this many.
_MOST_OUTPUTS = 4
# The columns in which a sample looks for extreme points.
_COLUMNS_SEARCHED = 8
# Of many columns, this many groups are screened, and the worst few are examined.
_MOST_GROUPS = 64
_MOST_SUSPECTS = 3


class _FullPrecision(TorchFunctionMode):
    """Sets autocast aside, wherever ``fn`` turns it on. Differences in bfloat16 would hide an error of a half."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        context = without_autocast(self._device)
        if isinstance(context, torch.autocast):
            # An operation on tensors of two dtypes may need autocast.
            with suppress(RuntimeError), context:
                return func(*args, **kwargs or {})
        return func(*args, **kwargs or {})


class Probe:
    """``fn`` on some of the user's points, as a function from the matrix ``x`` to a real matrix.

    Results come back in float64 on the CPU, because Apple's GPUs have no float64.
    """

    def __init__(
        self, fn: Function, points: Points, state: Unchanged, numbers: Tensor | None = None, is_whole: bool = False
    ) -> None:
        # Whether `fn` takes only all points together.
        self._is_whole = is_whole
        self._fn = fn
        self._points = points
        self._state = state
        self.x = points.matrix(points.tensors).detach().clone()
        self._all_leading = points.leading
        # The flat position that each point has in the user's tensors.
        self._numbers = torch.arange(points.count, device="cpu").view(points.leading) if numbers is None else numbers
        # For each output, the factor that brings it to the scale of the others. The first call sets them.
        self._weights: Tensor | None = None

    @property
    def _precision(self) -> float:
        dtypes = {torch.float32, self.x.dtype, *(dtype for dtype in self._state.dtypes if dtype.is_floating_point)}
        return max(precision_of(dtype, self.x.device) for dtype in dtypes)

    def sample(self, count: int, with_extremes: bool = False) -> "Probe":
        """About that many points. Singularities tend to lie at the extremes: on the boundary, or nearest to zero."""
        points = self._points
        x = self.x
        if points.count <= count or self._is_whole:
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
        with _FullPrecision(x.device):
            y = self._points.call(fn, x.clone())
        self._state.dtypes.add(y.dtype)
        y = torch.view_as_real(y.resolve_conj()).flatten(1) if y.is_complex() else y
        if y.shape[1] <= _MOST_OUTPUTS:
            return y
        if self._weights is None:
            # An output that hardly varies beside its size must not drown the others in its rounding.
            finite = _exact(y).nan_to_num(0, 0, 0)
            scales = finite.std(0, correction=0) + 0.01 * finite.abs().amax(0)
            self._weights = (1 / torch.where(scales > 0, scales, 1)).to(y.dtype).to(y.device).nan_to_num(1, 1)
            self._weights *= uneven_weights(y)
        return torch.stack([part.sum(1) for part in (y * self._weights).tensor_split(_MOST_OUTPUTS, 1)], 1)

    def partials(self, x: Tensor, indices: Indices) -> dict[Index, Tensor]:
        with self._state.restoring_modules():
            engine = ReversePass(self._fn, self._call, x, allow_graph=False, inspects=False)
            with without_autocast(x.device):
                return dict(zip(indices, map(_exact, engine.partials(indices)), strict=True))

    def value(self, x: Tensor) -> Tensor:
        return self.partials(x, ((),))[()]

    def _differ(self, first: Tensor, second: Tensor) -> Tensor:
        """For each point. A GPU need not repeat a sum bit for bit."""
        finite = first.nan_to_num(0, 0, 0)
        tolerance = 100 * self._precision * finite.abs().amax(0)
        return ((first - second).abs() > tolerance).any(1)

    def warm_up(self) -> None:
        """A layer may set itself up in its first call. That lasts until the end of the check."""
        with SafeKernels(), _FullPrecision(self.x.device):
            self._points.call(self._fn, self.x.clone().requires_grad_().clone())

    def is_random(self) -> bool:
        first = self.value(self.x)
        return any(self._differ(first, self.value(self.x)).any() for _ in range(2))

    def is_coupled(self) -> bool:
        x = self.x.clone().requires_grad_()
        with self._state.restoring_modules(), suppress(RuntimeError):
            if couples_points(x, self._call(self._fn, x)):
                return True
        # Statistics that were detached show only in the values.
        value = self.value(self.x)
        moved = self.x + (self.spreads() / 2).to(self.x.dtype).to(self.x.device)
        with suppress(Exception):  # the moved points may lie outside the domain
            for stays in halves(x):
                if (self._differ(value, self.value(torch.where(stays, self.x, moved))) & stays[:, 0].cpu()).any():
                    return True
        return False

    def spreads(self) -> Tensor:
        """The scale of each column."""
        finite = _exact(self.x).nan_to_num(0, 0, 0)
        spreads = finite.std(0, correction=0)
        sizes = finite.abs().amax(0)
        spreads = torch.where(spreads > 1e-3 * self._precision * sizes, spreads, sizes)
        return torch.where(spreads > 0, spreads, 1)

    def mismatches(self, indices: Indices) -> dict[Index, Any]:
        """A point for each derivative that is not the slope of the one below it."""
        here = self.partials(self.x, indices)
        spreads = self.spreads()
        found = {}
        least_change = self._precision * here[()].nan_to_num(0, 0, 0).abs().amax(0)
        for column in sorted({index[-1] for index in indices if index}):
            chosen = [index for index in indices if index[-1:] == (column,)]
            lower = tuple(index[:-1] for index in chosen)
            shifts = [sign * step * spreads[column] for step in STEPS for sign in (1, -1)]
            distances, samples = zip(*(self._shifted(column, shift, lower, here) for shift in shifts), strict=True)
            for index in chosen:
                changes = torch.stack([sample[index[:-1]] for sample in samples]) - here[index[:-1]]
                slopes = (changes / torch.stack(distances)).unflatten(0, (len(STEPS), 2))
                rounding = self._precision * here[index[:-1]].abs() / torch.stack(distances)[::2].abs()
                # Each order loses about a digit.
                negligible = least_change / (spreads[list(index)] / 10).prod()
                if (is_bad := disagreeing(here[index], slopes, rounding, negligible)).any():
                    found[index] = self.first_of(is_bad)
        return found

    def suspects(self) -> list[int]:
        """The columns whose slope disagrees most with one finite difference. Very many are moved in groups."""
        width = self.x.shape[1]
        slopes = torch.stack(list(self.partials(self.x, tuple((column,) for column in range(width))).values()), 2)
        steps = self.spreads() * self._precision ** (1 / 4)

        def disagreement(columns: Tensor) -> float:
            shift = torch.zeros_like(steps).index_put_((columns,), steps[columns])
            ends = [self.x + (sign * shift).to(self.x.dtype).to(self.x.device) for sign in (1, -1)]
            with suppress(Exception):  # outside the domain
                change = self.value(ends[0]) - self.value(ends[1])
                expected = (slopes * (_exact(ends[0]) - _exact(ends[1]))[:, None]).sum(2)
                shares = (change - expected).abs() / (change.abs() + expected.abs())
                return shares.nanmedian(0).values.nan_to_num().max().item()
            return 0

        groups = list(torch.arange(width, device="cpu").tensor_split(min(width, _MOST_GROUPS)))
        while True:
            worst = sorted(groups, key=disagreement, reverse=True)[:_MOST_SUSPECTS]
            if all(len(group) == 1 for group in worst):
                return [int(group) for group in worst]
            groups = [half for group in worst for half in group.tensor_split(min(len(group), 2))]

    def _shifted(self, column: int, shift: Tensor, indices: Indices, like: dict[Index, Tensor]) -> tuple[Tensor, dict]:
        """How far each point has really moved, and the derivatives there."""
        x = self.x.clone()
        x[:, column] += shift.item()
        distances = (_exact(x) - _exact(self.x))[:, column, None]
        try:
            return distances, self.partials(x, indices)
        except Exception:  # outside the domain
            return distances, {index: like[index] * math.nan for index in indices}


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()
