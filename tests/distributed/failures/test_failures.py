"""Errors, stalls and collectives that cannot be met end every rank with the cause."""

import time
from datetime import timedelta

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.support.models import Stream, evaluate, flags, module, points
from tests.support.ranks import attempt, ddp_trainer, on_ranks

IMPATIENT = {"sync_timeout": timedelta(seconds=1.5)}


def _fail(rank, culprit, stage, place):
    def fail(*_):
        if rank == culprit:
            raise ValueError("bad sample")

    def rows():
        yield from points(3)
        fail()

    hooks = {} if place == "loader" else {place: fail}
    model = module(pl, **hooks)
    try:
        evaluate(ddp_trainer(), stage, model, DataLoader(Stream(rows() if place == "loader" else points(3))))
    finally:
        assert all(flags(model).values())


@pytest.mark.parametrize(
    ("culprit", "stage", "place"),
    [
        (0, "fit", "validation_step"),
        (1, "fit", "on_validation_epoch_end"),
        (2, "validate", "on_validation_start"),
        (0, "test", "loader"),
        (1, "test", "on_test_epoch_end"),
        (1, "test", "on_test_end"),
        (2, "predict", "predict_step"),
        (0, "predict", "on_predict_epoch_end"),
    ],
)
def test_error_on_one_rank_reaches_all(culprit, stage, place):
    errors = attempt(_fail, 3, culprit, stage, place)
    assert errors.pop(culprit)[:2] == ("ValueError", "bad sample")
    for error in errors:
        assert error[:2] == ("RankSyncError", f"Rank {culprit} failed with ValueError: bad sample")
        assert "in fail" in error.trace


def _endless_stream(rank):
    def step(self, x):
        if rank == 0:
            raise ValueError("bad sample")

    ddp_trainer().test(module(pl, step=step), DataLoader(Stream(iter(lambda: 1.0, None))))


def test_error_interrupts_a_rank_that_is_still_working():
    assert "Rank 0 failed with ValueError" in attempt(_endless_stream, 2)[1].message


def _sleep(rank, seconds, batches):
    model = module(pl, step=lambda self, x: time.sleep(seconds) or self.log("n", 1.0, reduce_fx="sum", sync_dist=True))
    return ddp_trainer(strategy=IMPATIENT).test(model, DataLoader(Stream(points(batches * (rank == 1)))), verbose=False)


def test_slow_rank_is_waited_for():
    assert on_ranks(_sleep, 2, 0.25, 10) == [[{"n": 10}]] * 2


def test_stalled_rank_is_named():
    for error in attempt(_sleep, 3, 600, 1, wait_for=[0, 2]):
        assert error.kind == "RankSyncError"
        assert "No progress on rank 1 for 1.5 s" in error.message


def _raw_collective(rank):
    model = module(pl, step=lambda self, x: dist.all_reduce(torch.ones(1)))
    ddp_trainer(plugin=IMPATIENT).test(model, DataLoader(Stream(points(2 - rank))))


def test_raw_collective_is_given_as_a_likely_cause():
    (error,) = attempt(_raw_collective, 2, wait_for=[1])
    assert "No progress on rank 0" in error.message
    assert "likely cause is a raw `torch.distributed` call" in error.message
