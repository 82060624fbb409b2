"""The plugin on the best backend at hand, against one process: uneven data, attention, autocast and a failure."""

import argparse
import os
import tempfile

import pytorch_lightning as pl
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_inputgrad import InputGradCallback, gather
from lightning_inputgrad.metrics import ResidualNorm
from lightning_inputgrad.pytorch_lightning import InputGradDDPStrategy
from tests.support.models import Stream, Wave, loader, module, points, score, trainer
from tests.support.ranks import attempt, on_ranks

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


def make_trainer(backend, devices, strategy=None, **options):
    placed = {"process_group_backend": backend, "parallel_devices": list(map(torch.device, devices))}
    options["accelerator"] = devices[0].split(":")[0]
    if strategy is None:  # the callback alone
        return trainer(pl, InputGradCallback(), strategy=pl.strategies.DDPStrategy(**placed), **options)
    return trainer(pl, strategy=InputGradDDPStrategy(**placed, **strategy), **options)


def _rank(rank, backend, devices):
    lightning = make_trainer(backend, devices, max_epochs=3, precision="64-true")
    model, unseen = make_model(), DataLoader(UNSEEN, batch_size=2)
    lightning.fit(model, loader(12, 12), unseen)
    state = {name: tensor.to("cpu", copy=True) for name, tensor in model.net.state_dict().items()}
    validated = {name: value.item() for name, value in lightning.callback_metrics.items()}
    (tested,) = lightning.test(model, unseen, verbose=False)
    return state, validated, tested, torch.cat(lightning.predict(model, unseen)), torch.distributed.get_backend()


def biased_attention(self, x, batch_idx):
    """Only the mask depends on the input, as with a distance bias."""
    tokens = torch.linspace(-1, 1, 16 * len(x), device=x.device).view(1, 1, len(x), 16)
    x.requires_grad_()
    mixed = torch.nn.functional.scaled_dot_product_attention(tokens, tokens, tokens, -(x[:, None] - x).square().sum(2))
    return torch.autograd.grad(mixed.float().square().sum(), x)[0]


def _options(rank, backend, devices):
    lightning = make_trainer(backend, devices, {"ordered": True, "stop_at_shortest": True}, precision="bf16-mixed")
    kept, gathered = [], []
    model = module(
        pl,
        step=lambda self, x: kept.append(x),
        on_validation_epoch_end=lambda self: gathered.append(gather(kept)) or kept.clear(),
        predict_step=biased_attention,
    )
    lightning.fit(model, DataLoader(Stream(points(2 + rank))), loader(7))
    return lightning.global_step, torch.cat(gathered[-1]), torch.cat(lightning.predict(model, loader(24, 8)))


def _failing(rank, backend, devices, hook):
    def fail(*_):
        if rank == 0:
            raise ValueError("bad sample")

    make_trainer(backend, devices, enable_checkpointing=True).fit(module(pl, **{hook: fail}), loader(8), loader(8))


def check_options_and_failures(backend, devices):
    slopes = torch.cat([biased_attention(None, x, 0) for x in loader(24, 8)])
    for steps, gathered, predicted in on_ranks(_options, len(devices), backend, devices):
        assert_close((steps, gathered), (2, points(7)))
        assert_close(predicted, slopes, rtol=0.1, atol=0.05 * slopes.abs().max())
    for hook in ("validation_step", "on_save_checkpoint"):
        assert all("bad sample" in error.message for error in attempt(_failing, len(devices), backend, devices, hook))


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
    check_options_and_failures(backend, devices)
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
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # for the checkpoints
        for run in plan(gpus):
            check(*run)
