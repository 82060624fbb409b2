"""The residuals of ``small_networks.py`` in JAX, in the three ways that it offers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import folx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.jet import jet
from torch import Tensor, nn

Function = Callable[[Any], Any]


def along(function: Function, direction: Any) -> Function:
    return lambda point: jax.jvp(function, (point,), (direction,))[1]


def by_jvp(u: Function, point: Any, direction: Any, order: int) -> list[Any]:
    """The value and the derivatives along a direction. The compiler shares what they have in common."""
    return [u(point), *(by_jvp(along(u, direction), point, direction, order - 1) if order else [])]


def by_jet(u: Function, point: Any, direction: Any, order: int) -> list[Any]:
    value, terms = jet(u, (point,), ([direction, *[jnp.zeros_like(point)] * (order - 1)],))
    return [value, *terms]


def laplacian(series: Callable, u: Function, point: Any) -> Any:
    return jax.vmap(lambda direction: series(u, point, direction, 2)[2])(jnp.eye(len(point))).sum(0)


def burgers(series: Callable, u: Function, point: Any) -> Any:
    x, t = jnp.eye(2)
    value, u_x, u_xx = series(u, point, x, 2)
    return along(u, t)(point) + value * u_x - 0.01 * u_xx


def kdv(series: Callable, u: Function, point: Any) -> Any:
    x, t = jnp.eye(2)
    value, u_x, _, u_xxx = series(u, point, x, 3)
    return along(u, t)(point) + 6 * value * u_x + u_xxx


def navier_stokes(series: Callable, fields: Function, point: Any) -> Any:
    x, y, t = jnp.eye(3)

    def velocity(point: Any) -> Any:
        return jnp.stack([along(fields, y)(point)[0], -along(fields, x)(point)[0]])

    (w, w_x, w_xx), (_, w_y, w_yy) = (series(velocity, point, direction, 2) for direction in (x, y))
    pressure = jnp.stack([along(fields, direction)(point)[1] for direction in (x, y)])
    return along(velocity, t)(point) + w[0] * w_x + w[1] * w_y + pressure - 0.01 * (w_xx + w_yy)


def steps(kind: str, net: nn.Sequential, x: Tensor, expected: Tensor) -> dict[str, Callable[[], object]]:
    """A jitted step for each way, which is checked against the ``expected`` residual."""

    def at(residual: Callable, layers: list, point: Any) -> Any:
        def u(h: Any) -> Any:
            for weight, bias in layers[:-1]:
                h = jnp.tanh(h @ weight + bias)
            return h @ layers[-1][0] + layers[-1][1]

        return residual(u, point)

    ways = {series.__name__: partial(globals()[kind], series) for series in (by_jvp, by_jet)}
    if kind == "laplacian":
        ways["folx"] = lambda u, point: folx.forward_laplacian(u)(point).laplacian
    # As lists, because `ops` must take a snapshot of each weight that NumPy could write to.
    layers = [(jnp.array(layer.weight.T.tolist()), jnp.array(layer.bias.tolist())) for layer in net[::2]]
    points, found = jnp.array(x.numpy()), {}
    for name, way in ways.items():
        run = residual = jax.jit(jax.vmap(partial(at, way), (None, 0)))
        np.testing.assert_allclose(residual(layers, points), expected.detach(), rtol=1e-3, atol=1e-5)
        if net[0].weight.requires_grad:
            run = jax.jit(jax.grad(lambda *args, residual=residual: jnp.square(residual(*args)).mean()))
        found[name] = lambda run=run: jax.block_until_ready(run(layers, points))
    return found
