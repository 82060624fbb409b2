"""A training step on ``u_t - u_xx`` for networks as people write them: ``ops`` over nested autograd."""

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from measuring import interleaved, print_table, ratio, start
from problems import Sin, slope, step
from torch import Tensor, nn

from lightning_inputgrad import ops

WIDTH = 64


def mlp(inputs: int = 2, outputs: int = 1, activation: Callable[[], nn.Module] = nn.Tanh) -> nn.Sequential:
    layers = [layer for size in (inputs, WIDTH, WIDTH, WIDTH) for layer in (nn.Linear(size, WIDTH), activation())]
    return nn.Sequential(*layers, nn.Linear(WIDTH, outputs))


class Formula(nn.Module):
    """``function(x, *parts)``, where the parts are modules or trainable tensors."""

    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module | Tensor) -> None:
        super().__init__()
        self.function = function
        self.parts = nn.ParameterList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.parts)


def octaves(x: Tensor, net: nn.Module) -> Tensor:
    angles = (x[:, :, None] * 2.0 ** torch.arange(4)).flatten(1)
    return net(torch.cat([x, angles.sin(), angles.cos()], 1))


def polar(x: Tensor, net: nn.Module) -> Tensor:
    return net(torch.stack([x.norm(dim=1), torch.atan2(x[:, 1], x[:, 0])], 1))


def with_boundary(x: Tensor, net: nn.Module) -> Tensor:
    position, time = x.unbind(1)
    return torch.sin(math.pi * position) + time * position * (1 - position) * net(x).squeeze(1)


def filled_in(x: Tensor, net: nn.Module) -> Tensor:
    features = x.new_empty(len(x), 3)
    features[:, 0] = torch.cos(2 * math.pi * x[:, 0])
    features[:, 1] = torch.sin(2 * math.pi * x[:, 0])
    features[:, 2] = x[:, 1]
    return net(features)


def gated(x: Tensor, left: nn.Module, right: nn.Module, first: nn.Module, *layers: nn.Module) -> Tensor:
    u = left(x).tanh()
    v = right(x).tanh()
    hidden = first(x).tanh()
    for layer in layers[:-1]:
        hidden = torch.lerp(u, v, layer(hidden).sigmoid())
    return layers[-1](hidden)


def residual_blocks(x: Tensor, first: nn.Module, *layers: nn.Module) -> Tensor:
    hidden = first(x)
    for layer in layers[:-1]:
        hidden = hidden + F.silu(layer(hidden))
    return layers[-1](hidden)


def linears(*sizes: tuple[int, int]) -> list[nn.Module]:
    return [nn.Linear(*size) for size in sizes]


FIRST = (2, WIDTH)
REST = [(WIDTH, WIDTH)] * 3 + [(WIDTH, 1)]
NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "tanh": mlp,
    **{kind.__name__: partial(mlp, activation=kind) for kind in (Sin, nn.GELU, nn.ELU, nn.Mish, nn.Softsign)},
    "Gaussian": lambda: mlp(activation=lambda: Formula(lambda h: torch.exp(-(h**2)))),
    "squared ReLU": lambda: mlp(activation=lambda: Formula(lambda h: F.relu(h) ** 2)),
    "adaptive slope": lambda: mlp(activation=lambda: Formula(lambda h, a: torch.tanh(a * h), torch.ones(()))),
    "snake": lambda: mlp(activation=lambda: Formula(lambda h, a: h + (a * h).sin() ** 2 / a, torch.ones(WIDTH))),
    "layer norm": lambda: mlp(activation=lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Tanh())),
    "positional encoding": lambda: Formula(octaves, mlp(18)),
    "polar coordinates": lambda: Formula(polar, mlp()),
    "features written by column": lambda: Formula(filled_in, mlp(3)),
    "radial features": lambda: Formula(
        lambda x, net, centres: net(torch.exp(-(x[:, None] - centres).square().sum(2))), mlp(16), torch.rand(16, 2)
    ),
    "hard boundary values": lambda: Formula(with_boundary, mlp()),
    "distance to a circle": lambda: Formula(
        lambda x, net: (2 - x.square().sum(1, keepdim=True)).sqrt() * net(x), mlp()
    ),
    "clamped output": lambda: Formula(lambda x, net: net(x).clamp(-1, 1), mlp()),
    "two domains": lambda: Formula(lambda x, a, b: torch.where(x[:, :1] < 0.5, a(x), b(x)), mlp(), mlp()),
    "mixture of experts": lambda: Formula(
        lambda x, net, gate: (net(x) * gate(x).softmax(1)).sum(1), mlp(2, 4), nn.Linear(2, 4)
    ),
    "gated layers": lambda: Formula(gated, *linears(FIRST, FIRST, FIRST, *REST)),
    "residual blocks": lambda: Formula(residual_blocks, *linears(FIRST, *REST)),
    "branch and trunk": lambda: Formula(
        lambda x, trunk, branch: torch.einsum("nk,k->n", trunk(x), branch), mlp(2, 32), torch.rand(32)
    ),
}


def nested(net: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    first = slope(net(x), x)
    return first[:, 1] - slope(first[:, 0], x)[:, 0]


def by_partials(net: nn.Module, x: Tensor) -> Tensor:
    u_t, u_xx = ops.partials(net, x, ["t", "xx"], names="xt")
    return (u_t - u_xx).flatten()


def by_taylor(net: nn.Module, x: Tensor) -> Tensor:
    return nested(partial(ops.taylor, net, wanted=["t", "xx"], names="xt"), x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=1024)
    args = start(parser, rounds=7)
    rows = []
    speeds = []
    for name, build in NETWORKS.items():
        net = build()
        x = torch.rand(args.points, 2)
        runs = {residual: partial(step, residual, net, x) for residual in (nested, by_partials, by_taylor)}
        stock, *ours = interleaved(runs, args.rounds, calls=2).values()
        for residual in (by_partials, by_taylor):
            torch.testing.assert_close(residual(net, x), nested(net, x), rtol=1e-3, atol=1e-3)
        speeds.append([ratio(stock, times) for times in ours])
        rows.append([name, ops.explain(net, x, ["t", "xx"], "xt").engine, *(f"{speed:.2f}x" for speed in speeds[-1])])
    for name, summary in [("Geometric mean", statistics.geometric_mean), ("Slowest", min)]:
        rows.append([name, "", *(f"{summary(column):.2f}x" for column in zip(*speeds, strict=True))])
    print_table(["Network", "Engine", "`partials`", "`taylor`"], rows)


if __name__ == "__main__":
    main()
