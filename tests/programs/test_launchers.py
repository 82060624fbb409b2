"""The strategy under each way of starting ranks. ``run_python`` fails if a process is left behind."""

import importlib
import json
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl

from lightning_inputgrad import InputGradCallback
from lightning_inputgrad.pytorch_lightning import InputGradDDPStrategy
from tests.support.commands import run_python, torchrun
from tests.support.launched import fit
from tests.support.models import trainer

LAUNCHERS = ["subprocess", "spawn", "fork", "torchrun"]


def launch(launcher, scenario):
    command = ["-m", "tests.support.launched", launcher, scenario]
    return run_python(*(torchrun(2, 1, *command) if launcher == "torchrun" else [command]))


def result_of(rank):
    file = Path(f"rank{rank}.json")
    result = json.loads(file.read_text())
    file.unlink()
    return result


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_resumed_run_equals_one_process(launcher):
    first = trainer(pl, InputGradCallback())
    fit(first)
    first.save_checkpoint("first.ckpt")
    fit(trainer(pl, InputGradCallback(), max_epochs=3))
    expected = pytest.approx(result_of(0), rel=1e-5)
    codes, output = launch(launcher, "resume")
    assert not any(codes), output
    assert [result_of(0), result_of(1)] == [expected] * 2


@pytest.mark.parametrize(("launcher", "scenario"), [("fork", "error"), ("subprocess", "error beside a stuck rank")])
def test_failing_rank_zero_ends_every_rank_with_its_error(launcher, scenario):
    codes, output = launch(launcher, scenario)
    assert all(codes), output
    assert "[rank: 1] Rank 0 failed with ValueError: bad sample" in output


@pytest.mark.parametrize("launcher", ["subprocess", "fork", "torchrun"])
def test_error_in_training_ends_the_job_within_20_seconds(launcher):
    codes, output = launch(launcher, "error in training")
    assert all(codes), output
    assert 'raise ValueError("bad sample")' in output
    assert time.time() - Path("raised").stat().st_mtime < 20


@pytest.mark.parametrize(("launcher", "rank"), [("torchrun", 1), ("subprocess", 0)])
def test_killed_rank_ends_the_others(launcher, rank):
    codes, output = launch(launcher, f"kill rank {rank}")
    assert all(codes), output
    if launcher == "torchrun":  # no launcher watches both nodes
        assert "No progress on rank 1" in output
    if rank == 0:
        assert "Lost contact with the store" in output


def test_a_notebook_is_told_to_fork(pl, monkeypatch):
    connector = importlib.import_module(f"{pl.__name__}.trainer.connectors.accelerator_connector")
    monkeypatch.setattr(connector, "_IS_INTERACTIVE", True)
    with pytest.raises(pl.utilities.exceptions.MisconfigurationException, match='start_method="fork"'):
        trainer(pl, strategy="ddp_inputgrad", devices=2)


def test_a_notebook_may_fork(monkeypatch):
    monkeypatch.setattr(pl.trainer.connectors.accelerator_connector, "_IS_INTERACTIVE", True)
    assert trainer(pl, strategy=InputGradDDPStrategy(start_method="fork"), devices=2).world_size == 2


def test_ordered_predictions_come_back_from_spawned_ranks():
    codes, output = launch("spawn", "predict")
    assert codes == [0], output


def test_the_callback_alone_names_the_strategy_for_ordered_predictions_from_fresh_workers():
    codes, output = launch("fork", "predict with the callback")
    assert all(codes)
    assert "strategy=InputGradDDPStrategy(start_method=" in output
