"""Private parts of torchmetrics."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torchmetrics import Metric

SYNC_STATES = "_sync_dist"
CACHED_RESULTS = ("_computed", "_forward_cache")


def set_computed(metric: Metric, value: Tensor | None) -> None:
    """Set what ``compute()`` returns until the next update; ``None`` makes it compute again."""
    metric._computed = value  # type: ignore[assignment]


def state_defaults(metric: Metric) -> dict[str, Any]:
    return metric._defaults


def state_reductions(metric: Metric) -> dict[str, Callable[..., Any] | None]:
    return metric._reductions  # type: ignore[return-value]
