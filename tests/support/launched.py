"""The script that the launcher tests start: ``python -m tests.support.launched LAUNCHER SCENARIO``."""

import atexit
import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytorch_lightning as pl
import torch

from lightning_inputgrad import InputGradCallback
from lightning_inputgrad.pytorch_lightning import InputGradDDPStrategy
from tests.support.models import Wave, loader, points, score, trainer, true_score
from tests.support.ranks import hurry

hurry()


class Model(pl.LightningModule):
    def __init__(self, scenario=None):
        super().__init__()
        self.net, self.scenario = Wave(), scenario

    def training_step(self, x, batch_idx):
        if self.scenario == "error in training":
            # As on NCCL, the exit waits for the other rank, and nothing frees that one from its collective.
            atexit.register(time.sleep, 600)
            if self.global_rank == 1:
                Path("raised").touch()
                raise ValueError("bad sample")
            time.sleep(600)
        return (score(self.net, x) - 1).square().mean()

    def validation_step(self, x, batch_idx):
        if self.global_rank == 0 and self.scenario in ("error", "error beside a stuck rank"):
            raise ValueError("bad sample")
        if self.global_rank == 1 and self.scenario == "error beside a stuck rank":
            time.sleep(600)
        if self.scenario == f"kill rank {self.global_rank}":
            os.kill(os.getpid(), signal.SIGKILL)
        self.log("score", score(self.net, x).mean())

    def predict_step(self, x):
        return score(self.net, x)

    def on_validation_end(self):
        result = {"score": self.trainer.callback_metrics["score"].item(), "step": self.global_step}
        Path(f"rank{self.global_rank}.json").write_text(json.dumps(result))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def fit(lightning, scenario=None):
    lightning.fit(
        Model(scenario), loader(8, 8), loader(7, seed=1), ckpt_path="first.ckpt" if scenario == "resume" else None
    )


if __name__ == "__main__":
    launcher, scenario = sys.argv[1:]
    nodes = 2 if launcher == "torchrun" else 1
    start_method = launcher if launcher in ("spawn", "fork") else "popen"
    if scenario == "predict with the callback":
        trainer(pl, InputGradCallback(ordered=True), strategy="ddp_fork", devices=2).predict(Model(), loader(5))
    if scenario == "predict":
        strategy = InputGradDDPStrategy(start_method=start_method)
        lightning = trainer(pl, InputGradCallback(ordered=True), strategy=strategy, devices=2)
        # More than a pipe holds.
        predictions = lightning.predict(Model(), loader(50_001, 10_000))
        torch.testing.assert_close(torch.cat(predictions), true_score(points(50_001)))
        sys.exit()
    plugin = InputGradCallback(sync_timeout=timedelta(seconds=8))
    fit(
        trainer(
            pl,
            plugin,
            strategy=pl.strategies.DDPStrategy(start_method=start_method),
            devices=2 // nodes,
            num_nodes=nodes,
            max_epochs=3,
        ),
        scenario,
    )
