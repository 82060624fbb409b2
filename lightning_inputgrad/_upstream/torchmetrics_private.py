"""Private parts of torchmetrics, which has no public way to list a metric's states or to replace their sync.

Its ``dist_sync_fn`` sees one tensor at a time, which is too late for lists of unequal length:
https://github.com/Lightning-AI/torchmetrics/issues/2463.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torchmetrics import Metric

# Takes `(dist_sync_fn, process_group)`, and replaces the states with those of all ranks.
SYNC_STATES = "_sync_dist"


class MetricState(NamedTuple):
    name: str
    value: Any
    default: Any
    reduction: Callable[..., Any] | None


def states_of(metric: Metric) -> list[MetricState]:
    reductions: Any = metric._reductions
    return [
        MetricState(name, getattr(metric, name), default, reductions[name])
        for name, default in metric._defaults.items()
    ]


def tensor_attributes(metric: Metric) -> tuple[str, ...]:
    """The names under which a metric keeps what it was given or has computed."""
    return (*metric._defaults, "_computed", "_forward_cache")


def has_own_sync(metric: Metric) -> bool:
    return not type(metric)._sync_dist.__module__.startswith("torchmetrics.")


def set_computed(metric: Metric, value: Tensor | None) -> None:
    """Set what ``compute()`` returns until the next update; ``None`` makes it compute again."""
    metric._computed = value  # type: ignore[assignment]


def mark_updated(metric: Metric) -> None:
    """Make ``update_called`` true on a rank whose peers have had all the samples."""
    # `True` counts as one update, and the next real one turns it into an int. So it can be told from a real update.
    metric._update_count = metric._update_count or True


def has_own_updates(metric: Metric) -> bool:
    return metric._update_count is not True and metric._update_count > 0
