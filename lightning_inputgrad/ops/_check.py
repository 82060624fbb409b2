"""``check``: whether the derivatives that autograd gives for a function can be trusted."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations_with_replacement, islice
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_inputgrad.ops._arguments import Indices, Names, check_function, parse_wanted_or_order
from lightning_inputgrad.ops._dispatch import Function
from lightning_inputgrad.ops._forward.coefficients import closure
from lightning_inputgrad.ops._points import Inputs, Points
from lightning_inputgrad.ops._probe import Probe
from lightning_inputgrad.ops._protocol import Index
from lightning_inputgrad.ops._reverse.structures import checked_batch, energies, numbers_of_atoms
from lightning_inputgrad.ops._surroundings import MATH_ATTENTION, UNCOMPILED, public_operator, refuse_capture
from lightning_inputgrad.ops._unchanged import Unchanged

# These keep a check near a second.
_POINTS_SCANNED = 8192
_POINTS_DIFFERENCED = 256
_MOST_DERIVATIVES = 32

_SENTENCES = {
    "mismatch": (
        "Autograd and finite differences disagree on {what}, as at point {point}. Look for a part that leaves the "
        "graph (`detach`, `.data`, NumPy, `torch.tensor`), or a custom `backward` that is wrong or records no graph."
    ),
    "zero": (
        "At every point, {what} is zero. Look for an input that is not used, or for piecewise linear activations such "
        "as ReLU, which have no curvature."
    ),
    "not_finite": "At point {point}, {what} is infinite or NaN. Look for a root, norm, logarithm or divisor of zero.",
    "coupled": (
        "The points depend on each other, so none has a derivative of its own. Look for statistics of the batch, as in "
        "a scaling by its mean or its range, or batch norm in training mode."
    ),
    "random": "Two calls give different results. Look for dropout in training mode, or for noise.",
}


class Finding(NamedTuple):
    """``derivative`` is spelled as in ``wanted``. ``point`` indexes the leading axes of ``x``."""

    kind: Literal["mismatch", "zero", "not_finite", "coupled", "random"]
    derivative: Any = None
    point: int | tuple[int, ...] | None = None

    def __str__(self) -> str:
        what = "the value" if self.derivative is None else f"the derivative {self.derivative!r}"
        return _SENTENCES[self.kind].format(what=what, point=self.point)


@public_operator
def check(
    fn: Function,
    x: Inputs,
    wanted: int | Iterable[Sequence[int | str]] = 2,
    names: Names = None,
    *,
    batch: Tensor | None = None,
    point_dims: int = 1,
) -> list[Finding]:
    """Look for the mistakes that give wrong derivatives without an error. It leaves model and generators as they are.

    Args:
        fn: A function or module.
        x: Typical points, ``(..., D)``, or a tuple of such tensors for ``fn(*x)``. Of many, a sample is taken.
        wanted: The derivatives that you use, as for ``partials``, or an int for all up to that order. Those that lead
            up to them are checked too.
        names: A letter or a word for each column of ``x``.
        batch: As for ``hessian``, the structure of each atom. Then ``x`` is ``(atoms, D)``, ``fn`` returns one number
            for each structure, and the ``point`` of a finding is a structure.
        point_dims: How many trailing axes of ``x`` make one point.

    Returns:
        The findings. A sound model has none. Each has a ``kind``, a ``derivative`` and a ``point``, and prints as a
            sentence with the likely cause. The kinds are:

            - ``"mismatch"``: Autograd and finite differences disagree by more than 2% at a fifth of the points.
            - ``"zero"``: A wanted derivative is zero everywhere.
            - ``"not_finite"``: A derivative, or the value if ``derivative`` is ``None``, is infinite or NaN.
            - ``"coupled"``: Points depend on each other, if only by detached statistics. No differences are taken.
            - ``"random"``: Two calls differ, so nothing else is reported.

    Examples:
        >>> for finding in check(lambda p: p[:, 0].relu() * p[:, 1].exp(), torch.rand(50, 2), ["t", "xx"], "xt"):
        ...     print(finding.kind, finding.derivative)
        zero xx
    """
    check_function(fn)
    points = Points(x, point_dims)
    if not points.count:
        raise ValueError(f"Expected `x` with at least one point, but got shape {tuple(points.tensors[0].shape)}.")
    entries = wanted if isinstance(wanted, (int, str)) or not isinstance(wanted, Iterable) else list(wanted)
    named = parse_wanted_or_order(entries, names, points.width)
    indices = _some_up_to(named, points.width) if isinstance(named, int) else named
    given = dict(zip(indices, entries, strict=True)) if isinstance(entries, list) else {}
    device = points.tensors[0].device
    refuse_capture("`check`", device)
    with torch.inference_mode(False), UNCOMPILED, MATH_ATTENTION, Unchanged(fn, device) as state:
        if batch is None:
            findings = _findings(Probe(fn, points, state), indices, is_sampled=isinstance(named, int) and named > 0)
        elif point_dims == 1:
            findings = _findings_of_structures(fn, points.tensors[0], checked_batch(batch, x), state, indices)
        else:
            raise ValueError(f"Expected no `point_dims` with `batch`, but got {point_dims!r}.")
        return [finding._replace(derivative=_spelled(finding.derivative, given, names)) for finding in findings]


def _findings_of_structures(
    fn: Function, x: Tensor, batch: Tensor, state: Unchanged, wanted: Indices
) -> Iterator[Finding]:
    """Each structure becomes one point, with the coordinates of all its atoms as columns."""
    sizes = batch.bincount()
    numbers = numbers_of_atoms(batch, sizes)
    width = x.shape[1]
    # A structure that lacks an atom holds a copy of another one in its place, which `fn` never sees.
    padded = x.detach()[torch.arange(len(sizes) * int(sizes.max()), device=x.device) % len(x)].view(
        len(sizes), -1, width
    )
    padded[batch, numbers] = x.detach()
    probe = Probe(
        lambda rows: energies(batch, fn, rows[batch, numbers])[: len(sizes)], Points(padded, 2), state, is_whole=True
    )
    # The first atoms are those that most structures have.
    atoms = range(min(padded.shape[1], max(_MOST_DERIVATIVES // len(wanted), 1)))
    indices = tuple(tuple(atom * width + axis for axis in index) for atom in atoms for index in wanted)
    found = defaultdict(list)
    for kind, index, point in _findings(probe, indices, is_sampled=True):
        found[kind, index and tuple(column % width for column in index)].append(point)
    for (kind, index), points in found.items():
        if kind != "zero" or len(points) == len(atoms):
            yield Finding(kind, index, points[0])


def _some_up_to(order: int, width: int) -> Indices:
    """All derivatives if they are few. Otherwise the pure ones and some mixed ones of columns that are spread out."""
    orders = range(1, order + 1)
    if math.comb(width + order, order) <= _MOST_DERIVATIVES + 1:
        return ((), *(index for k in orders for index in combinations_with_replacement(range(width), k)))
    columns = np.unique(np.linspace(0, width - 1, max(_MOST_DERIVATIVES // order, 1)).round()).astype(int).tolist()
    mixed = islice(combinations_with_replacement(columns, min(order, 2)), _MOST_DERIVATIVES // 4)
    return tuple(dict.fromkeys([*((column,) * k for k in orders for column in columns), *mixed]))


def _spelled(index: Index | None, given: dict[Index, Any], names: Names) -> Any:
    if not index or index in given:
        return given[index] if index else None
    uses_names = not given or any(isinstance(column, str) for entry in given.values() for column in entry)
    if names is None or not uses_names:
        return index
    words = tuple(names[column] for column in index)
    uses_strings = any(isinstance(entry, str) for entry in given.values()) or not given
    return "".join(words) if uses_strings and max(map(len, names)) == 1 else words


def _findings(whole: Probe, wanted: Indices, is_sampled: bool) -> Iterator[Finding]:
    """If ``wanted`` is only a sample of the derivatives, the columns that it lacks are screened too."""
    probe = whole.sample(_POINTS_DIFFERENCED)
    probe.warm_up()
    if probe.is_random():
        yield Finding("random")
        return
    indices = closure(wanted)
    if is_sampled and sum(len(index) == 1 for index in indices) < probe.x.shape[1]:
        indices = closure((*wanted, *((column,) for column in probe.suspects())))
    scanned = whole.sample(_POINTS_SCANNED, with_extremes=True)
    derivatives = scanned.partials(scanned.x, indices)
    for index, values in derivatives.items():
        if (is_bad := ~values.isfinite().all(1)).any():
            yield Finding("not_finite", index, scanned.first_of(is_bad))
    if probe.is_coupled():  # differences would move all points at once, and mean nothing
        yield Finding("coupled")
        return
    mismatches = probe.mismatches(indices)
    for index in indices[1:]:
        if index in mismatches:
            yield Finding("mismatch", index, mismatches[index])
        elif index in wanted and not derivatives[index].any():
            yield Finding("zero", index)
