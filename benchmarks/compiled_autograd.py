"""``ops`` beside ``torch.compile`` of nested ``autograd.grad`` calls, which needs torch 2.14 or later."""

import argparse
import os
import tempfile
import time
from functools import partial

import torch
from measuring import interleaved, print_table, ratio, start
from problems import LAPLACIANS, Size, laplacian_of_marked, nested_laplacian, step

from lightning_inputgrad import ops


def compare(size: Size, trains: bool, rounds: int) -> list[str]:
    net, x = size.build(trains)
    torch.compiler.reset()
    # The compiler needs `x` to be marked before the call.
    compiled = torch.compile(laplacian_of_marked, fullgraph=True, dynamic=False)
    residuals = [nested_laplacian, ops.laplacian, lambda net, x: compiled(net, x.detach().requires_grad_())]
    began = time.perf_counter()
    step(residuals[-1], net, x)
    wait = time.perf_counter() - began
    torch.testing.assert_close(residuals[-1](net, x), nested_laplacian(net, x))
    nested, *others = interleaved({run: partial(step, run, net, x) for run in residuals}, rounds, calls=3).values()
    return [*(f"{ratio(nested, seconds):.1f}x" for seconds in others), f"{wait:.0f} s"]


def main() -> None:
    args = start(argparse.ArgumentParser(description=__doc__), rounds=5)
    torch._dynamo.config.trace_autograd_ops = True  # noqa: SLF001
    sizes = [problem.size._replace(rows=1024) for problem in LAPLACIANS[:2]]
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        for mode, trains in {"Training": True, "Evaluation": False}.items():
            rows = [[str(size), *compare(size, trains, args.rounds)] for size in sizes]
            print_table([mode, "`ops`", "`torch.compile`", "Its first call"], rows)


if __name__ == "__main__":
    main()
