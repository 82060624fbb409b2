"""Private parts of torchmetrics."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torchmetrics import Metric

# Takes `(dist_sync_fn, process_group)`, and replaces the states with those of all ranks.
SYNC_STATES = "_sync_dist"


class State(NamedTuple):
    name: str
    value: Any
    default: Any
    reduction: Callable[..., Any] | None


def states_of(metric: Metric) -> list[State]:
    reductions: Any = metric._reductions
    return [State(name, getattr(metric, name), default, reductions[name]) for name, default in metric._defaults.items()]


def tensor_attributes(metric: Metric) -> tuple[str, ...]:
    """The names under which a metric keeps what it was given or has computed."""
    return (*metric._defaults, "_computed", "_forward_cache")


def has_own_sync(metric: Metric) -> bool:
    return not type(metric)._sync_dist.__module__.startswith("torchmetrics.")


def set_computed(metric: Metric, value: Tensor | None) -> None:
    """Set what ``compute()`` returns until the next update; ``None`` makes it compute again."""
    metric._computed = value  # type: ignore[assignment]


def set_update_count(metric: Metric, count: int) -> None:
    metric._update_count = count


def is_scoring_one_batch(metric: Metric) -> bool:
    """Whether ``forward`` has put the states aside, to compute the value of its batch alone."""
    return not metric._should_unsync
