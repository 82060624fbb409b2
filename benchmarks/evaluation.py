"""What the callback and the strategy cost in a validation on two CPU ranks. Run with ``make benchmark``."""

import argparse
import logging
import os
import socket
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import pytorch_lightning as pl
import torch
from measuring import QUIET, interleaved, peak_mib, print_machine, print_table, ratio
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_inputgrad import InputGradCallback
from lightning_inputgrad.pytorch_lightning import InputGradDDPStrategy

# The last one is the usual workaround, with `torch.enable_grad()` in the step.
CONTENDERS: dict[str, Callable[[], dict]] = {
    "Callback": lambda: {"strategy": "ddp", "callbacks": [InputGradCallback()]},
    "Strategy": lambda: {"strategy": "ddp_inputgrad"},
    "Stock": lambda: {"strategy": "ddp", "inference_mode": False},
}


class Forces(pl.LightningModule):
    def __init__(self, names: int = 1) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1))
        self.names, self.starts = [f"name{index}" for index in range(names)], []

    @torch.enable_grad()
    def predict_step(self, x: Tensor, batch_idx: int) -> Tensor:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.net(x).sum(), x, create_graph=True)[0].square().mean()

    def training_step(self, x: Tensor, batch_idx: int) -> Tensor:
        self.starts.append(time.perf_counter())
        return self.net(x).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)

    def validation_step(self, x: Tensor, batch_idx: int) -> None:
        self.starts.append(time.perf_counter())
        self.log_dict(dict.fromkeys(self.names, self.predict_step(x, batch_idx)), sync_dist=True)


def evaluate(contender: str, model: Forces, batches: int, rows: int, stage: str = "validate") -> None:
    trainer = pl.Trainer(accelerator="cpu", devices=2, **CONTENDERS[contender](), **QUIET)
    loader = DataLoader([torch.randn(rows, 3)] * 2 * batches, batch_size=None)
    getattr(trainer, stage)(model, loader, **({"verbose": False} if stage == "validate" else {}))


def collectives(contender: str, names: int, batches: int) -> str:
    with torch.profiler.profile() as profile:
        evaluate(contender, Forces(names), batches, rows=8)
    return str(sum(event.name.startswith("c10d::") for event in profile.events()))


def batch_seconds(contender: str, rows: int) -> float:
    """From the start of one step to the next, so with all that happens between steps."""
    evaluate(contender, model := Forces(), 20, rows)
    return statistics.median(end - start for start, end in pairwise(model.starts))


def ordered_prediction(batches: int) -> tuple[float, float]:
    """Seconds and peak MiB for results of 48 KiB a batch. Python's own memory counts too, since pickles live there."""
    model, loader = Forces(), DataLoader([torch.randn(4096, 3)] * batches, batch_size=None)
    model.predict_step = lambda x, batch_idx: 2 * x

    def predict() -> None:
        pl.Trainer(accelerator="cpu", devices=2, strategy=InputGradDDPStrategy(ordered=True), **QUIET).predict(
            model, loader
        )

    seconds = statistics.median(interleaved({"predict": predict}, 3)["predict"])
    tracemalloc.start()
    predict()
    python_mib = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    return seconds, python_mib + peak_mib(predict)


def training_seconds(contender: str) -> float:
    model, options = Forces(), {"max_epochs": 1, "limit_val_batches": 0, **CONTENDERS[contender]()}
    if contender == "Strategy":  # as on stock, so that only our own cost shows
        options["strategy"] = InputGradDDPStrategy(find_unused_parameters=False)
    loader = DataLoader([torch.randn(1024, 3)] * 40, batch_size=None)
    pl.Trainer(accelerator="cpu", devices=2, **options, **QUIET).fit(model, loader)
    return statistics.median(end - start for start, end in pairwise(model.starts))


def measure(rank: int, port: int, rounds: int) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    evaluate("Stock", Forces(), 1, 8)

    sizes = [(1, 4), (1, 40), (10, 4), (100, 4)]
    counts = [
        [f"{names}, {batches}", *(collectives(name, names, batches) for name in CONTENDERS)] for names, batches in sizes
    ]
    times = []
    steps = {f"Validation, {rows} rows": partial(batch_seconds, rows=rows) for rows in (1536, 8)}
    for label, seconds in {**steps, "Training, 1024 rows": training_seconds}.items():
        *ours, stock = zip(*([seconds(name) for name in CONTENDERS] for _ in range(rounds)), strict=True)
        times.append(
            [label, *(f"{ratio(figure, stock):.3f}" for figure in ours), f"{statistics.median(stock) * 1e3:.1f} ms"]
        )
    memory = [
        [
            f"{stage}, {batches}",
            *(f"{peak_mib(partial(evaluate, name, Forces(), batches, 1024, stage)):.1f}" for name in CONTENDERS),
        ]
        for stage in ("validate", "predict")
        for batches in (10, 100)
    ]
    ordered = [[str(count), *(f"{figure:.2f}" for figure in ordered_prediction(count))] for count in (200, 2000)]
    if rank == 0:
        print_machine()
        print_table(["Collectives: names, batches", *CONTENDERS], counts)
        print_table(["Time a batch over stock's", *CONTENDERS], times)
        print_table(["Peak MiB: stage, batches", *CONTENDERS], memory)
        print_table(["`predict` with `ordered=True`: batches", "Seconds", "Peak MiB"], ordered)
    torch.distributed.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    torch.multiprocessing.spawn(measure, (free_port, parser.parse_known_args()[0].rounds), nprocs=2)
