"""PDE residuals as their authors write them, with ``torch.autograd.grad`` on separate columns."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


def d(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def laplace(u: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return d(d(u, x), x) + d(d(u, y), y)


def momentum(u: Tensor, v: Tensor, p: Tensor, x: Tensor, y: Tensor, t: Tensor) -> list[Tensor]:
    residuals = []
    for w, along in ((u, x), (v, y)):
        w_x, w_y = d(w, x), d(w, y)
        residuals.append(d(w, t) + u * w_x + v * w_y + d(p, along) - 0.01 * (d(w_x, x) + d(w_y, y)))
    return residuals


def stream_function(psi: Tensor, p: Tensor, x: Tensor, y: Tensor, t: Tensor) -> list[Tensor]:
    return momentum(d(psi, y), -d(psi, x), p, x, y, t)


def velocity_and_pressure(u: Tensor, v: Tensor, p: Tensor, x: Tensor, y: Tensor, t: Tensor) -> list[Tensor]:
    return [*momentum(u, v, p, x, y, t), d(u, x) + d(v, y)]


def elasticity(u: Tensor, v: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
    modulus, u_x, v_y = 1 + 0.5 * x * y, d(u, x), d(v, y)
    along_x, along_y = modulus * (u_x + 0.3 * v_y), modulus * (v_y + 0.3 * u_x)
    shear = 0.35 * modulus * (d(u, y) + d(v, x))
    return [d(along_x, x) + d(shear, y), d(shear, x) + d(along_y, y)]


def plate(w: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
    return [laplace(laplace(w, x, y), x, y) - 1]


def kdv(u: Tensor, x: Tensor, t: Tensor) -> list[Tensor]:
    u_x = d(u, x)
    return [d(u, t) + 6 * u * u_x + d(d(u_x, x), x)]


def helmholtz(u: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
    return [laplace(u, x, y) + u]


def burgers(u: Tensor, x: Tensor, t: Tensor) -> list[Tensor]:
    u_x = d(u, x)
    return [d(u, t) + u * u_x - 0.01 * d(u_x, x)]


class Equation(NamedTuple):
    """``residuals`` takes the outputs, and then the inputs."""

    residuals: Callable[..., list[Tensor]]
    outputs: int
    names: str
    wanted: list[str]


EQUATIONS = {
    "Navier-Stokes by stream function": Equation(stream_function, 2, "xyt", ["xxx", "xxy", "xyy", "yyy", "xt", "yt"]),
    "Plane elasticity": Equation(elasticity, 2, "xy", ["xx", "xy", "yy"]),
    "A plate, the Laplacian twice": Equation(plate, 1, "xy", ["xxxx", "xxyy", "yyyy"]),
    "Navier-Stokes by velocity and pressure": Equation(velocity_and_pressure, 3, "xyt", ["xx", "yy", "t"]),
    "Korteweg-de Vries": Equation(kdv, 1, "xt", ["xxx", "t"]),
    "Helmholtz": Equation(helmholtz, 1, "xy", ["xx", "yy"]),
    "Burgers": Equation(burgers, 1, "xt", ["xx", "t"]),
}
