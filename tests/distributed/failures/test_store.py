"""What the ranks ask of the process group's store."""

import gc
import logging
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch.distributed as dist

from lightning_inputgrad._distributed.failures.rank_sync import RankSync
from lightning_inputgrad._upstream import torch_private
from tests.support.models import loader, module
from tests.support.ranks import attempt, ddp_trainer, on_ranks


def _raised_timeout(rank):
    model = module(
        pl,
        on_train_start=lambda self: dist.group.WORLD.set_timeout(timedelta(minutes=5)),
        on_train_batch_end=lambda self, *_: time.sleep(4.5 * rank),
    )
    ddp_trainer(strategy={"timeout": timedelta(seconds=3)}, num_sanity_val_steps=0).fit(model, loader(4), loader(4))


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "set_timeout"), reason="this torch cannot change the timeout")
def test_the_limit_is_the_groups_current_timeout():
    assert on_ranks(_raised_timeout, 2) == [None, None]


def _waits_in_new_group(rank):
    def on_train_start(self):
        if rank == 0:
            time.sleep(0.5)
            raise ValueError("bad sample")
        dist.new_group()

    logging.getLogger("lightning_inputgrad").addHandler(logging.FileHandler(f"log{rank}"))
    try:
        ddp_trainer().fit(module(pl, on_train_start=on_train_start), loader(4))
    except ValueError:
        return Path("log1").read_text()


@pytest.mark.skipif(not hasattr(dist.Store, "clone"), reason="this torch cannot clone a store")
def test_the_watchdog_hears_while_the_main_thread_waits_in_the_store():
    assert "bad sample" in attempt(_waits_in_new_group, 2, wait_for=[0])[0]


def _file_store(rank):
    dist.init_process_group("gloo", f"file://{Path('store').absolute()}", rank=rank, world_size=2)
    sizes = []

    def step(self, x):
        time.sleep(0.5)
        sizes.append(Path("store").stat().st_size)

    ddp_trainer().test(module(pl, step=step), loader(8, 1), verbose=False)
    return sizes


def test_a_file_store_does_not_grow_while_the_ranks_work():
    assert all(sizes[0] == sizes[2] for sizes in on_ranks(_file_store, 2))


def _sync(rank):
    counts = []
    model = module(pl, on_train_batch_start=lambda *_: counts.append(RankSync.current.position.meetings))
    saver = pl.callbacks.ModelCheckpoint(monitor="score", save_top_k=-1)
    ddp_trainer(saver, enable_checkpointing=True, val_check_interval=1).fit(model, loader(12), loader(7))
    return counts[2] - counts[1]


def test_a_validation_with_a_checkpoint_has_few_meetings():
    assert max(on_ranks(_sync, 2)) <= 7


def test_the_collector_is_off_while_other_threads_frames_are_read(monkeypatch):
    collecting = []
    monkeypatch.setattr(sys, "_current_frames", lambda: collecting.append(gc.isenabled()) or {})
    torch_private.may_wait_for_peers(0, in_training=False)
    assert (collecting, gc.isenabled()) == ([False], True)
