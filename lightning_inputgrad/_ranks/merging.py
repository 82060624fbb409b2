"""The arithmetic that turns the ranks' partial results into the result of one process."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_inputgrad._upstream import torchmetrics_private
from lightning_inputgrad._utils.containers import map_tensors

States = dict[str, Any]

# What a rank contributes to a name that it did not log.
NEUTRAL = {"mean": 0.0, "sum": 0.0, "min": float("inf"), "max": float("-inf")}


def merge_totals(reduction: str, totals: Sequence[tuple[float, int, torch.dtype]]) -> Tensor:
    """Merge ``(value, samples, dtype)`` of each rank. For a mean, ``value`` is the sum over the samples."""
    dtype = reduce(torch.promote_types, (dtype for _, _, dtype in totals))
    # The mean of no samples is NaN, and must not spoil the others.
    values = torch.tensor([value for value, samples, _ in totals if samples], dtype=torch.float64)
    if reduction == "mean":
        return (values.sum() / sum(samples for _, samples, _ in totals)).to(dtype)
    return getattr(torch, reduction)(values).to(dtype)


def local_states(metric: Metric) -> States | None:
    """A metric's states, ready to be sent, or ``None`` if this rank has not added to them."""
    declared = torchmetrics_private.states_of(metric)
    if not metric.update_called and all(_is_default(state.value, state.default) for state in declared):
        return None
    states = {
        name: [dim_zero_cat(value)] if reduction is dim_zero_cat and isinstance(value, list) and value else value
        for name, value, _, reduction in declared
    }
    # Copies, because a pickled view takes its whole storage along.
    return map_tensors(states, lambda tensor: tensor.detach().to("cpu", copy=True))


def load_merged_states(metric: Metric, gathered: Sequence[States | None]) -> None:
    """Set the states to those of all ranks together. Empty ranks are left out, as their shapes and dtypes differ."""
    filled = [states for states in gathered if states is not None]
    if not filled:
        return
    for name, _, _, reduction in torchmetrics_private.states_of(metric):
        parts = [states[name] for states in filled]
        is_list = isinstance(parts[0], list)
        if not (is_list and metric.compute_on_cpu):
            parts = map_tensors(parts, lambda tensor: tensor.to(metric.device))
        if is_list:
            items = [item for part in parts for item in part]
            merged = reduction(items) if reduction and items else items
        elif len(parts) == 1:
            merged = parts[0]
        elif reduction is dim_zero_cat:
            merged = dim_zero_cat(parts)
        else:
            stacked = torch.stack(torch.broadcast_tensors(*parts))
            merged = reduction(stacked) if reduction else stacked
        setattr(metric, name, merged)


def _is_default(state: Any, default: Any) -> bool:
    return torch.equal(state.to(default), default) if isinstance(default, Tensor) else len(state) == 0
