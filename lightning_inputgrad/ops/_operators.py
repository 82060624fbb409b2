"""The operators on functions of points. In their shapes, ``C`` stands for whatever axes ``fn`` gives each point."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from lightning_inputgrad.ops._arguments import Dims, Names, check_floating, check_probes, parse_dims, parse_wanted
from lightning_inputgrad.ops._costs import Cost, cost_of, cost_of_derivatives
from lightning_inputgrad.ops._dispatch import Call, Function, run
from lightning_inputgrad.ops._points import Inputs, Points
from lightning_inputgrad.ops._protocol import Directions, Engine, Shape
from lightning_inputgrad.ops._reverse.structures import StructurePass, checked_batch, energies
from lightning_inputgrad.ops._surroundings import public_operator, refuse_capture

# The coefficients of a Hessian grow as the square of this.
_MOST_FORWARD_HESSIAN_COLUMNS = 4


class Derivatives(NamedTuple):
    """``value`` is ``(..., C)``, ``jacobian`` is ``(..., C, D)`` and ``laplacian`` is ``(..., C)``."""

    value: Tensor
    jacobian: Tensor
    laplacian: Tensor


@public_operator
def derivatives(
    fn: Function,
    x: Inputs,
    dims: Dims = None,
    *,
    point_dims: int = 1,
    create_graph: bool | None = None,
    fused: bool = False,
) -> Derivatives:
    """The value, the Jacobian and the Laplacian, from one pass.

    Args:
        fn: A function or module, in which no point depends on another.
        x: The points, ``(..., D)``, or a tuple of such tensors for ``fn(*x)``.
        dims: The columns of ``x`` that the Laplacian sums over. The default is all, and the Jacobian always has all.
        point_dims: How many trailing axes of ``x`` make one point.
        create_graph: Whether the result has a graph. By default it does if grad mode is on and anything requires grad.
        fused: Wait for a compiler. The kernel then runs from the first call, and a replay compiles its activations.

    Returns:
        ``.value`` of shape ``(..., C)``, ``.jacobian`` of shape ``(..., C, D)`` and ``.laplacian`` like the value.

    Examples:
        >>> u = derivatives(lambda p: p[:, :1] ** 3 * p[:, 1:], torch.tensor([[2.0, 5.0]]), dims=[0])
        >>> u.value.tolist(), u.jacobian.tolist(), u.laplacian.tolist()
        ([[40.0]], [[[60.0, 8.0]]], [[60.0]])
    """
    points = Points(x, point_dims)
    summed = parse_dims(dims, points.width)

    def operator(engine: Engine) -> Derivatives:
        value, slopes, total = engine.derivatives(summed)
        return Derivatives(_shaped(points, value), _shaped(points, slopes, points.point_shape), _shaped(points, total))

    return run(fn, points, operator, cost_of_derivatives(points.width, len(summed)), create_graph, fused)


@public_operator
def laplacian(
    fn: Function,
    x: Inputs,
    dims: Dims = None,
    *,
    probes: int | Tensor | None = None,
    point_dims: int = 1,
    create_graph: bool | None = None,
    fused: bool = False,
) -> Tensor:
    """The sum of the second derivatives of each output.

    Args:
        fn: A function or module, in which no point depends on another.
        x: The points, ``(..., D)``, or a tuple of such tensors for ``fn(*x)``.
        dims: The columns of ``x`` to sum over. The default is all.
        probes: Estimate the result without bias from that many random sign vectors for each point, at most 10,000. A
            tensor ``(count, ..., len(dims))`` gives the mean over your own vectors, which count as constants.
        point_dims: How many trailing axes of ``x`` make one point.
        create_graph: Whether the result has a graph. By default it does if grad mode is on and anything requires grad.
        fused: Wait for a compiler. The kernel then runs from the first call, and a replay compiles its activations.

    Returns:
        A tensor of shape ``(..., C)``, like ``fn(x)``.

    Examples:
        >>> laplacian(lambda p: p.square().sum(1, keepdim=True), torch.ones(1, 3)).tolist()
        [[6.0]]
    """
    points = Points(x, point_dims)
    along = _directions(points, parse_dims(dims, points.width), probes)
    cost = cost_of_derivatives(len(along), len(along))
    return run(
        fn, points, lambda engine: _shaped(points, _mean(engine.laplacian(along), along)), cost, create_graph, fused
    )


@public_operator
def jacobian(
    fn: Function,
    x: Inputs,
    dims: Dims = None,
    *,
    point_dims: int = 1,
    create_graph: bool | None = None,
    fused: bool = False,
) -> Tensor:
    """The derivative of each output by each input.

    Args:
        fn: A function or module, in which no point depends on another.
        x: The points, ``(..., D)``, or a tuple of such tensors for ``fn(*x)``.
        dims: The columns of ``x`` to differentiate by. The default is all.
        point_dims: How many trailing axes of ``x`` make one point.
        create_graph: Whether the result has a graph. By default it does if grad mode is on and anything requires grad.
        fused: Wait for a compiler. The kernel then runs from the first call, and a replay compiles its activations.

    Returns:
        A tensor of shape ``(..., C, D)``. It ends in the axes of one point, or with ``dims`` or a tuple in one axis of
        columns.

    Examples:
        >>> jacobian(torch.square, torch.tensor([[1.0, 2.0]])).tolist()
        [[[2.0, 0.0], [0.0, 4.0]]]
    """
    points = Points(x, point_dims)
    columns = parse_dims(dims, points.width)
    axes = points.point_shape if dims is None else (len(columns),)
    cost = Cost(1, len(columns) + 1, 1)
    return run(fn, points, lambda engine: _shaped(points, engine.jacobian(columns), axes), cost, create_graph, fused)


@public_operator
def divergence(
    fn: Function,
    x: Inputs,
    dims: Dims = None,
    *,
    probes: int | Tensor | None = None,
    point_dims: int = 1,
    create_graph: bool | None = None,
    fused: bool = False,
) -> Tensor:
    """The sum of the derivatives of output ``i`` by column ``dims[i]``.

    Args:
        fn: A function or module, in which no point depends on another.
        x: The points, ``(..., D)``, or a tuple of such tensors for ``fn(*x)``.
        dims: One column of ``x`` for each output. The default is all, in order.
        probes: Estimate the result without bias from that many random sign vectors for each point, at most 10,000. A
            tensor ``(count, ..., len(dims))`` gives the mean over your own vectors, which count as constants.
        point_dims: How many trailing axes of ``x`` make one point.
        create_graph: Whether the result has a graph. By default it does if grad mode is on and anything requires grad.
        fused: Wait for a compiler. The kernel then runs from the first call, and a replay compiles its activations.

    Returns:
        One number for each point, ``(...)``.

    Examples:
        >>> divergence(torch.square, torch.tensor([[1.0, 2.0]])).tolist()
        [6.0]
    """
    points = Points(x, point_dims)
    columns = parse_dims(dims, points.width)
    along = _directions(points, columns, probes)

    def operator(engine: Engine) -> Tensor:
        return points.shaped(_mean(engine.divergence(along, columns), along), ())

    cost = Cost(1, len(along) + 1, len(along), per_output=False)
    return run(fn, points, operator, cost, create_graph, fused)


@overload
def hessian(
    fn: Function,
    x: Inputs,
    dims: Dims = None,
    *,
    point_dims: int = 1,
    create_graph: bool | None = None,
    fused: bool = False,
) -> Tensor: ...
@overload
def hessian(fn: Function, x: Tensor, *, batch: Tensor, create_graph: bool | None = None) -> list[Tensor]: ...
@public_operator
def hessian(
    fn: Function,
    x: Inputs,
    dims: Dims = None,
    *,
    batch: Tensor | None = None,
    point_dims: int = 1,
    create_graph: bool | None = None,
    fused: bool = False,
) -> Tensor | list[Tensor]:
    """All second derivatives of each output.

    Args:
        fn: A function or module, in which no point depends on another.
        x: The points, ``(..., D)``, or a tuple of such tensors for ``fn(*x)``.
        dims: The columns of ``x`` to differentiate by. The default is all.
        batch: For structures of different sizes, the structure of each atom, ``(atoms,)``. Then ``x`` is
            ``(atoms, D)``, and ``fn`` returns one number for each structure.
        point_dims: How many trailing axes of ``x`` make one point.
        create_graph: Whether the result has a graph. By default it does if grad mode is on and anything requires grad.
        fused: Wait for a compiler. The kernel then runs from the first call, and a replay compiles its activations.

    Returns:
        A tensor of shape ``(..., C, D, D)``, which ends in the axes of one point twice, or with ``dims`` in two axes of
        columns. With ``batch``, a list with an ``(n, D, n, D)`` tensor for each structure of ``n`` atoms.

    Examples:
        >>> hessian(lambda p: p[:, :1] * p[:, 1:], torch.ones(1, 2)).tolist()
        [[[[0.0, 1.0], [1.0, 0.0]]]]
    """
    if batch is not None:
        if dims is not None or point_dims != 1:
            raise ValueError(f"Expected no `dims` or `point_dims` with `batch`, but got {dims!r} and {point_dims!r}.")
        return _block_hessians(fn, x, batch, create_graph)
    points = Points(x, point_dims)
    columns = parse_dims(dims, points.width)
    width = len(columns)
    axes = 2 * (points.point_shape if dims is None else (len(columns),))
    obstacle = "A Hessian of many columns has too many entries" if width > _MOST_FORWARD_HESSIAN_COLUMNS else None
    cost = Cost(2, (width + 1) * (width + 2) // 2, 1 + 2 * width, obstacle=obstacle)
    return run(fn, points, lambda engine: _shaped(points, engine.hessian(columns), axes), cost, create_graph, fused)


@public_operator
def partials(
    fn: Function,
    x: Inputs,
    wanted: Iterable[Sequence[int | str]],
    names: Names = None,
    *,
    point_dims: int = 1,
    create_graph: bool | None = None,
    fused: bool = False,
) -> tuple[Tensor, ...]:
    """Derivatives of any order, from one call.

    Args:
        fn: A function or module, in which no point depends on another.
        x: The points, ``(..., D)``, or a tuple of such tensors for ``fn(*x)``.
        wanted: For each derivative, a tuple of columns of ``x`` such as ``(0, 0, 1)``, or ``()`` for the value. With
            ``names`` it may be a string of letters, such as ``"xxt"`` or ``""``, or a tuple of words.
        names: A letter or a word for each column of ``x``, such as ``"xt"`` or ``["spot", "vol"]``.
        point_dims: How many trailing axes of ``x`` make one point.
        create_graph: Whether the result has a graph. By default it does if grad mode is on and anything requires grad.
        fused: Wait for a compiler. The kernel then runs from the first call, and a replay compiles its activations.

    Returns:
        A tensor of shape ``(..., C)`` for each entry of ``wanted``.

    Examples:
        >>> u, u_t, u_xxx = partials(lambda p: p[:, :1] ** 3 * p[:, 1:], torch.ones(1, 2), ["", "t", "xxx"], "xt")
        >>> u.item(), u_t.item(), u_xxx.item()
        (1.0, 1.0, 6.0)
    """
    points = Points(x, point_dims)
    indices = parse_wanted(wanted, names, points.width)

    def operator(engine: Engine) -> tuple[Tensor, ...]:
        return tuple(_shaped(points, result) for result in engine.partials(indices))

    return run(fn, points, operator, cost_of(indices), create_graph, fused)


def _block_hessians(fn: Function, x: Any, batch: Tensor, create_graph: bool | None) -> list[Tensor]:
    call = Call(fn, Points(x, 1), Cost(2, 0, 0), create_graph, fused=False)
    refuse_capture("`hessian` with `batch`", call.device)
    with torch.inference_mode(False):
        batch = checked_batch(batch, x)
        return call.reverse(StructurePass, partial(energies, batch), x, lambda engine: engine.blocks(batch))


def _shaped(points: Points, result: Tensor, input_axes: Shape = ()) -> Tensor:
    return points.shaped(result, points.output_shape + input_axes)


def _directions(points: Points, columns: list[int], probes: int | Tensor | None) -> Directions:
    """The columns, or ``(count, N, D)`` vectors in them. Drawn here, so that both engines get the same."""
    if probes is None:
        return columns
    like = points.tensors[0]
    with torch.inference_mode(False):
        if isinstance(probes, Tensor):
            given = torch.stack([points.matrix([probe]) for probe in _checked(probes, points, len(columns))])
            vectors = torch.zeros(len(given), points.count, points.width, dtype=like.dtype, device=like.device)
            for column, entries in zip(columns, given.detach().unbind(2), strict=True):
                vectors.select(2, column).copy_(entries)
            return vectors
        check_probes(probes)
        signs = torch.empty(probes, points.count, points.width, dtype=like.dtype, device=like.device)
        signs.bernoulli_().mul_(2).sub_(1)
        for column in set(range(points.width)) - set(columns):
            signs.select(2, column).zero_()
    return signs


def _checked(probes: Tensor, points: Points, columns: int) -> Tensor:
    check_floating("probes", probes)
    shapes = [(*points.leading, columns)]
    if columns == points.width and not points.is_tuple:
        shapes.append(tuple(points.tensors[0].shape))
    if not probes.ndim or not len(probes) or probes.shape[1:] not in shapes:
        expected = ", ".join(map(str, shapes[0]))
        raise ValueError(f"Expected `probes` of shape (count, {expected}), but got {tuple(probes.shape)}.")
    return probes


def _mean(total: Tensor, along: Directions) -> Tensor:
    return total / len(along) if isinstance(along, Tensor) else total
