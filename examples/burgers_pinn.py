"""A physics-informed network for the viscous Burgers equation, validated on the PDE residual.

    u_t + u u_x = nu u_xx,   u(x, 0) = -sin(pi x),   u(-1, t) = u(1, t) = 0

The residual needs derivatives with respect to (x, t) in validation, test and prediction too. The one line that allows
it is `InputGradCallback(...)` among the callbacks.
"""

import argparse
import math
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_inputgrad import InputGradCallback, PlotCallback, ops
from lightning_inputgrad.metrics import Parity, RelativeL2Error, ResidualMap, ResidualNorm

NU = 0.01 / math.pi
X, T = np.linspace(-1, 1, 256), np.arange(100) / 100
STEPS_PER_EPOCH = 100  # validation follows each epoch


class Phase(NamedTuple):
    optimizer: str
    epochs: int
    points: int
    precision: str = "32-true"


QUICK = [Phase("Adam", 2, 5120), Phase("L-BFGS", 13, 5120)]
# In single precision, rounding stalls the line search at a residual of about 3e-3.
ACCURATE = [Phase("Adam", 2, 3072), Phase("L-BFGS", 24, 4096), Phase("L-BFGS", 26, 5120, "64-true")]
TINY = [Phase("Adam", 1, 64), Phase("L-BFGS", 1, 64, "64-true")]


def exact_solution() -> np.ndarray:
    """The Cole-Hopf solution on the grid, by Gauss-Hermite quadrature. Used for the test only."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    y = X[:, None, None] - np.sqrt(4 * NU * T)[None, :, None] * nodes
    kernel = weights * np.exp(-np.cos(np.pi * y) / (2 * np.pi * NU))
    return -(np.sin(np.pi * y) * kernel).sum(-1) / kernel.sum(-1)


def collocation_points(count: int, seed: int) -> Tensor:
    """Quasi-random points (x, t), denser around x = 0, where the shock forms."""
    s, t = torch.quasirandom.SobolEngine(2, scramble=True, seed=seed).draw(count).T
    s = 2 * s - 1
    return torch.stack([0.4 * s + 0.6 * s**3, t], 1)


class BurgersPINN(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        hidden = [layer for width in (2, 24, 24, 24, 24) for layer in (nn.Linear(width, 24), nn.Tanh())]
        self.net = nn.Sequential(*hidden, nn.Linear(24, 1))
        for layer in self.net[::2]:
            nn.init.xavier_normal_(layer.weight, gain=nn.init.calculate_gain("tanh"))
        self.optimizer_name = "Adam"
        self.residual_norm, self.error = ResidualNorm(), RelativeL2Error()
        self.residual_map = ResidualMap(keep=len(X) * len(T), names="xt")
        self.solution = Parity()

    def forward(self, points: Tensor) -> Tensor:
        # This form meets the initial and boundary values whatever the net does.
        x, t = points[:, :1], points[:, 1:]
        return -torch.sin(math.pi * x) + t * (1 - x**2) * self.net(torch.cat([4 * x, 2 * t - 1], 1))

    def solve(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The solution and its residual: with a graph in training, without one once the weights are frozen."""
        u, u_t, u_x, u_xx = ops.partials(self, points, ["", "t", "x", "xx"], names="xt")
        return u, u_t + u * u_x - NU * u_xx

    def training_step(self, points: Tensor, batch_idx: int) -> Tensor:
        # Scaled up because L-BFGS has absolute thresholds, and stalls on a tiny loss.
        return 1e4 * self.solve(points)[1].square().mean()

    def validation_step(self, points: Tensor, batch_idx: int) -> None:
        self.residual_norm.update(self.solve(points)[1])
        self.log("residual", self.residual_norm)

    def on_train_epoch_end(self) -> None:
        progress = f"{self.optimizer_name} epoch {self.current_epoch + 1}/{self.trainer.max_epochs}"
        self.print(f"{progress}: validation residual {self.trainer.callback_metrics['residual']:.2e}", flush=True)

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        u, residual = self.solve(batch[0])
        self.error.update(u, batch[1])
        self.residual_norm.update(residual)
        self.residual_map.update(batch[0], residual)
        self.solution.update(u, batch[1])
        self.log_dict({"relative_l2_error": self.error, "residual": self.residual_norm})

    def predict_step(self, points: Tensor, batch_idx: int) -> Tensor:
        return self(points)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.optimizer_name == "Adam":
            return torch.optim.Adam(self.parameters(), lr=3e-3)
        return torch.optim.LBFGS(
            self.parameters(), max_iter=STEPS_PER_EPOCH, history_size=200, line_search_fn="strong_wolfe"
        )


def train(model: BurgersPINN, phases: list[Phase], devices: int, seed: int, out: Path) -> pl.Trainer:
    """One Trainer for each phase. Returns the last, which knows its checkpoint with the lowest residual."""
    unseen = DataLoader(collocation_points(2 * phases[-1].points + 1, seed + 1000), batch_size=4096)
    for phase in phases:
        model.optimizer_name = phase.optimizer
        best = ModelCheckpoint(out, "best", monitor="residual", enable_version_counter=False)
        trainer = pl.Trainer(
            callbacks=[InputGradCallback(ordered=True), PlotCallback(), best],
            default_root_dir=out,
            accelerator="cuda" if torch.cuda.device_count() >= devices else "cpu",
            devices=devices,
            max_epochs=phase.epochs,
            precision=phase.precision,
            logger=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        # Each step takes all of this rank's points. One L-BFGS step holds a whole epoch of iterations.
        share = collocation_points(phase.points, seed).tensor_split(devices)[trainer.global_rank]
        batches = [share] * (STEPS_PER_EPOCH if phase.optimizer == "Adam" else 1)
        sampler = DistributedSampler(batches, num_replicas=1, rank=0)  # they are split already
        trainer.fit(model, DataLoader(batches, batch_size=None, sampler=sampler), unseen)
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=2, help="GPUs where there are enough, else CPU processes")
    parser.add_argument("--out", type=Path, default=Path("outputs/burgers"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--accurate", dest="phases", action="store_const", const=ACCURATE, help="train for longer")
    parser.add_argument("--tiny", dest="phases", action="store_const", const=TINY, help="only check that it runs")
    args = parser.parse_args()
    pl.seed_everything(args.seed)
    warnings.filterwarnings("ignore", ".*(many workers|Grad strides|is not empty|LeafSpec)")

    model = BurgersPINN()
    for finding in ops.check(model, collocation_points(1024, args.seed), ["t", "xx"], names="xt"):
        print(finding)
    trainer = train(model, args.phases or QUICK, args.devices, args.seed, args.out)

    exact = exact_solution()
    grid = torch.cartesian_prod(torch.from_numpy(X), torch.from_numpy(T)).float()
    truth = TensorDataset(grid, torch.from_numpy(exact).reshape(-1, 1))
    (scores,) = trainer.test(model, DataLoader(truth, batch_size=4096), ckpt_path="best", verbose=False)
    predictions = trainer.predict(model, DataLoader(grid, batch_size=4096), ckpt_path="best")

    if trainer.is_global_zero:
        np.savez(args.out / "solution.npz", x=X, t=T, u=torch.cat(predictions).view(len(X), len(T)))
        print(f"Residual (RMS on the grid): {scores['residual']:.2e}")
        print(f"Relative L2 error: {scores['relative_l2_error']:.2e}")
        print(f"Wrote solution.npz and plots/ to {args.out}")


if __name__ == "__main__":
    main()
