"""``ops`` over nested autograd, through the functions whose higher derivatives it corrects."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from engines import nested_gradient
from measuring import interleaved, print_table, ratio, start
from problems import Residual, Size, nested_laplacian, step
from torch import Tensor, nn

from lightning_inputgrad import ops

POINTS, WIDTH = 4096, 64
OPERATORS = {"Gradient": (nested_gradient, ops.jacobian), "Laplacian": (nested_laplacian, ops.laplacian)}


class Activation(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


class RadialBasis(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.centres, self.weights = nn.Parameter(torch.randn(WIDTH, inputs)), nn.Linear(WIDTH, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.weights(torch.exp(-(torch.cdist(x, self.centres) ** 2) / x.shape[1]))


def models() -> dict[str, tuple[nn.Module, Tensor]]:
    functions = {
        "`logaddexp`": lambda h: torch.logaddexp(h, -h),
        "Instance norm": lambda h: F.instance_norm(h.unflatten(1, (4, -1))).flatten(1).tanh(),
        "`polar`": lambda h: torch.polar(h * h, h).real.tanh(),
    }
    found = {name: Size(2, WIDTH, 4, POINTS, partial(Activation, f)).build() for name, f in functions.items()}
    for inputs in (2, 3, 16):
        found[f"`cdist` of {inputs} columns"] = RadialBasis(inputs), torch.randn(POINTS, inputs)
    return found


def speed(nested: Residual, ours: Residual, net: nn.Module, x: Tensor, rounds: int) -> str:
    runs = {"nested": partial(step, nested, net, x), "ours": partial(step, ours, net, x)}
    return f"{ratio(*interleaved(runs, rounds, calls=3).values()):.2f}x"


def main() -> None:
    args = start(argparse.ArgumentParser(description=__doc__), rounds=9)
    rows = []
    for name, (net, x) in models().items():
        rows.append([name])
        for nested, ours in OPERATORS.values():
            speeds = [speed(nested, ours, net.requires_grad_(trains), x, args.rounds) for trains in (True, False)]
            rows[-1].append(", ".join(speeds))
    print_table(["Training and evaluation", *OPERATORS], rows)


if __name__ == "__main__":
    main()
