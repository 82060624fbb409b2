"""Schedulers, frozen and dead processes, and failures outside the evaluation loop."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_inputgrad._distributed.failures.rank_sync import RankSync
from lightning_inputgrad._upstream import torch_private
from tests.support.models import Stream, callback, loader, module, points, true_score
from tests.support.ranks import attempt, ddp_trainer, on_ranks

IMPATIENT = {"sync_timeout": timedelta(seconds=2)}


def _requeued(rank, batches):
    scontrol = Path(f"bin{rank}", "scontrol").absolute()
    scontrol.parent.mkdir()
    scontrol.write_text('#!/bin/sh\necho "$@" > requeued\n')
    scontrol.chmod(0o755)
    slurm = {
        "NTASKS": 2,
        "NTASKS_PER_NODE": 2,
        "JOB_NAME": "job",
        "JOB_ID": 7,
        "PROCID": rank,
        "LOCALID": rank,
        "NODEID": 0,
    }
    os.environ.update({f"SLURM_{name}": str(value) for name, value in slurm.items()}, SLURM_NODELIST="127.0.0.1")
    os.environ["PATH"] = f"{scontrol.parent}{os.pathsep}{os.environ['PATH']}"

    def interrupt(self, batch, batch_idx):
        if batch_idx == batches[rank] and not self.trainer.sanity_checking:
            signal.raise_signal(signal.SIGUSR1)

    lightning = ddp_trainer()
    model = module(pl, on_validation_batch_start=interrupt, training_step=lambda self, *_: self.net.head.bias.sum())
    lightning.fit(model, loader(4), loader(7, 1))
    return lightning.callback_metrics["score"].item()


@pytest.mark.parametrize("batches", [(0, 2), (3, 0)])
def test_slurm_requeues_while_the_ranks_are_in_different_batches(batches):
    assert on_ranks(_requeued, 2, batches) == [pytest.approx(true_score(points(7)).mean().item())] * 2
    assert Path("requeued").read_text().split() == ["requeue", "7"]
    assert len(list(Path().glob("hpc_ckpt*"))) == 1


def _frozen(rank, culprit, number, strategy):
    model = module(pl, step=lambda self, x: rank == culprit and os.kill(os.getpid(), number))
    ddp_trainer(strategy=strategy).test(model, loader(4))


@pytest.mark.parametrize(
    ("culprit", "number", "strategy", "message"),
    [
        (0, signal.SIGSTOP, IMPATIENT, "Rank 0, which hosts the store"),
        (1, signal.SIGSTOP, IMPATIENT, "No progress on rank 1 for 2 s"),
        (1, signal.SIGSTOP, {"timeout": timedelta(seconds=5)}, "No progress on rank 1 for 4.5 s"),
        (0, signal.SIGKILL, {}, "Lost contact with the store"),
        (1, signal.SIGKILL, {}, "rank 1, and its connections are closed"),
    ],
)
def test_frozen_or_killed_rank_is_named(culprit, number, strategy, message):
    (error,) = attempt(_frozen, 2, culprit, number, strategy, wait_for=[1 - culprit], deadline=40)
    assert error.kind == "RankSyncError"
    assert message in error.message


def _fails_in(rank, hook, size=0):
    def fail(*_, **__):
        if rank == 0:
            raise OSError("disk full" + "." * size)

    saver = pl.callbacks.ModelCheckpoint("saved")
    ddp_trainer(saver, enable_checkpointing=True).fit(module(pl, **{hook: fail}), loader(8), loader(4))


@pytest.mark.parametrize(
    ("hook", "size"),
    [
        ("setup", 0),
        ("configure_optimizers", 0),
        ("on_save_checkpoint", 9_000_000),
        ("on_train_epoch_end", 0),
        ("on_train_end", 0),
        ("on_before_backward", 0),
    ],
)
def test_error_outside_evaluation_frees_the_other_rank(hook, size):
    own, other = attempt(_fails_in, 2, hook, size, deadline=40)
    assert own.kind == "OSError"
    assert other.kind == "RankSyncError"
    assert other.message.startswith("Rank 0 failed with OSError: disk full")


def _goes_on(rank):
    def save(self, trainer, *_):
        trainer.save_checkpoint("rescued.ckpt")

    def keys():
        dist.barrier()
        count = torch_private.default_store().num_keys()
        dist.barrier()
        return count

    def fail(self):
        if rank == 1:
            raise ValueError("bad epoch")

    ddp_trainer().test(module(pl), loader(), verbose=False)
    before = keys()
    with pytest.raises(Exception, match="bad epoch"):
        ddp_trainer(callback(pl, on_exception=save)).fit(module(pl, on_train_epoch_end=fail), loader(4), loader(4))
    results = [ddp_trainer().test(module(pl), loader(), verbose=False)[0]["score"] for _ in range(2)]
    return results, keys() - before


def test_program_can_save_catch_and_go_on_and_leaves_no_keys():
    assert on_ranks(_goes_on, 2) == [([pytest.approx(true_score(points(5)).mean().item())] * 2, 0)] * 2
    assert Path("rescued.ckpt").exists()


def _leaves_early(rank):
    ddp_trainer().fit(module(pl, on_train_end=lambda self: rank and sys.exit(0)), loader(4), loader(4))
    return "finished"


def test_rank_that_exits_cleanly_at_the_end_is_no_failure():
    first, second = attempt(_leaves_early, 2)
    assert (first, second.kind) == ("finished", "SystemExit")


def _slow_outside_evaluation(rank):
    lightning = ddp_trainer(strategy=IMPATIENT)
    lightning.fit(module(pl, setup=lambda self, stage: time.sleep(3.5 * rank)), loader(4), loader(4))
    return lightning.global_step


def test_sync_timeout_does_not_cut_short_what_stock_waits_for():
    assert on_ranks(_slow_outside_evaluation, 2) == [1, 1]


def _unmatched(rank):
    # It returns at once, as every collective does on NCCL.
    model = module(pl, step=lambda self, x: dist.all_reduce(torch.ones(1), async_op=True))
    ddp_trainer(strategy=IMPATIENT).predict(model, DataLoader(Stream(points(2 - rank))))


def test_unmatched_collective_that_does_not_block_times_out():
    assert all("raw `torch.distributed` call" in error.message for error in attempt(_unmatched, 2, deadline=40))


def _meetings_in_training(rank, batches):
    def training_step(self, x, batch_idx):
        self.log("loss", 1.0, sync_dist=True, prog_bar=True)
        return self.net(x).sum()

    meet, purposes = RankSync.meet, []
    RankSync.meet = lambda *args, **kwargs: purposes.append(args[1]) or meet(*args, **kwargs)
    ddp_trainer(max_time="00:01:00:00").fit(module(pl, training_step=training_step), loader(batches, 1))
    return len(purposes)


def test_no_meeting_for_each_training_batch():
    assert on_ranks(_meetings_in_training, 2, 4) == on_ranks(_meetings_in_training, 2, 20)


def _data_module_fails(rank):
    def setup(self, stage):
        if rank == 1:
            raise OSError("no data")

    data = type("Data", (pl.LightningDataModule,), {"setup": setup, "test_dataloader": lambda self: loader()})()
    ddp_trainer(strategy={}).test(module(pl), data)


def test_the_strategy_passes_on_a_failure_in_the_data_module():
    assert all("no data" in error.message for error in attempt(_data_module_fails, 2, deadline=30))
