"""The pictures of ``ResidualMap`` and ``Parity``. Only these need matplotlib."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# The colours span at most this ratio of residuals, so that a few tiny ones do not wash out the rest.
_RANGE_OF_COLOURS = 300
_DOTS = {"linewidths": 0, "rasterized": True}


def new_figure() -> Any:
    """It is unknown to pyplot, so it needs no screen and no closing."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ModuleNotFoundError("Plots need matplotlib. Install it with `pip install matplotlib`.") from error
    return Figure(figsize=(6, 4.5), layout="constrained")


def draw_residuals(
    points: np.ndarray, sizes: np.ndarray, worst: np.ndarray, worst_sizes: np.ndarray, names: Sequence[str], axes: Any
) -> Any:
    """``points`` and ``worst`` are ``(N, D)``. The ``sizes`` are the magnitudes of their residuals."""
    axes = new_figure().subplots() if axes is None else axes
    is_finite = np.isfinite(sizes)
    is_worst_finite = np.isfinite(worst_sizes)
    order = np.argsort(sizes[is_finite])  # the largest on top
    points = points[is_finite][order]
    sizes = sizes[is_finite][order]
    largest = max(sizes.max(initial=0), worst_sizes[is_worst_finite].max(initial=0)) or 1
    smallest = min(max(sizes.min(initial=largest), largest / _RANGE_OF_COLOURS), largest / 10)
    varying = [column for column, entries in enumerate(np.concatenate([points, worst]).T) if len(set(entries)) > 1]
    first, *others = varying or [0]
    if others:
        colours = {"c": sizes.clip(smallest), "norm": "log", "vmin": smallest, "vmax": largest}
        dots = axes.scatter(points[:, first], points[:, others[0]], _dot_size(points), **colours, **_DOTS)
        axes.figure.colorbar(dots, ax=axes, label="|residual|")
        axes.set_ylabel(names[others[0]])
        heights = worst[:, others[0]]
    else:
        # A logarithmic axis has no place for zero, so zeros stand at the least of the other heights.
        smallest = sizes[sizes > 0].min(initial=largest)
        axes.scatter(points[:, first], sizes.clip(smallest), _dot_size(points), **_DOTS)
        axes.set(yscale="log", ylabel="|residual|")
        heights = np.where(is_worst_finite, np.where(worst_sizes > 0, worst_sizes, smallest), 2 * largest)
    marks = {"worst": (is_worst_finite, {"facecolors": "none"}), "not finite": (~is_worst_finite, {"marker": "x"})}
    for label, (is_marked, style) in marks.items():
        if is_marked.any():
            axes.scatter(worst[is_marked, first], heights[is_marked], 60, color="red", label=label, **style)
    if len(worst):
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, borderaxespad=0)
    axes.set_xlabel(names[first])
    return axes


def draw_parity(preds: np.ndarray, target: np.ndarray, title: str, axes: Any) -> Any:
    axes = new_figure().subplots() if axes is None else axes
    is_finite = np.isfinite(preds) & np.isfinite(target)
    preds = preds[is_finite]
    target = target[is_finite]
    ends = [min(preds.min(), target.min()), max(preds.max(), target.max())] if len(preds) else [0, 1]
    axes.plot(ends, ends, color="0.6", linewidth=1, zorder=0)
    axes.scatter(target, preds, _dot_size(preds), alpha=0.6, **_DOTS)
    left_out = "" if is_finite.all() else f" ({(~is_finite).sum()} not finite)"
    axes.set(xlabel="target", ylabel="prediction", title=title + left_out, aspect="equal")
    axes.locator_params(nbins=5)
    return axes


def _dot_size(points: np.ndarray) -> float:
    """Many points about fill the picture."""
    return float(np.clip(200_000 / max(len(points), 1), 4, 20))
