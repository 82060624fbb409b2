"""What the callback costs, on two CPU ranks and on one. Run with ``make benchmark``."""

import argparse
import logging
import os
import socket
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import pytorch_lightning as pl
import torch
from measuring import QUIET, peak_mib, print_machine, print_table, ratio
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_inputgrad import InputGradCallback


class Forces(pl.LightningModule):
    """With ``own_block``, the step has the ``torch.enable_grad()`` that stock Lightning needs."""

    def __init__(self, names: int = 1, own_block: bool = True) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1))
        self.names, self.own_block = [f"name{index}" for index in range(names)], own_block
        self.starts: dict[str, list[float]] = {"training": [], "validation": []}

    def predict_step(self, x: Tensor, batch_idx: int) -> Tensor:
        with torch.enable_grad() if self.own_block else nullcontext():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(self.net(x).sum(), x, create_graph=True)[0].square().mean()

    def training_step(self, x: Tensor, batch_idx: int) -> Tensor:
        self.starts["training"].append(time.perf_counter())
        return self.net(x).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)

    def validation_step(self, x: Tensor, batch_idx: int) -> None:
        self.starts["validation"].append(time.perf_counter())
        self.log_dict(dict.fromkeys(self.names, self.predict_step(x, batch_idx)), sync_dist=True)

    def seconds_a_step(self, kind: str) -> float:
        """From the start of one step to the next, so with all that happens between steps."""
        return statistics.median(end - start for start, end in pairwise(self.starts[kind]))


class Stream(IterableDataset):
    def __init__(self, batches: list[Tensor]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.batches)


def trainer(has_callback: bool, devices: int = 2, **options: object) -> pl.Trainer:
    options |= {"callbacks": [InputGradCallback()]} if has_callback else {"inference_mode": False}
    return pl.Trainer(accelerator="cpu", devices=devices, **options, **QUIET)


def batches(count: int, rows: int, is_stream: bool = False) -> DataLoader:
    """That many for each of two ranks."""
    data = [torch.randn(rows, 3)] * count
    return DataLoader(Stream(data) if is_stream else 2 * data, batch_size=None)


def validation_seconds(has_callback: bool, rows: int, own_block: bool = True, is_stream: bool = False) -> float:
    model = Forces(own_block=own_block or not has_callback)
    trainer(has_callback).validate(model, batches(20, rows, is_stream), verbose=False)
    return model.seconds_a_step("validation")


def training_seconds(has_callback: bool) -> float:
    trainer(has_callback, max_epochs=1, limit_val_batches=0).fit(model := Forces(), batches(20, 1024))
    return model.seconds_a_step("training")


def epoch_seconds(has_callback: bool) -> float:
    data = DataLoader([torch.randn(64, 3)], batch_size=None)
    trainer(has_callback, devices=1, max_epochs=100).fit(model := Forces(), data, data)
    return model.seconds_a_step("training")


def timed(label: str, seconds: Callable[[bool], float], rounds: int) -> list[str]:
    ours, stock = zip(*((seconds(True), seconds(False)) for _ in range(rounds)), strict=True)
    return [label, f"{ratio(ours, stock):.3f}", f"{statistics.median(stock) * 1e3:.1f} ms"]


def collectives(has_callback: bool, names: int) -> str:
    with torch.profiler.profile() as profile:
        trainer(has_callback).validate(Forces(names), batches(4, 8), verbose=False)
    return str(sum(event.name.startswith("c10d::") for event in profile.events()))


def prepare() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def measure(rank: int, port: int, rounds: int) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    prepare()
    validation_seconds(False, 8)
    steps = {
        "Validation": partial(validation_seconds, rows=3072, own_block=False),
        "Validation with the step's own `enable_grad`": partial(validation_seconds, rows=3072),
        "Validation of a stream": partial(validation_seconds, rows=3072, own_block=False, is_stream=True),
        "Validation of 8 rows": partial(validation_seconds, rows=8, own_block=False),
        "Training": training_seconds,
    }
    times = [timed(label, seconds, rounds) for label, seconds in steps.items()]
    counts = [[str(names), *(collectives(flag, names) for flag in (True, False))] for names in (1, 100)]
    memory = [
        [
            str(count),
            *(
                f"{peak_mib(partial(trainer(flag).predict, Forces(), batches(count, 1024))):.1f}"
                for flag in (True, False)
            ),
        ]
        for count in (10, 100)
    ]
    if rank == 0:
        print_table(["A step on two ranks", "Time over stock's", "Stock"], times)
        print_table(["Collectives for that many logged names", "Callback", "Stock"], counts)
        print_table(["Peak MiB for that many batches of `predict`", "Callback", "Stock"], memory)
    torch.distributed.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    rounds = parser.parse_known_args()[0].rounds
    prepare()
    print_machine()
    print_table(
        ["One device", "Time over stock's", "Stock"], [timed("An epoch of one small batch", epoch_seconds, rounds)]
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    torch.multiprocessing.spawn(measure, (free_port, rounds), nprocs=2)


if __name__ == "__main__":
    main()
