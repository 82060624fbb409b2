"""The callback and the strategy on NCCL."""

import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lightning_inputgrad import RankSyncError, gather, ops
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad.metrics import RelativeL2Error, ResidualNorm
from lightning_inputgrad.pytorch_lightning import InputGradDDPStrategy
from tests import smoke
from tests.support import ranks, simulated_gpu
from tests.support.gpus import attempt_on_gpus, gpu_trainer, on_gpus
from tests.support.models import Stream, callback, loader, module, points, score, trainer, true_score, weights

pytestmark = pytest.mark.gpu(count=2)
GPUS = ["cuda:0", "cuda:1"]


def mlp(inputs=2, width=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))


def test_smoke(monkeypatch):
    monkeypatch.setattr(smoke, "on_ranks", on_gpus)
    monkeypatch.setattr(smoke, "attempt", attempt_on_gpus)
    smoke.check("nccl", GPUS)


def _logged(rank, count, on_gpu):
    def step(self, x):
        scores, kinds = score(self.net, x), (x[:, 0] > 0).long()
        self.error.update(scores, true_score(x) + 1), self.norm.update(scores), self.joined.update(scores.detach())
        self.auroc.update(scores.detach().sigmoid(), kinds), self.pearson.update(scores.detach(), x[:, 0].detach())
        self.log_dict({"error": self.error, "norm": self.norm, "auroc": self.auroc}, batch_size=len(x))
        for name in ("mean", "sum", "max"):
            self.log(name, getattr(scores, name)(), reduce_fx=name, batch_size=len(x), sync_dist=name == "sum")
        self.log("number", 2.0, batch_size=len(x))
        self.log("on the host", scores.mean().cpu(), batch_size=len(x))

    def at_end(self):
        self.log_dict({"joined": self.joined.compute().sum(), "pearson": self.pearson.compute().nan_to_num()})

    model = module(pl, step=step, on_test_epoch_end=at_end)
    model.error, model.norm, model.joined = RelativeL2Error(), ResidualNorm(), torchmetrics.CatMetric()
    model.auroc, model.pearson = torchmetrics.AUROC("binary"), torchmetrics.PearsonCorrCoef()
    # Without `ordered`, a single sample would run on every rank.
    lightning = (
        gpu_trainer(strategy={"ordered": count == 1}) if on_gpu else trainer(pl, strategy=InputGradDDPStrategy())
    )
    return lightning.test(model, loader(count), verbose=False)


@pytest.mark.parametrize("count", [7, 1])
def test_logs_and_metrics_on_uneven_and_empty_ranks(count):
    (expected,) = ranks.on_ranks(_logged, 1, count, False)
    assert_close(on_gpus(_logged, 2, count, True), [expected] * 2, rtol=1e-5, atol=1e-6)


def _ordered(rank):
    kept, gathered = [], []
    model = module(
        pl,
        step=lambda self, x: kept.append({"score": score(self.net, x)}) or kept[-1],
        on_predict_epoch_end=lambda self: gathered.append(gather(kept)) or kept.clear(),
    )
    data = [loader(7), DataLoader(Stream(points(5)), batch_size=2), loader(1)]
    return [gpu_trainer(strategy={"ordered": True}).predict(model, batches) for batches in data], gathered


def test_ordered_predictions_and_gather():
    expected = [[{"score": true_score(x)} for x in points(count).split(2)] for count in (7, 5, 1)]
    assert_close(on_gpus(_ordered, 2), [(expected, expected)] * 2)


def _batch_norm(rank, options):
    torch.manual_seed(0)
    seen, net = [], nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(0.1), nn.Tanh(), nn.Linear(3, 1))
    model = module(pl, net, on_validation_batch_end=lambda self, *_: seen.append(net[1].running_mean.cpu()))
    lightning = gpu_trainer(max_epochs=2, enable_checkpointing=True, **options)
    lightning.fit(model, loader(16, 4), loader(7))
    (tested,) = lightning.test(model, loader(7), ckpt_path="best", verbose=False)
    return seen[-1], weights(model), tested


@pytest.mark.parametrize(
    "options", [{"strategy": {}}, {"precision": "16-mixed"}, {"strategy": {"broadcast_buffers": False}}], ids=str
)
def test_every_rank_scores_the_buffers_of_rank_zero(options, tmp_path):
    assert_close(*on_gpus(_batch_norm, 2, {**options, "default_root_dir": tmp_path}), rtol=0, atol=0)


def _lbfgs(rank, on_gpu):
    model = module(
        pl,
        mlp(width=4).double(),
        training_step=lambda self, x, _: (ops.laplacian(self.net, x) - 1).square().mean(),
        configure_optimizers=lambda self: torch.optim.LBFGS(
            self.parameters(), max_iter=3, line_search_fn="strong_wolfe"
        ),
    )
    lightning = gpu_trainer(precision="64-true") if on_gpu else trainer(pl, precision="64-true", limit_val_batches=0)
    lightning.fit(model, loader(8, 8))
    return weights(model)


def test_lbfgs_trains_as_one_process_does():
    assert_close(on_gpus(_lbfgs, 2, True), ranks.on_ranks(_lbfgs, 1, False) * 2)


def _waits_for_each_batch(rank, stage, strategy):
    def total(batches):
        model = module(pl, step=lambda self, x: self.log("y", self.net(x).mean(), batch_size=len(x)))
        lightning = gpu_trainer(strategy=strategy, limit_val_batches=0)
        with simulated_gpu.counting() as counts:
            getattr(lightning, stage)(model, loader(4 * batches))
        return counts.waits.total(), counts.launches.total(), counts.collectives.total()

    return [(more - fewer) / 4 for fewer, more in zip(total(4), total(8), strict=True)]


@pytest.mark.gpu(only="simulated")
def test_evaluation_adds_no_wait_launch_or_collective_to_a_batch():
    assert on_gpus(_waits_for_each_batch, 2, "test", None) == on_gpus(_waits_for_each_batch, 2, "test", "ddp")


def _one_batch_more(rank, then):
    def training_step(self, x, index):
        simulated_gpu.settings.run_ahead_after = 0.2 if index == 3 else None
        loss = self.net(x).sum()
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=then == "synced log", batch_size=1)
        return loss

    # Lightning 2.5.1 lacks this, which makes the host wait in each batch.
    pl.loops.training_epoch_loop._TrainingEpochLoop._broadcast_sigterm_tensor = lambda self: None
    lightning_private.broadcasts_sigterm = lambda trainer: False
    rescue = callback(pl, on_exception=lambda *_: Path(f"rescued{rank}").touch())
    options = {"num_sanity_val_steps": 0, "limit_val_batches": int(then == "validation")}
    lightning = gpu_trainer(rescue, use_distributed_sampler=False, **options)
    try:
        lightning.fit(module(pl, training_step=training_step), loader(6 + 2 * rank), loader(4))
    finally:
        time.sleep(0 if rank else 3)  # for the other rank's hook


@pytest.mark.parametrize("then", ["validation", "synced log", "the end"])
def test_one_training_batch_more_is_named_and_hooks_run(then):
    (error,) = attempt_on_gpus(_one_batch_more, 2, then, wait_for=[0])
    assert "stop_at_shortest=True" in error.message
    assert sorted(file.name for file in Path().glob("rescued*")) == ["rescued0", "rescued1"]


def _large_gather(rank, under_trainer):
    def collect(*_):
        found.extend(gather([torch.full((3_000_000 + rank,), float(rank))]))

    def all_gather(parts, sent, **options):
        taken.append(sum(part.nbytes for part in (sent, *parts) if part.is_cuda))
        return stock(parts, sent, **options)

    found, taken, stock = [], [], dist.all_gather
    dist.all_gather = all_gather
    model = module(pl, on_test_epoch_end=collect) if under_trainer else module(pl)
    gpu_trainer().test(model, loader(2), verbose=False)
    if not under_trainer:
        collect()
    return max(taken), [(len(part), part.unique().tolist()) for part in found]


@pytest.mark.parametrize("under_trainer", [True, False])
def test_gathering_takes_a_bounded_amount_of_device_memory(under_trainer):
    for taken, parts in on_gpus(_large_gather, 2, under_trainer):
        assert parts == [(3_000_000, [0]), (3_000_001, [1])]
        assert 0 < taken <= 2**22


def _by_the_clock(rank):
    steps = []
    model = module(
        pl,
        on_train_batch_end=lambda self, *_: time.sleep(1.2 if rank and self.global_step == 2 else 0),
        on_validation_start=lambda self: steps.append(self.global_step),
    )
    gpu_trainer(val_check_interval=timedelta(seconds=1), num_sanity_val_steps=0).fit(model, loader(16), loader(2))
    return steps


def test_validation_by_the_clock():
    first, second = on_gpus(_by_the_clock, 2)
    assert first == second
    assert 2 in first


def _recurrent(rank):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(torch.backends.cudnn.enabled)
            return func(*args, **kwargs or {})

    def step(self, x):
        x = x.requires_grad_()[None]
        with Watching():
            y = self.net(x)[0]
        torch.jit.script(self.net)
        return torch.autograd.grad(y.sum(), x)[0], torch.backends.cudnn.enabled

    seen, net, x = set(), nn.GRU(2, 3), points(2)[None].requires_grad_()
    expected = torch.autograd.grad(net(x)[0].sum(), x)[0]
    assert_close(gpu_trainer().predict(module(pl, net, step), loader(2)), [(expected, True)], rtol=1e-3, atol=1e-3)
    assert False in seen


@pytest.mark.gpu
def test_only_recurrent_layers_avoid_cudnn():
    on_gpus(_recurrent, 1)


def _validation_noise(rank):
    drawn = []
    torch.manual_seed(0), torch.cuda.manual_seed(100 + rank)
    model = module(pl, step=lambda self, x: drawn.append(torch.rand((), device=x.device).item()))
    gpu_trainer(num_sanity_val_steps=0).fit(model, loader(4), loader(4))
    return drawn


def test_ranks_with_their_own_gpu_seeds_draw_their_own_numbers():
    first, second = on_gpus(_validation_noise, 2)
    assert first != second


def _dropout_resets(rank):
    resets = []
    note = lambda self, *_: resets.append(torch.cuda.default_generators[rank].dropout_resets)  # noqa: E731
    gpu_trainer(val_check_interval=1).fit(module(pl, on_train_batch_start=note), loader(12), loader(4))
    return set(resets)


@pytest.mark.gpu(only="simulated")
def test_validation_does_not_reset_the_dropout_of_cudnn():
    assert [len(resets) for resets in on_gpus(_dropout_resets, 2)] == [1, 1]


def _users_collectives(rank):
    def step(self, x):
        self.log("step", x.mean(), on_step=True, on_epoch=False, sync_dist=True)
        own.append(x)

    def end(self):
        rows.extend(self.all_gather(torch.cat(own)).flatten().tolist())
        dist.all_gather([torch.empty(1 + rank, device=self.device)] * 2, torch.ones(1 + rank, device=self.device))

    own, rows = [], []
    with pytest.raises(RankSyncError, match="exact_sharding=False"):
        gpu_trainer().test(module(pl, step=step, on_test_epoch_end=end), DataLoader(torch.arange(9.0), 4))
    return rows


def test_ragged_gathers_work_or_raise():
    assert on_gpus(_users_collectives, 2) == [list(range(9))] * 2


def _terminated(rank):
    model = module(pl, on_before_backward=lambda self, _: rank and signal.raise_signal(signal.SIGTERM))
    save = callback(pl, on_exception=lambda self, lightning, *_: lightning.save_checkpoint("rescued.ckpt"))
    gpu_trainer(save, max_epochs=1000, limit_val_batches=0).fit(model, loader(12))


def test_sigterm_on_one_rank_ends_both_with_a_checkpoint():
    assert [error.kind for error in attempt_on_gpus(_terminated, 2)] == ["SIGTERMException"] * 2
    assert Path("rescued.ckpt").exists()
