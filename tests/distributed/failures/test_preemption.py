"""SIGTERM on any rank ends all of them after their batch, and lets their hooks save a checkpoint."""

import os
import signal
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl

from lightning_inputgrad import InputGradCallback
from lightning_inputgrad._upstream import lightning_private
from tests.support.models import callback, loader, module, trainer
from tests.support.ranks import attempt, ddp_trainer


def _terminated(rank, hook, who):
    def terminate(self, *_):
        if rank in who:
            signal.raise_signal(signal.SIGTERM)
        elif hook == "on_validation_batch_start":
            time.sleep(2.5)  # longer than a failed rank would wait

    def save(self, lightning, model, error):
        lightning.save_checkpoint("rescued.ckpt")
        begun = lightning.fit_loop.epoch_loop.batch_progress.total.started
        said = type(error).__name__, lightning.received_sigterm, lightning.global_step, begun
        Path(f"hook{rank}").write_text(" ".join(map(str, said)))

    epochs = 1 if hook == "on_train_end" else 1000
    lightning = ddp_trainer(callback(pl, on_exception=save), max_epochs=epochs, num_sanity_val_steps=0)
    lightning.fit(module(pl, **{hook: terminate}), loader(12), loader(12))


@pytest.mark.parametrize(
    ("hook", "who", "steps"),
    [
        ("on_before_backward", [1], 1),
        ("on_train_batch_start", [0, 1], 1),
        ("on_validation_batch_start", [0], 3),
        ("on_validation_epoch_end", [1], 4),
        ("on_train_end", [1], 3),
    ],
)
def test_every_rank_ends_with_its_hooks(hook, who, steps):
    errors = attempt(_terminated, 2, hook, who, deadline=30)
    assert [error.kind for error in errors] == ["SIGTERMException"] * 2, errors[1].trace
    said = [Path(f"hook{rank}").read_text() for rank in range(2)]
    assert Path("rescued.ckpt").exists()
    if lightning_private.broadcasts_sigterm(trainer(pl)):  # before that, the others may have begun another batch
        assert said == [f"SIGTERMException True {steps} {steps}"] * 2


def _fails_while_the_other_is_in_backward(rank):
    def fail(self, *_):
        if rank == 1:
            raise KeyError("the cause")

    saver = callback(pl, on_exception=lambda self, lightning, *_: lightning.save_checkpoint("rescued.ckpt"))
    ddp_trainer(saver, num_sanity_val_steps=0).fit(module(pl, on_before_backward=fail), loader(12), loader(12))


def test_hooks_can_save_after_a_rank_was_freed_from_a_collective():
    assert [error.kind for error in attempt(_fails_while_the_other_is_in_backward, 2)] == ["RankSyncError", "KeyError"]
    assert Path("rescued.ckpt").exists()


def _fails_while_rank_0_is_late(rank):
    def training_step(self, x, index):
        if index == 1 and rank == 2:
            raise KeyError("the cause")
        time.sleep(0.8 if index == 1 and rank == 0 else 0)
        return self.net(x).sum()

    ddp_trainer(limit_val_batches=0).fit(module(pl, training_step=training_step), loader(24))


def test_three_ranks_are_all_freed_after_an_exception_in_training():
    assert all("the cause" in error.message for error in attempt(_fails_while_rank_0_is_late, 3, deadline=40))


def _forks(rank):
    for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE"):
        del os.environ[name]
    model = module(pl, on_train_batch_end=lambda *_: signal.raise_signal(signal.SIGTERM))
    trainer(pl, InputGradCallback(), devices=2, strategy="ddp_fork", limit_val_batches=0).fit(model, loader(24))


def test_the_parent_of_forked_ranks_ends_after_they_got_sigterm():
    (error,) = attempt(_forks, 1, deadline=40)
    assert "exit code 143" in error.message
