"""The networks that the benchmarks of ``ops`` share, and how their derivatives are usually taken."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_inputgrad import ops

Residual = Callable[[nn.Module, Tensor], Tensor]


class Sin(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()


class Size(NamedTuple):
    inputs: int
    width: int
    depth: int
    rows: int
    activation: type = nn.Tanh

    def __str__(self) -> str:
        suffix = "" if self.activation is nn.Tanh else f" with {self.activation.__name__}"
        return f"{self.inputs} inputs, {self.depth} layers of {self.width}{suffix}, {self.rows:,} points"

    def build(self, trainable: bool = False, outputs: int = 1) -> tuple[nn.Sequential, Tensor]:
        sizes = [self.inputs] + [self.width] * (self.depth - 1)
        layers = [layer for size in sizes for layer in (nn.Linear(size, self.width), self.activation())]
        net = nn.Sequential(*layers, nn.Linear(self.width, outputs))
        return net.requires_grad_(trainable), torch.randn(self.rows, self.inputs)


def slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def nested_laplacian(net: nn.Module, x: Tensor) -> Tensor:
    """What a PINN's residual function usually does."""
    return laplacian_of_marked(net, x.detach().requires_grad_(True))


def laplacian_of_marked(net: nn.Module, x: Tensor) -> Tensor:
    first = slope(net(x), x)
    return sum(slope(first[:, i], x)[:, i : i + 1] for i in range(x.shape[1]))


def nested_burgers(net: nn.Module, x: Tensor) -> Tensor:
    x = x.detach().requires_grad_(True)
    first = slope(u := net(x), x)
    return first[:, 1:] + u * first[:, :1] - 0.01 * slope(first[:, 0], x)[:, :1]


def burgers(net: nn.Module, x: Tensor, fused: bool = False) -> Tensor:
    u, u_t, u_x, u_xx = ops.partials(net, x, ["", "t", "x", "xx"], names="xt", fused=fused)
    return u_t + u * u_x - 0.01 * u_xx


def step(residual: Residual, net: nn.Module, x: Tensor) -> None:
    """The residual, and its backward pass to the weights if they train."""
    value = residual(net, x)
    if next(net.parameters()).requires_grad:
        net.zero_grad()
        value.square().mean().backward()


class Problem(NamedTuple):
    size: Size
    nested: Residual = nested_laplacian
    ours: Callable[..., Tensor] = ops.laplacian

    def __str__(self) -> str:
        return f"{'Burgers' if self.ours is burgers else 'Laplacian'}: {self.size}"


LAPLACIANS = [Problem(Size(2, 32, 6, 16384)), Problem(Size(3, 128, 4, 8192)), Problem(Size(16, 128, 4, 4096))]
HEADLINE = [*LAPLACIANS, Problem(Size(2, 20, 8, 10000), nested_burgers, burgers)]
