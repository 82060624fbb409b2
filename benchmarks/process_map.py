"""``remote.process_map`` against one batched call and against threads, forward and backward."""

import argparse
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
from measuring import interleaved, print_machine, print_table, ratio
from torch import Tensor, nn

from lightning_inputgrad.remote import process_map

WORKERS, ITEMS = 2, 8


def tiny(x: Tensor) -> Tensor:
    return x.sin().square()


def many_small_steps(x: Tensor) -> Tensor:
    for _ in range(2000):
        x = x + 1e-3 * x.sin()
    return x


def python_search(x: Tensor) -> Tensor:
    """Work for each row that holds the GIL and has no batched form."""
    scales = [min(range(1, 400_000), key=lambda n: abs(value * n % 1 - 0.5)) for value in x[:, 0].tolist()]
    return x * torch.tensor(scales)[:, None]


def both_passes(mapper: Callable, fn: Callable, x: Tensor) -> None:
    torch.cat(mapper(fn, x.chunk(ITEMS))).sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_known_args()[0].rounds
    torch.manual_seed(0)
    torch.set_num_threads(1)
    wide = nn.Sequential(
        nn.Linear(4, 256), *(layer for _ in range(4) for layer in (nn.Tanh(), nn.Linear(256, 256))), nn.Linear(256, 1)
    )
    cases = {
        "Tiny: two operations": (tiny, ITEMS),
        "Heavy: a 256x5 MLP on 16384 rows": (wide, 16384),
        "Heavy: 2000 small steps": (many_small_steps, ITEMS),
        "Heavy: a search in pure Python": (python_search, ITEMS),
    }
    rows = []
    with (
        ProcessPoolExecutor(WORKERS, get_context("spawn"), torch.set_num_threads, (1,)) as processes,
        ThreadPoolExecutor(WORKERS, initializer=torch.set_num_threads, initargs=(1,)) as threads,
    ):
        mappers = {
            "batched": lambda fn, items: [fn(torch.cat(items))],
            "loop": lambda fn, items: list(map(fn, items)),
            "threads": partial(process_map, executor=threads),
            "processes": partial(process_map, executor=processes),
        }
        for label, (fn, count) in cases.items():
            x = torch.rand(count, 4, requires_grad=True)
            batched, *others = interleaved(
                {name: partial(both_passes, mapper, fn, x) for name, mapper in mappers.items()}, rounds
            ).values()
            rows.append(
                [
                    label,
                    f"{statistics.median(batched) * 1e3:.1f} ms",
                    *(f"{ratio(seconds_each, batched):.2f}" for seconds_each in others),
                ]
            )
    print_machine()
    print_table(["Time over one batched call's", "Batched", "Plain loop", "Threads", "Processes"], rows)


if __name__ == "__main__":
    main()
