"""Timing and memory measurement that the benchmarks share."""

import argparse
import gc
import logging
import os
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import torch

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def start(parser: argparse.ArgumentParser, rounds: int) -> argparse.Namespace:
    """Parse the options that the benchmarks in one process share, and act on them."""
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_known_args()[0]
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print_machine()
    return args


def print_machine() -> None:
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}, {torch.get_num_threads()} thread(s)"
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |", flush=True)


def interleaved(contenders: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1) -> dict[str, list[float]]:
    """Seconds for each contender in each round. They take turns, so that a busy machine slows all alike.

    Of several ``calls`` in a turn, the quickest counts. It has the warm caches of a training loop.
    """

    def timed(contender: Callable[[], object]) -> float:
        start = time.perf_counter()
        contender()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    for contender in [*contenders.values()] * 3:  # for the allocator, and until `ops` knows that it is in a loop
        contender()
    turns = [{name: min(timed(run) for _ in range(calls)) for name, run in contenders.items()} for _ in range(rounds)]
    return {name: [turn[name] for turn in turns] for name in contenders}


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median of the rounds' ratios."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def peak_mib(function: Callable[[], object], device: str = "cpu") -> float:
    """The most tensor memory that was held at once, beyond what was held before."""
    gc.collect()  # what an earlier contender left would be subtracted from this one
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 2**20
