"""The Laplacian of an MLP: ``lightning_inputgrad.ops`` against the alternatives. Run with ``make benchmark``.

DeepXDE and PINA take part if they are installed (``pip install deepxde pina-mathlab``).
"""

import argparse
import logging
import os
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import pytorch_lightning as pl
import torch
from measuring import QUIET, interleaved, peak_mib, print_machine, print_table, ratio
from torch import Tensor, nn

from lightning_inputgrad import InputGradCallback, ops

HEADLINE = [(2, 32, 6, 16384), (3, 128, 4, 8192), (16, 128, 4, 4096)]
Laplacian = Callable[[nn.Module, Tensor], Tensor]


class Sin(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()


class NormedTanh(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.layer_norm(x, x.shape[1:]).tanh()


def problem(dims: int, width: int, depth: int, rows: int, activation: type = nn.Tanh) -> tuple[nn.Sequential, Tensor]:
    layers = [layer for size in [dims] + [width] * (depth - 1) for layer in (nn.Linear(size, width), activation())]
    return nn.Sequential(*layers, nn.Linear(width, 1)).requires_grad_(False), torch.randn(rows, dims)


def label(dims: int, width: int, depth: int, rows: int, activation: type | None = None) -> str:
    return f"{dims}, {width}x{depth}, {rows}" + (f", {activation.__name__}" if activation else "")


def nested(net: nn.Module, x: Tensor) -> Tensor:
    """What a PINN's residual function usually does."""
    x = x.detach().requires_grad_(True)
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    columns = range(x.shape[1])
    return sum(torch.autograd.grad(slope[:, i].sum(), x, create_graph=True)[0][:, i : i + 1] for i in columns)


def functional(net: nn.Module, x: Tensor) -> Tensor:
    return torch.func.vmap(torch.func.hessian(net))(x).diagonal(dim1=-2, dim2=-1).sum(-1)


def with_deepxde(net: nn.Module, x: Tensor) -> Tensor:
    import deepxde

    x = x.detach().requires_grad_(True)
    y = net(x)
    result = sum(deepxde.grad.hessian(y, x, i=i, j=i) for i in range(x.shape[1]))
    deepxde.grad.clear()
    return result


def with_pina(net: nn.Module, x: Tensor) -> Tensor:
    import pina.operator

    points = pina.LabelTensor(x.clone(), [f"x{i}" for i in range(x.shape[1])]).requires_grad_(True)
    u = net(points).as_subclass(pina.LabelTensor)
    u.labels = ["u"]
    return pina.operator.laplacian(u, points).as_subclass(Tensor)


def products_alone(net: nn.Sequential, x: Tensor) -> None:
    """The matrix products of forward propagation, on data that stays in the cache."""
    total = len(x) * (x.shape[1] + 2)
    for layer in net[::2]:
        rows, weight = min(total, 2048 if x.is_cpu else total), layer.weight.T.contiguous()
        source, target = x.new_ones(rows, layer.in_features), x.new_empty(rows, layer.out_features)
        for _ in range(total // rows):
            torch.mm(source, weight, out=target)


def compare_libraries(rounds: int) -> None:
    contenders: dict[str, Laplacian] = {"ops.laplacian": ops.laplacian, "torch.func": functional}
    optional = {"DeepXDE": ("deepxde", with_deepxde), "PINA": ("pina", with_pina)}
    contenders |= {name: function for name, (package, function) in optional.items() if find_spec(package)}
    rows = []
    for size in HEADLINE:
        net, x = problem(*size)
        for function in contenders.values():
            torch.testing.assert_close(function(net, x), nested(net, x))
        everyone = {"nested": nested, **contenders, "floor": products_alone}
        seconds = interleaved({name: partial(function, net, x) for name, function in everyone.items()}, rounds)
        baseline = seconds.pop("nested")
        speedups = [f"{ratio(baseline, times):.2f}x" for times in seconds.values()]
        rows.append([label(*size), f"{statistics.median(baseline) * 1e3:.0f} ms", *speedups])
    print_table(["D, width x depth, rows", "Nested autograd", *contenders, "Matrix products alone"], rows)


class Validated(pl.LightningModule):
    def __init__(self, net: nn.Module, laplacian: Laplacian) -> None:
        super().__init__()
        self.net, self.laplacian = net, laplacian

    def validation_step(self, x: Tensor, batch_idx: int) -> None:
        self.log("residual", self.laplacian(self.net, x).square().mean())


def compare_validation(rounds: int, device: str) -> None:
    rows = []
    for size in HEADLINE:
        net, x = problem(*size)
        trainer = pl.Trainer(accelerator=device, devices=1, callbacks=[InputGradCallback()], **QUIET)
        loader = torch.utils.data.DataLoader([x] * 4, batch_size=None)
        runs = {f: partial(trainer.validate, Validated(net, f), loader, verbose=False) for f in (nested, ops.laplacian)}
        rows.append([label(*size), f"{ratio(*interleaved(runs, rounds).values()):.2f}x"])
    print_table(["D, width x depth, rows a batch", "`trainer.validate`, 4 batches"], rows)


def compare_other_models(rounds: int) -> None:
    sizes = [(3, 64, 4, 8192, kind) for kind in (Sin, nn.Sigmoid, nn.SiLU, nn.GELU, nn.Softplus, NormedTanh)]
    sizes += [(2, 20, 8, 16384, nn.Tanh), (3, 256, 4, 4096, nn.Tanh), (3, 512, 3, 2048, nn.Tanh)]
    rows = []
    for size in sizes:
        runs = {function: partial(function, *problem(*size)) for function in (nested, ops.laplacian)}
        rows.append([label(*size), f"{ratio(*interleaved(runs, rounds).values()):.2f}x"])
    print_table(["D, width x depth, rows, activation", "Speed-up"], rows)


def compare_slow_paths(rounds: int) -> None:
    def train(laplacian: Laplacian, net: nn.Module, x: Tensor) -> None:
        laplacian(net, x).square().mean().backward()

    def through_derivatives(net: nn.Module, x: Tensor) -> Tensor:
        return ops.derivatives(net, x).laplacian

    def time_ratio(ours: Callable, theirs: Callable, net: nn.Module, x: Tensor) -> str:
        runs = {function: partial(function, net, x) for function in (ours, theirs)}
        return f"{ratio(*interleaved(runs, rounds * (10 if len(x) < 4000 else 1)).values()):.2f}"

    rows = []
    for size in HEADLINE:
        net, x = problem(*size)
        uncovered = nn.Sequential(net, nn.Mish())  # last, so that the whole recording is wasted
        cells = [
            time_ratio(ops.laplacian, nested, *case) for case in ((net, x[:64]), (uncovered, x), (uncovered, x[:2048]))
        ]
        net.requires_grad_(True)
        steps = partial(train, through_derivatives), partial(train, nested)
        rows.append([label(*size), *cells, time_ratio(*steps, net, x), time_ratio(*steps, net, x[:64])])
    header = ["64 rows", "Fallback", "Fallback, 2048 rows", "Training step", "Training step, 64 rows"]
    print_table(["Time over nested autograd's", *header], rows)


def compare_memory(device: str) -> None:
    rows = []
    for size in HEADLINE:
        net, x = problem(*size)
        more = x.repeat(10, 1)
        calls = partial(nested, net, x), partial(ops.laplacian, net, x), partial(ops.laplacian, net, more)
        theirs, ours, tenfold = (peak_mib(call, device) for call in calls)
        rows.append(
            [
                label(*size),
                f"{theirs:.0f}",
                f"{ours:.1f}",
                f"{theirs / ours:.0f}x",
                f"{tenfold - 9 * len(x) * 4 / 2**20:.1f}",
            ]
        )
    print_table(
        ["Peak MiB", "Nested autograd", "ops.laplacian", "Ratio", "Ten times the rows, less the added result"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    os.environ["DDE_BACKEND"] = "pytorch"
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    if args.device == "cuda":
        torch.set_default_device("cuda")
    print_machine()
    compare_libraries(args.rounds)
    compare_validation(args.rounds, args.device)
    compare_other_models(args.rounds)
    compare_slow_paths(args.rounds)
    compare_memory(args.device)


if __name__ == "__main__":
    main()
