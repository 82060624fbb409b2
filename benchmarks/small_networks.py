"""``ops`` at the sizes that PINNs use, over nested autograd. With ``--jax``, also over the best way that JAX has."""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from typing import NamedTuple

import torch
from applications import residual_of
from measuring import interleaved, print_table, ratio, start
from problems import Residual, Size, burgers, nested_burgers, nested_laplacian, slope, step
from residuals import EQUATIONS
from torch import Tensor, nn

from lightning_inputgrad import ops
from lightning_inputgrad.ops._forward.kernel import library


def nested_kdv(net: nn.Module, x: Tensor) -> Tensor:
    first = slope(u := net(x := x.detach().requires_grad_()), x)
    return first[:, 1:] + 6 * u * first[:, :1] + slope(slope(first[:, 0], x)[:, 0], x)[:, :1]


def kdv(net: nn.Module, x: Tensor) -> Tensor:
    u, u_t, u_x, u_xxx = ops.partials(net, x, ["", "t", "x", "xxx"], names="xt")
    return u_t + 6 * u * u_x + u_xxx


class Case(NamedTuple):
    kind: str
    size: Size
    nested: Residual
    ours: Residual
    outputs: int = 1


FLOW = partial(residual_of, EQUATIONS["Navier-Stokes by stream function"])
CASES = [
    Case("laplacian", Size(2, 32, 6, 0), nested_laplacian, ops.laplacian),
    Case("laplacian", Size(3, 128, 4, 0), nested_laplacian, ops.laplacian),
    Case("laplacian", Size(16, 128, 4, 0), nested_laplacian, ops.laplacian),
    Case("burgers", Size(2, 20, 8, 0), nested_burgers, burgers),
    Case("kdv", Size(2, 32, 3, 0), nested_kdv, kdv),
    Case("navier_stokes", Size(3, 64, 4, 0), partial(FLOW, None), partial(FLOW, False), outputs=2),
]


def speedups(case: Case, points: int, trains: bool, args: argparse.Namespace) -> list[float]:
    """Over nested autograd, and over JAX."""
    net, x = case.size._replace(rows=points).build(trains, case.outputs)
    expected = case.nested(net, x)
    for _ in range(3):  # the last is the kernel's
        torch.testing.assert_close(case.ours(net, x), expected, rtol=1e-3, atol=1e-5)
    runs = {"ours": partial(step, case.ours, net, x), "nested": partial(step, case.nested, net, x)}
    if args.jax:
        import in_jax

        runs |= in_jax.steps(case.kind, net, x, expected)
    ours, nested, *others = interleaved(runs, args.rounds, calls=3).values()
    return [ratio(nested, ours), *([min(ratio(other, ours) for other in others)] if others else [])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, nargs="+", default=[256, 1024, 4096])
    parser.add_argument("--jax", action="store_true", help="needs `pip install jax folx`")
    args = start(parser, rounds=5)
    if args.jax:  # JAX sizes its thread pool by the cores that it may use
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        began = time.perf_counter()
        library.load(torch.float32)
        print(f"Compiling the kernel with an empty cache: {time.perf_counter() - began:.1f} s")
    settings = [(points, trains) for trains in (True, False) for points in args.points]
    table = [[speedups(case, *setting, args) for setting in settings] for case in CASES]
    header = [f"{'Training' if trains else 'Evaluation'}, {points}" for points, trains in settings]
    names = [f"{case.kind}: {str(case.size).rpartition(', ')[0]}" for case in CASES]
    for position, baseline in enumerate(["nested autograd", "JAX"][: 1 + args.jax]):
        figures = [[cell[position] for cell in row] for row in table]
        figures.append(list(map(statistics.geometric_mean, zip(*figures, strict=True))))
        rows = zip([*names, "Geometric mean"], figures, strict=True)
        print_table([f"Over {baseline}", *header], [[name, *(f"{cell:.1f}x" for cell in row)] for name, row in rows])


if __name__ == "__main__":
    main()
