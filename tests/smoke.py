"""Fit, test and predict on uneven shards with buffers, on the best backend at hand, against one process."""

import argparse

import pytorch_lightning as pl
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_inputgrad.metrics import ResidualNorm
from lightning_inputgrad.pytorch_lightning import InputGradDDPStrategy
from tests.support.models import Wave, loader, module, points, score, trainer
from tests.support.ranks import on_ranks

UNSEEN = points(7, seed=1).double()


class Shifted(Wave):
    """Like batch norm, it learns a buffer that differs by rank and that only evaluation reads."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(2))

    def forward(self, x):
        if self.training:
            self.shift.lerp_(x.detach().mean(0), 0.5)
        return super().forward(x if self.training else x - self.shift)


def make_model():
    def step(self, x):
        scores = score(self.net, x)
        if not self.trainer.predicting:
            self.largest.update(scores)
            self.log_dict({"mean": scores.mean(), "largest": self.largest}, batch_size=len(x))
        return scores

    model = module(pl, Shifted(), step, training_step=lambda self, x, _: (score(self.net, x) - 1).square().mean())
    model.largest = ResidualNorm(float("inf"))
    return model


def _rank(rank, backend, devices):
    strategy = InputGradDDPStrategy(process_group_backend=backend, parallel_devices=list(map(torch.device, devices)))
    lightning = trainer(pl, strategy=strategy, accelerator=devices[0].split(":")[0], max_epochs=3, precision="64-true")
    model, unseen = make_model(), DataLoader(UNSEEN, batch_size=2)
    lightning.fit(model, loader(12, 12), unseen)
    state = {name: tensor.to("cpu", copy=True) for name, tensor in model.net.state_dict().items()}
    validated = {name: value.item() for name, value in lightning.callback_metrics.items()}
    (tested,) = lightning.test(model, unseen, verbose=False)
    return state, validated, tested, torch.cat(lightning.predict(model, unseen)), torch.distributed.get_backend()


def check(backend, devices):
    print(f"Running {backend} on {', '.join(devices)}", flush=True)
    states, validated, tested, predicted, backends = zip(*on_ranks(_rank, len(devices), backend, devices), strict=True)
    assert set(backends) == {backend}

    alone = make_model()
    trainer(pl, max_epochs=3, precision="64-true", limit_val_batches=0).fit(alone, loader(12, 12))
    weight = alone.net.head.weight.detach()
    assert_close([state["head.weight"] for state in states], [weight] * len(devices))
    scores = (weight * (UNSEEN - states[0]["shift"]).cos()).square().sum(1)
    expected = {"mean": scores.mean().item(), "largest": scores.max().item()}
    assert_close([*validated, *tested], [expected] * 2 * len(devices), rtol=1e-6, atol=0)
    assert_close(list(predicted), [scores[rank :: len(devices)] for rank in range(len(devices))])
    print(f"Passed {backend} on {', '.join(devices)}", flush=True)


def plan(gpus):
    """The backend and the devices of each run."""
    if gpus >= 2:
        return [("nccl", [f"cuda:{index}" for index in range(min(gpus, 4))])]
    # Unlike under plain "gloo", Lightning asks for inference mode under this name, as it does under NCCL.
    on_cpu = [("cpu:gloo", ["cpu", "cpu"])]
    return [*on_cpu, ("nccl", ["cuda:0"]), ("gloo", ["cuda:0", "cuda:0"])] if gpus else on_cpu


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--require-gpus", action="store_true", help="fail if there are fewer than two GPUs")
    gpus = torch.cuda.device_count()
    if parser.parse_args().require_gpus and gpus < 2:
        raise SystemExit(f"--require-gpus needs two GPUs, and this machine has {gpus}.")
    for run in plan(gpus):
        check(*run)
