"""Metrics that keep a bounded sample of what they have seen, to draw it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities.data import dim_zero_cat

from lightning_inputgrad.metrics._drawing import draw_parity, draw_residuals
from lightning_inputgrad.metrics._errors import Float64Metric, check_shapes, magnitudes_of, widened

# The batches that a sample holds before it drops the rows that it need not keep.
_MOST_PARTS = 64
_ODD_FACTOR = 0x5851F42D4C957F2D


class _Sampling(Float64Metric):
    """Keeps some of the rows that it has seen. Their own values decide which, and not the batches or the ranks."""

    # Merging two states, as a cheaper `forward` would, leaves too many rows.
    full_state_update = True
    # Flat, so that a rank without rows can send the same kind of tensor as the others.
    rows: list[Tensor]
    width: Tensor

    def __init__(self, keep: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.keep = _checked_count("keep", keep)
        self.add_state("rows", [], dist_reduce_fx="cat")
        self._add_total("width", "max")
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.rows = [self.width.new_empty(0)]
        # What the last `compute()` has found on all ranks, so that one of them can plot alone.
        self._drawn: Sequence[Tensor] = ()

    def _add(self, rows: Tensor) -> None:
        self.width = self.width.new_full((), rows.shape[1])
        self.rows = [*self.rows, rows.flatten()]
        if len(self.rows) > _MOST_PARTS or sum(map(len, self.rows)) > 2 * self.keep * rows.shape[1]:
            together = torch.cat([part.to(rows.device) for part in self.rows]).view(-1, rows.shape[1])
            self.rows = [together[self._kept(together)].flatten()]

    def _all_rows(self, least_width: int) -> Tensor:
        rows = dim_zero_cat(self.rows).view(-1, max(int(self.width), least_width))
        return rows[self._kept(rows)]

    def _kept(self, rows: Tensor) -> Tensor:
        """Their positions, with the sample first."""
        raise NotImplementedError


def _checked_count(name: str, count: Any) -> int:
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise ValueError(f"Expected `{name}` to be a positive integer, but got {count!r}.")
    return count


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"Expected `{name}` to be a tensor, but got {type(value).__name__}.")


def _shuffled(rows: Tensor, keys: Tensor) -> Tensor:
    """An order that looks random, but follows from the ``keys`` of each row, and at a tie from all of its values."""

    def hashes(columns: Tensor) -> Tensor:
        mixed = torch.zeros(len(rows), dtype=torch.int64, device=rows.device)
        for bits in columns.nan_to_num(math.inf, math.inf, -math.inf).view(torch.int64).T:
            for _ in range(2):  # the low bits of a round number are zero, and a product moves bits only upwards
                mixed = (mixed ^ bits ^ (mixed >> 29) ^ (bits >> 37)) * _ODD_FACTOR + 1
        return mixed ^ (mixed >> 32)

    order = hashes(rows).argsort(stable=True)
    return order[hashes(keys)[order].argsort(stable=True)]


class ResidualMap(_Sampling):
    """Where a residual is large. ``compute()`` gives the worst points, and ``plot()`` draws a sample of all.

    Args:
        worst: How many points ``compute()`` returns, and ``plot()`` marks.
        keep: How many points ``plot()`` draws at most.
        names: A letter or a word for each column of the points, such as ``"xt"``. They label the axes.

    Examples:
        >>> metric = ResidualMap(worst=2)
        >>> metric.update(torch.tensor([[0.0, 0.5], [1.0, 0.25], [2.0, 0.0]]), torch.tensor([0.5, -2.0, 0.25]))
        >>> {name: value.tolist() for name, value in metric.compute().items()}
        {'points': [[1.0, 0.25], [0.0, 0.5]], 'residual': [-2.0, 0.5]}
    """

    components: Tensor
    # Pickles of earlier releases lack it.
    names: tuple[str, ...] | None = None

    def __init__(
        self, worst: int = 10, keep: int = 20_000, names: str | Sequence[str] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(keep, **kwargs)
        self.worst = _checked_count("worst", worst)
        if names is not None and not (isinstance(names, Sequence) and all(isinstance(name, str) for name in names)):
            raise TypeError(f"Expected `names` to be letters or words, such as 'xt', but got {names!r}.")
        self.names = None if names is None else tuple(names)
        self._add_total("components", "max")
        self._shapes: tuple[int, int] | None = None

    def reset(self) -> None:
        super().reset()
        self._shapes = None

    def update(self, points: Tensor, residual: Tensor) -> None:
        """``points`` is ``(..., D)`` or ``(N,)``. ``residual`` is ``(...)``, or ``(..., C)`` for a system."""
        _check_tensor("points", points)
        _check_tensor("residual", residual)
        leading = points.shape[:-1] if points.ndim > 1 else points.shape
        if residual.shape[: len(leading)] != leading:
            raise ValueError(
                f"Expected `residual` of shape ({', '.join([*map(str, leading), '...'])}) for `points` of shape "
                f"{tuple(points.shape)}, but got {tuple(residual.shape)}."
            )
        if not residual.numel():
            return
        values = magnitudes_of(residual) if residual.is_complex() else widened(residual)
        columns = widened(points).reshape(leading.numel(), -1)
        values = values.reshape(leading.numel(), -1)
        shapes = columns.shape[1], values.shape[1]
        if self.names is not None and len(self.names) != shapes[0]:
            raise ValueError(f"Expected one of the `names` for each of {shapes[0]} columns, but got {self.names}.")
        if self._shapes not in (None, shapes):
            raise ValueError(f"Expected {self._shapes} columns of `points` and `residual` as before, but got {shapes}.")
        self._shapes = shapes
        self.components = self.components.new_full((), values.shape[1])
        self._add(torch.cat([columns, values], 1))

    def compute(self) -> dict[str, Tensor]:
        """The worst ``points`` and their ``residual``: those that are not finite, and then the largest."""
        rows = self._all_rows(least_width=2)
        points, residual = self._split(rows[self._by_size(rows)])
        sample, values = self._split(rows[: self.keep])
        self._drawn = sample, _lengths(values), points, _lengths(residual)
        return {"points": points, "residual": residual.squeeze(1)}

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Draw the residual over the first two columns that vary. Returns the figure and the axes."""
        self.compute()
        points, sizes, worst, worst_sizes = (values.numpy(force=True) for values in self._drawn)
        names = self.names or [f"column {column}" for column in range(points.shape[1])]
        ax = draw_residuals(points, sizes, worst, worst_sizes, names, ax)
        return ax.figure, ax

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        components = max(int(self.components), 1)
        return rows[:, :-components], rows[:, -components:]

    def _by_size(self, rows: Tensor) -> Tensor:
        """The positions of the worst rows. Of equal ones, the earlier comes first."""
        sizes = _lengths(self._split(rows)[1]).nan_to_num(math.inf, math.inf)
        return sizes.argsort(descending=True, stable=True)[: self.worst]

    def _kept(self, rows: Tensor) -> Tensor:
        order = _shuffled(rows, self._split(rows)[0])
        worst = self._by_size(rows[order])
        return torch.cat([order[: self.keep], order[worst[worst >= self.keep].sort().values]])


def _lengths(vectors: Tensor) -> Tensor:
    return vectors[:, 0].abs() if vectors.shape[1] == 1 else vectors.norm(dim=1)


class Parity(_Sampling):
    """Predictions against targets. ``compute()`` gives their errors, and ``plot()`` draws a sample of them.

    Args:
        keep: How many pairs ``plot()`` draws at most.

    Examples:
        >>> metric = Parity()
        >>> metric.update(torch.tensor([[1.0, 4.0]]), torch.tensor([[1.0, 2.0]]))
        >>> metric.compute()["mae"].item()
        1.0
    """

    absolute_error: Tensor
    squared_error: Tensor
    count: Tensor

    def __init__(self, keep: int = 20_000, **kwargs: Any) -> None:
        super().__init__(keep, **kwargs)
        for name in ("absolute_error", "squared_error", "count"):
            self._add_total(name)

    def update(self, preds: Tensor | Sequence[Tensor], target: Tensor | Sequence[Tensor]) -> None:
        """Two real tensors of the same shape, or two lists of such tensors. Each entry counts once."""
        lists: list[list] = [list(given) if isinstance(given, (list, tuple)) else [given] for given in (preds, target)]
        if len(lists[0]) != len(lists[1]):
            raise ValueError(f"Expected as many `preds` as `target`s, but got {len(lists[0])} and {len(lists[1])}.")
        for one, other in zip(*lists, strict=True):
            for name, tensor in (("preds", one), ("target", other)):
                _check_tensor(name, tensor)
                if tensor.is_complex():
                    raise TypeError(f"Expected real `{name}`, but got {tensor.dtype}. Pass `torch.view_as_real` of it.")
            check_shapes(one, other)
        if lists[0]:
            pairs = torch.stack([torch.cat([widened(part).flatten() for part in parts]) for parts in lists], 1)
            errors = (pairs[:, 0] - pairs[:, 1]).abs()
            self.absolute_error = self.absolute_error + errors.sum()
            self.squared_error = self.squared_error + errors.square().sum()
            self.count = self.count + len(errors)
            self._add(pairs)

    def compute(self) -> dict[str, Tensor]:
        """The ``mae`` and the ``rmse`` over all entries, and not only the kept ones. NaN if there are none."""
        self._drawn = self._all_rows(least_width=2).unbind(1)
        return {"mae": self.absolute_error / self.count, "rmse": (self.squared_error / self.count).sqrt()}

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Returns the figure and the axes."""
        title = ", ".join(f"{name.upper()} {error:.3g}" for name, error in self.compute().items())
        preds, target = (values.numpy(force=True) for values in self._drawn)
        ax = draw_parity(preds, target, title, ax)
        return ax.figure, ax

    def _kept(self, rows: Tensor) -> Tensor:
        # The last digits of a prediction follow the batch. Its first ones tell the rows with equal targets apart.
        mantissas, exponents = rows[:, 0].frexp()
        keys = torch.stack([rows[:, 1], (mantissas * 4096).round(), exponents.to(rows.dtype)], 1)
        return _shuffled(rows, keys)[: self.keep]
