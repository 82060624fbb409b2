"""Error measures for PDE solutions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

_WITHOUT_FLOAT64 = ("mps",)


class Float64Metric(Metric):
    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0

    def _add_total(self, name: str, reduction: str = "sum") -> None:
        self.add_state(
            name, torch.zeros((), dtype=torch.float64, device=_home_of(torch.zeros(()))), dist_reduce_fx=reduction
        )

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        # Follow the model to a device but not to a dtype: `model.to(torch.bfloat16)` would round the totals.
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(_home_of(fn(torch.zeros((), dtype=torch.float32, device=tensor.device))))

        return super()._apply(move, *args, **kwargs)

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot one value or a history of them (default: the current value). Returns the figure and the axes."""
        return self._plot(val, ax)


def magnitudes_of(values: Tensor) -> Tensor:
    return widened(values).abs()


def widened(values: Tensor) -> Tensor:
    return values.detach().to(_home_of(values)).to(torch.promote_types(values.dtype, torch.float64))


def check_shapes(preds: Tensor, target: Tensor) -> None:
    if preds.shape != target.shape:
        raise ValueError(
            f"Expected `preds` and `target` of the same shape, but got {tuple(preds.shape)} and "
            f"{tuple(target.shape)}. Reshape one of them: broadcasting would compare every pair."
        )


def _home_of(tensor: Tensor) -> torch.device:
    """Where the totals of ``tensor`` can be kept in float64."""
    return torch.device("cpu") if tensor.device.type in _WITHOUT_FLOAT64 else tensor.device


class RelativeL2Error(Float64Metric):
    """The norm of the error over the norm of the target, over all samples seen. NaN if there are none.

    Examples:
        >>> metric = RelativeL2Error()
        >>> metric.update(torch.tensor([3.0, 5.0]), torch.tensor([3.0, 4.0]))
        >>> metric.compute().item()
        0.2
    """

    squared_error: Tensor
    squared_target: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._add_total("squared_error")
        self._add_total("squared_target")

    def update(self, preds: Tensor, target: Tensor) -> None:
        """``preds`` and ``target`` have the same shape."""
        check_shapes(preds, target)
        self.squared_error = self.squared_error + magnitudes_of(widened(preds) - widened(target)).square().sum()
        self.squared_target = self.squared_target + magnitudes_of(target).square().sum()

    def compute(self) -> Tensor:
        return self.squared_error.sqrt() / self.squared_target.sqrt()


def _total_name(p: float) -> str:
    return f"total_{p}".replace(".", "_")


class ResidualNorm(Float64Metric):
    """The p-mean of the absolute values seen, ``mean(|r| ** p) ** (1 / p)``. NaN if there are none.

    Args:
        p: A positive number; ``float("inf")`` gives the maximum.

    Examples:
        >>> ResidualNorm(p=1)(torch.tensor([-1.0, 3.0])).item()
        2.0
    """

    count: Tensor

    def __init__(self, p: float = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if isinstance(p, bool) or not isinstance(p, (int, float)) or not p > 0:
            raise ValueError(f"Expected `p` to be a positive number or float('inf'), but got {p!r}.")
        self.p = p
        # Named after p: a `MetricCollection` makes metrics share states that have the same names and first values.
        self._total = _total_name(p)
        self._add_total(self._total, "max" if math.isinf(p) else "sum")
        self._add_total("count")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Saved with `p=2.0` for `p=2`, or the other way round.
        for p in (float(self.p), int(self.p)) if float(self.p).is_integer() else ():
            if prefix + _total_name(p) in state_dict:
                state_dict[prefix + self._total] = state_dict.pop(prefix + _total_name(p))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def update(self, residual: Tensor) -> None:
        """``residual`` has any shape, and each entry counts once."""
        if residual.numel():
            total = getattr(self, self._total)
            magnitudes = magnitudes_of(residual)
            total = total.maximum(magnitudes.max()) if math.isinf(self.p) else total + magnitudes.pow(self.p).sum()
            setattr(self, self._total, total)
            self.count = self.count + residual.numel()

    def compute(self) -> Tensor:
        total = getattr(self, self._total)
        return total.where(self.count > 0, math.nan) if math.isinf(self.p) else (total / self.count) ** (1 / self.p)
