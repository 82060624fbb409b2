"""Speed and memory of ``lightning_inputgrad.ops`` against nested autograd. Run with ``make benchmark``."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import pytorch_lightning as pl
import torch
from lightning_inputgrad.ops._forward.draws import Draws
from measuring import QUIET, interleaved, peak_mib, print_table, ratio, start
from problems import HEADLINE, LAPLACIANS, Problem, Residual, Sin, Size, nested_partials, step
from torch import Tensor, nn

from lightning_inputgrad import InputGradCallback, ops
from lightning_inputgrad.ops._forward import chunks, products, tape

MODES = {"Evaluation": False, "Training": True}


def timed(size: Size, trainable: bool, rounds: int, *residuals: Residual) -> list[list[float]]:
    net, x = size.build(trainable)
    expected = residuals[0](net, x)
    for residual in residuals[1:]:
        torch.testing.assert_close(residual(net, x), expected, rtol=1e-3, atol=1e-5)
    del expected
    return list(interleaved({residual: partial(step, residual, net, x) for residual in residuals}, rounds).values())


def speedup(problem: Problem, trainable: bool, rounds: int) -> str:
    return f"{ratio(*timed(problem.size, trainable, rounds, problem.nested, problem.ours)):.2f}x"


def products_alone(net: nn.Sequential, x: Tensor, streams: int) -> Callable[[], None]:
    """Only the matrix products of a fused step, in its chunks, and on data that stays in the cache."""
    trains = net[0].weight.requires_grad
    parts = chunks.split(tape.record(net, x, len(x), Draws(x.device)), streams, fused=True, keeps=trains)
    matrices = [layer.weight.detach().T.contiguous() for layer in net[::2]]

    def run() -> None:
        for rows in parts:
            jet = x.new_ones(streams, len(rows), x.shape[1])
            rows_last = not trains and products.prefers_rows_last(len(rows), net[0].out_features)
            for matrix in matrices:
                source, jet = jet, products.times_matrix(jet, matrix, rows_last)
                if trains:
                    products.matrix_gradient(source, jet)
                if trains and matrix is not matrices[0]:
                    products.times_matrix(jet, matrix.T)

    return run


def time_compilation() -> None:
    net, x = HEADLINE[0].size.build(trainable=True)
    began = time.perf_counter()
    step(partial(ops.laplacian, fused=True), net, x)
    print(f"\nFirst training step with `fused=True` and an empty cache: {time.perf_counter() - began:.0f} s")


def compare_headline(rounds: int) -> None:
    for mode, trainable in MODES.items():
        rows = []
        for problem in HEADLINE:
            net, x = problem.size.build(trainable)
            residuals = problem.nested, problem.ours, partial(problem.ours, fused=True)
            runs = {contender: partial(step, contender, net, x) for contender in residuals}
            runs[products_alone] = products_alone(net, x, problem.size.inputs + 2)
            baseline, *others = interleaved(runs, rounds).values()
            speedups = [f"{ratio(baseline, contender):.2f}x" for contender in others]
            rows.append([str(problem), f"{statistics.median(baseline) * 1e3:.0f} ms", *speedups])
        print_table([mode, "Nested autograd", "`ops`", "`fused=True`", "Matrix products alone"], rows)


def compare_higher_orders(rounds: int) -> None:
    rows = []
    terms = {"`u_xxx`": [(0,) * 3], "`u_xxxx`": [(0,) * 4], "Biharmonic": [(0,) * 4, (0, 0, 1, 1), (1,) * 4]}
    for name, wanted in terms.items():
        ours = partial(lambda wanted, net, x: sum(ops.partials(net, x, wanted)), wanted)
        problem = Problem(Size(2, 64, 4, 4096), partial(nested_partials, wanted), ours)
        rows.append([name, *(speedup(problem, trainable, rounds) for trainable in MODES.values())])
    print_table([f"`partials` on {problem.size}", *MODES], rows)


def compare_other_models(rounds: int) -> None:
    sizes = [Size(3, 64, 4, 8192, kind) for kind in (nn.Tanh, Sin, nn.SiLU, nn.GELU, nn.Softplus, nn.Mish)]
    sizes += [Size(3, 512, 3, 2048)]
    rows = [[str(size), *(speedup(Problem(size), trainable, rounds) for trainable in MODES.values())] for size in sizes]
    print_table(["Other networks", *MODES], rows)


def compare_small_sizes(rounds: int) -> None:
    def uncovered(residual: Residual, net: nn.Module, x: Tensor) -> Tensor:
        return residual(lambda x: net(x).cummax(1).values, x)  # last, so that the whole recording is wasted

    counts, rows = (64, 1000, 2000, 4000), []
    for mode, trainable in MODES.items():
        for problem in (HEADLINE[0], HEADLINE[-1]):
            sized = [problem._replace(size=problem.size._replace(rows=count)) for count in counts]
            fallbacks = [
                Problem(case.size, partial(uncovered, case.nested), partial(uncovered, case.ours)) for case in sized[2:]
            ]
            cells = [speedup(case, trainable, 3 * rounds) for case in (*sized, *fallbacks)]
            rows.append([f"{mode}, {str(problem).rpartition(', ')[0]}", *cells])
    print_table(["Points", *map(str, counts), *(f"{count}, no rule" for count in counts[2:])], rows)


class Validated(pl.LightningModule):
    def __init__(self, net: nn.Module, residual: Residual) -> None:
        super().__init__()
        self.net, self.residual = net, residual

    def validation_step(self, x: Tensor, batch_idx: int) -> None:
        self.log("residual", self.residual(self.net, x).square().mean())


def compare_memory(device: str) -> None:
    rows = []
    for problem in HEADLINE:
        cells = []
        for trainable in MODES.values():
            net, x = problem.size.build(trainable)
            theirs, ours = (
                peak_mib(partial(step, residual, net, x), device) for residual in (problem.nested, problem.ours)
            )
            cells += [f"{theirs:.0f}", f"{ours:.1f} ({theirs / ours:.1f}x)"]
        rows.append([str(problem), *cells])
    print_table(["Peak MiB", "Evaluation, autograd", "`ops`", "Training, autograd", "`ops`"], rows)

    rows = []
    for problem in LAPLACIANS:
        net, x = problem.size.build()
        calls = [partial(ops.laplacian, net, x.repeat(10, 1))]
        for inputs in (None, True):
            trainer = pl.Trainer(accelerator=device, devices=1, callbacks=[InputGradCallback(inputs)], **QUIET)
            loader = torch.utils.data.DataLoader([x] * 2, batch_size=None)
            calls.append(partial(trainer.validate, Validated(net, ops.laplacian), loader, verbose=False))
        rows.append([str(problem), *(f"{peak_mib(call, device):.1f}" for call in calls)])
    print_table(["Peak MiB in evaluation", "Ten times the points", "`trainer.validate`", "With `inputs=True`"], rows)

    rows = []
    for width in (307, 3072):
        size = Size(width, 64, 2, 16)
        calls = partial(ops.laplacian, *size.build()), partial(ops.divergence, *size.build(outputs=width))
        rows.append([str(size), *(f"{peak_mib(call, device):.1f}" for call in calls)])
    print_table(["Peak MiB with many inputs", "`laplacian`", "`divergence`"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tables", nargs="+", default=["compile", "headline", "orders", "others", "small", "memory"])
    args = start(parser, rounds=9)
    if args.device != "cpu":  # a default device sends each operation through a hook in Python
        torch.set_default_device(args.device)
    tables = {
        "compile": time_compilation,
        "headline": partial(compare_headline, args.rounds),
        "orders": partial(compare_higher_orders, args.rounds),
        "others": partial(compare_other_models, args.rounds),
        "small": partial(compare_small_sizes, args.rounds),
        "memory": partial(compare_memory, args.device),
    }
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty_cache
        for name in args.tables:
            tables[name]()


if __name__ == "__main__":
    main()
