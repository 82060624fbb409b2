"""Pauses and slow ranks end no job. A rank that leaves does."""

import ctypes
import logging
import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import pytorch_lightning as pl
import torch.distributed as dist

from lightning_inputgrad import InputGradCallback
from lightning_inputgrad._distributed.failures import store
from tests.support.models import loader, module
from tests.support.ranks import attempt, ddp_trainer, on_ranks

IMPATIENT = {"sync_timeout": timedelta(seconds=2)}


def _holds_the_gil(rank):
    store.SILENCE_SECONDS, said, handler = 1, [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("lightning_inputgrad").addHandler(handler)
    ddp_trainer().test(module(pl, step=lambda self, x: ctypes.PyDLL(None).sleep(3 * rank)), loader(2), verbose=False)
    return said


def test_a_silent_rank_is_logged_and_waited_for():
    assert on_ranks(_holds_the_gil, 2) == [["[rank: 0] Rank 1 has been silent for 1 s. Still waiting."], []]


def _paused(rank, hook, who):
    def pause(self, *_):
        dist.all_gather_object(ids := [None, None], os.getpid())
        if rank == 0:
            chosen = " ".join(str(ids[paused]) for paused in who)
            subprocess.Popen(["sh", "-c", f"sleep 0.3; kill -STOP {chosen}; sleep 3; kill -CONT {chosen}"])
        for _ in range(8 if rank in (0, who[0]) else 0):  # so that the pause begins in this hook
            time.sleep(0.1)

    lightning = ddp_trainer(strategy=IMPATIENT, num_sanity_val_steps=0, enable_checkpointing=True)
    lightning.fit(module(pl, **{hook: pause}), loader(4), loader(2))
    return lightning.global_step


@pytest.mark.parametrize(
    ("hook", "who"),
    [
        ("on_train_epoch_end", [0]),
        ("on_train_batch_end", [0]),
        ("on_train_batch_end", [1]),
        ("validation_step", [0, 1]),
    ],
)
def test_a_pause_is_no_failure(hook, who):
    assert on_ranks(_paused, 2, hook, who) == [1, 1]


def _slow_export(rank):
    lightning = ddp_trainer(strategy={"sync_timeout": timedelta(seconds=1)})
    lightning.fit(module(pl, on_train_end=lambda self: time.sleep(6 * rank)), loader(4))
    if rank == 0:
        os._exit(0)
    return "exported"


def test_rank_zero_may_leave_during_a_slow_export():
    assert on_ranks(_slow_export, 2, wait_for=[1]) == ["exported"]


def _by_the_clock(rank, ours):
    steps = []
    model = module(
        pl,
        on_train_batch_end=lambda self, *_: time.sleep(1.2 if rank and self.global_step == 2 else 0),
        on_validation_start=lambda self: steps.append(self.global_step),
    )
    options = {"val_check_interval": timedelta(seconds=1), "num_sanity_val_steps": 0}
    ddp_trainer(InputGradCallback(), strategy={} if ours else "ddp", **options).fit(model, loader(16), loader(2))
    return steps


@pytest.mark.skipif(pl.__version__ < "2.6", reason="Lightning cannot validate by the clock yet")
@pytest.mark.parametrize("ours", [False, True], ids=["callback", "strategy"])
def test_validation_by_the_clock(ours):
    first, second = on_ranks(_by_the_clock, 2, ours, deadline=30)
    assert first == second
    assert 2 in first


def _exits(rank, hook, who):
    def leave(self, *_):
        if rank in who:
            time.sleep(3 * rank if len(who) > 1 else 0)
            sys.exit()

    ddp_trainer(max_epochs=2).fit(module(pl, **{hook: leave}), loader(8))


@pytest.mark.parametrize(
    ("hook", "rank"), [("on_train_batch_start", 1), ("on_train_batch_end", 0), ("on_train_start", 1)]
)
def test_a_rank_that_exits_in_training_ends_the_others(hook, rank):
    for error in attempt(_exits, 2, hook, [rank], deadline=30):
        assert (error.kind, f"Rank {rank} called `sys.exit()`" in error.message) == ("RankSyncError", True)


def test_all_ranks_may_exit_in_training():
    assert [outcome.kind for outcome in attempt(_exits, 2, "on_train_batch_end", [0, 1])] == ["SystemExit"] * 2


def _exits_after_tuning(rank):
    model = module(pl, on_train_batch_start=lambda self, x, index: sys.exit() if rank and index == 3 else None)
    model.lr = 0.1
    ddp_trainer(pl.callbacks.LearningRateFinder(num_training_steps=2)).fit(model, loader(32))


def test_an_exit_is_noticed_after_tuning_has_ended_a_training_of_its_own():
    assert all("Rank 1 called `sys.exit()`" in error.message for error in attempt(_exits_after_tuning, 2, deadline=30))
