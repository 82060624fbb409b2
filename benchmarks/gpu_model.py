"""A model of ``ops`` on a GPU. Its figures are modelled, and only a column that says "measured" was timed on a card.

The host queues kernels while the card runs them, so a step takes as long as the slower of the two:

- The host needs the time that the step takes on a CPU with four points, plus a constant for each launch.
- The card needs, for each kernel, the longer of its bytes at the memory's rate and its flops at the products' rate.

Launches, bytes and flops are counted at two small sizes and extended in a straight line. They are counted on the
simulated device of the tests if there is no card.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from measuring import interleaved, print_table, ratio, start
from problems import Problem, Sin, Size, burgers, nested_burgers, step
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_inputgrad.ops import _accelerator_costs, _costs
from lightning_inputgrad.ops._forward import replay
from lightning_inputgrad.ops._reverse import autograd

# Roughly an H100 in float32.
SECONDS_PER_LAUNCH = 5e-6
BYTES_PER_SECOND = 2.5e12
FLOPS_PER_SECOND = 40e12
MEMORY_BYTES = 80 * 2**30

POINTS = [1024, 4096, 16384, 65536, 262144, 1048576]
COUNTED_POINTS = 32
PROBLEMS = [
    Problem(Size(2, 20, 8, 0), nested_burgers, burgers),
    Problem(Size(2, 128, 4, 0), nested_burgers, burgers),
    Problem(Size(2, 32, 6, 0)),
    Problem(Size(2, 256, 3, 0, Sin)),
    Problem(Size(3, 64, 4, 0, nn.SiLU)),
    Problem(Size(3, 128, 4, 0)),
    Problem(Size(16, 128, 4, 0)),
]


class Counter(TorchDispatchMode):
    """Lists the bytes and flops of each kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[tuple[int, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor) and leaf.is_cuda]
        if tensors and not (func.is_view or "empty" in name or name == "_unsafe_view"):
            if name in ("copy_", "fill_", "zero_") or name.endswith("_like") or name.startswith("new_"):
                del tensors[0]  # it is not read
            flops = 2 * result.numel() * args[-1].shape[-2] if name in ("mm", "addmm", "bmm", "matmul") else 0
            self.kernels.append((sum(map(bytes_in, tensors)), flops))
        return result


def bytes_in(tensor: Tensor) -> int:
    lengths = [length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return int(np.prod(lengths)) * tensor.element_size()


class Way(NamedTuple):
    """One way to do a step. The arrays have the bytes and flops of each kernel."""

    host_seconds: float
    fixed: np.ndarray
    per_point: np.ndarray

    def seconds(self, points: int, chunks: int = 1) -> float:
        host = self.host_seconds + SECONDS_PER_LAUNCH * len(self.fixed)
        work = (chunks * self.fixed + points * self.per_point) / [BYTES_PER_SECOND, FLOPS_PER_SECOND]
        return max(chunks * host, work.max(1).sum())


@contextmanager
def forced(replays: bool) -> Iterator[list[_costs.Estimate]]:
    """Set the engine, and make a CPU take a GPU's path. Yields the estimates from which ``ops`` would choose."""
    estimates: list[_costs.Estimate] = []
    with (
        patch.object(_costs.Estimate, "replay_pays", lambda estimate: estimates.append(estimate) or replays),
        patch.object(_costs.Estimate, "kernel_pays", lambda *_, **__: False),
        patch.object(replay, "reads_values_for_free", lambda _: False),
        patch.object(autograd, "_MOST_BATCHED_POINTS", 0),
    ):
        yield estimates


def loop_of(problem: Problem, way: str, trains: bool, points: int, device: str) -> Callable[[], Any]:
    """A step of a loop that has settled. It returns the estimates that ``ops`` has made."""
    net, x = problem.size._replace(rows=points).build(trains)
    run = partial(step, problem.nested if way == "nested" else problem.ours, net.to(device), x.to(device))

    def settled(count: int = 1) -> list[_costs.Estimate]:
        with forced(replays=way == "replay") as estimates:
            for _ in range(count):
                run()
        return estimates

    settled(70 if device == "cpu" else 8)  # until the checks of the first calls are rare
    return settled


def modelled(problem: Problem, trains: bool, rounds: int) -> tuple[list[int], list[tuple[float, str]]]:
    """The launches of nested autograd and of a replay, and for each size the speed and the engine."""
    names = ["nested", "autograd", "replay"]
    calls = 10
    times = interleaved({way: partial(loop_of(problem, way, trains, 4, "cpu"), calls) for way in names}, rounds)
    ways = {}
    for way in names:
        counts = []
        for points in (COUNTED_POINTS, 2 * COUNTED_POINTS):
            run = loop_of(problem, way, trains, points, "cuda")
            with Counter() as counter:
                estimates = run()
            counts.append(np.array(counter.kernels, dtype=float))
        host = min(times[way]) / calls  # the quickest round is the one that the machine has disturbed least
        ways[way] = Way(host, 2 * counts[0] - counts[1], (counts[1] - counts[0]) / COUNTED_POINTS)
    cells = []
    for points in POINTS:
        estimate = estimates[-1]._replace(points=points)
        with patch.object(_accelerator_costs, "memory_bytes", lambda _: MEMORY_BYTES):
            engine = "replay" if estimate.replay_pays() else "autograd"
        ours = ways[engine].seconds(points, estimate.chunks if engine == "replay" else 1)
        cells.append((ways["nested"].seconds(points) / ours, engine))
    return [len(ways[way].fixed) for way in ("nested", "replay")], cells


def measured(problem: Problem, trains: bool, points: int) -> str:
    net, x = problem.size._replace(rows=points).build(trains)
    runs = {residual: partial(step, residual, net.cuda(), x.cuda()) for residual in (problem.nested, problem.ours)}
    try:
        return f"{ratio(*interleaved(runs, rounds=5).values()):.2f}x"
    except torch.OutOfMemoryError:
        return "out of memory"


def simulate() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.support import simulated_gpu

    if obstacle := simulated_gpu.obstacle():
        raise SystemExit(f"There is no GPU, and {obstacle}.")
    simulated_gpu.install()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure-up-to", type=int, default=0, metavar="POINTS", help="also time the card")
    parser.add_argument("--problems", type=int, nargs="+", default=range(len(PROBLEMS)), metavar="NUMBER")
    args = start(parser, rounds=9)
    label = "measured" if torch.cuda.is_available() else "rehearsal only:"
    if not torch.cuda.is_available():
        simulate()
    for trains in (True, False):
        rows = []
        for problem in map(PROBLEMS.__getitem__, args.problems):
            launches, cells = modelled(problem, trains, args.rounds)
            rows.append([str(problem).rpartition(", ")[0], "{}, {}".format(*launches)])
            for points, (speed, engine) in zip(POINTS, cells, strict=True):
                real = f"; {label} {measured(problem, trains, points)}" if points <= args.measure_up_to else ""
                rows[-1].append(f"{speed:.2f}x {engine}{real}")
        title = f"Modelled speed over autograd: {'training' if trains else 'evaluation'}"
        print_table([title, "Launches, nested and replay", *(f"{points:,} points" for points in POINTS)], rows)


if __name__ == "__main__":
    main()
