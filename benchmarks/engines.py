"""``ops`` over nested autograd where the choice of the engine is close, and at ten times the usual sizes."""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial

import torch
from measuring import interleaved, peak_mib, print_table, ratio, start
from problems import Problem, Sin, Size, burgers, nested_burgers, step
from torch import Tensor, nn

from lightning_inputgrad import ops


class LayerNorm(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LayerNorm(64), nn.Tanh())


def nested_gradient(net: nn.Module, x: Tensor) -> Tensor:
    u = net(x := x.detach().requires_grad_())
    return torch.autograd.grad(u.sum(), x, create_graph=next(net.parameters()).requires_grad)[0][:, None]


def burgers_by_taylor(net: nn.Module, x: Tensor) -> Tensor:
    return nested_burgers(partial(ops.taylor, net, wanted=["t", "xx"], names="xt"), x)


def compare(problem: Problem, trains: bool, rounds: int, device: str) -> list[str]:
    net, x = problem.size.build(trains)
    runs = {residual: partial(step, residual, net, x) for residual in (problem.nested, problem.ours)}
    nested, ours = interleaved(runs, rounds, calls=3).values()
    torch.testing.assert_close(problem.ours(net, x), problem.nested(net, x), rtol=1e-3, atol=1e-5)
    memory = [peak_mib(run, device) for run in runs.values()]
    return [
        f"{statistics.median(nested) * 1e3:.1f} ms",
        f"{ratio(nested, ours):.2f}x",
        "{:.0f} to {:.1f}".format(*memory),
    ]


def sizes() -> dict[str, Problem]:
    usual = Size(3, 64, 4, 4096)
    changed = [{}, {"rows": 40960}, {"width": 640}, {"depth": 40}, {"inputs": 30}]
    changed += [{"activation": kind} for kind in (Sin, nn.SiLU, nn.GELU, nn.Softplus, nn.Mish)]
    return {str(problem): problem for problem in (Problem(usual._replace(**change)) for change in changed)}


def close_calls() -> dict[str, Problem]:
    """Few points, first derivatives, and layers that are too wide for the kernel."""
    shapes = [(20, 256), (20, 16384), (64, 256), (64, 1024), (64, 16384), (512, 256)]
    problems = {}
    with_elu = [Size(2, width, 4, points, nn.ELU) for width, points in shapes]
    for size in (*with_elu, Size(2, 64, 4, 4096, LayerNorm)):
        problems[f"Gradient: {size}"] = Problem(size, nested_gradient, ops.jacobian)
        problems[f"Burgers: {size}"] = Problem(size, nested_burgers, burgers)
        problems[f"Burgers by `taylor`: {size}"] = Problem(size, nested_burgers, burgers_by_taylor)
        problems[f"Laplacian: {size}"] = Problem(size)
    return problems


def time_fusing(rounds: int) -> None:
    """These layers are too wide for the kernel, so they are replayed."""
    net, x = Size(3, 320, 4, 4096).build(trainable=True)
    runs = {fused: partial(step, partial(ops.laplacian, fused=fused), net, x) for fused in (False, True)}
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        began = time.perf_counter()
        runs[True]()
        seconds, gain = time.perf_counter() - began, ratio(*interleaved(runs, rounds).values())
    print(f"\n`fused=True` makes a replayed training step {gain:.2f}x as fast, after compiling for {seconds:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = start(parser, rounds=3)
    if args.device != "cpu":  # a default device sends each operation through a hook in Python
        torch.set_default_device(args.device)
    header = [f"{mode}: {figure}" for mode in ("Training", "Evaluation") for figure in ("autograd", "speed", "MiB")]
    # The first calls of a loop also check `fn`, so close calls need more rounds.
    for title, problems, rounds in [("Sizes", sizes(), args.rounds), ("Close calls", close_calls(), 5 * args.rounds)]:
        rows = [
            [name, *(cell for trains in (True, False) for cell in compare(problem, trains, rounds, args.device))]
            for name, problem in problems.items()
        ]
        print_table([title, *header], rows)
    time_fusing(args.rounds)


if __name__ == "__main__":
    main()
