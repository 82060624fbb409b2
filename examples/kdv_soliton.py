"""A physics-informed network for a soliton of the Korteweg-de Vries equation, on two ranks.

    u_t + 6 u u_x + u_xxx = 0,   x in [-10, 14],   t in [0, 4]

`ops.partials` takes the third derivative. Each validation scores a pool of fresh points, and the worst of all ranks,
collected with `gather`, join the training points. With `ordered=True`, `predict` returns the grid in its order.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_inputgrad import InputGradCallback, gather, ops

LOWEST, HIGHEST = torch.tensor([-10.0, 0.0]), torch.tensor([14.0, 4.0])
X, T = np.linspace(-10, 14, 241), np.linspace(0, 4, 81)
EVEN_POINTS, HARD_POINTS, POOL_POINTS = 2560, 512, 16384


def soliton(points: Tensor) -> Tensor:
    """The exact solution. Training sees it at the start and on the boundaries only."""
    return 0.5 / torch.cosh((points[:, :1] - points[:, 1:]) / 2) ** 2


def spread(count: int, seed: int) -> Tensor:
    return LOWEST + (HIGHEST - LOWEST) * torch.quasirandom.SobolEngine(2, scramble=True, seed=seed).draw(count)


def edge_points() -> Tensor:
    x, t = torch.linspace(-10, 14, 128), torch.linspace(0, 4, 32)
    return torch.cat([torch.cartesian_prod(x, t[:1]), torch.cartesian_prod(x[[0, -1]], t)])


class KdV(pl.LightningModule):
    def __init__(self, iterations: int) -> None:
        super().__init__()
        hidden = [layer for width in (2, 32, 32) for layer in (nn.Linear(width, 32), nn.Tanh())]
        self.net, self.iterations = nn.Sequential(*hidden, nn.Linear(32, 1)), iterations
        self.register_buffer("edge", edge_points())
        self.points, self.scored = spread(EVEN_POINTS + HARD_POINTS, seed=0), []

    def forward(self, points: Tensor) -> Tensor:
        return self.net((points - 2) / 3)

    def residual(self, points: Tensor) -> Tensor:
        u, u_t, u_x, u_xxx = ops.partials(self, points, ["", "t", "x", "xxx"], names="xt")
        return u_t + 6 * u * u_x + u_xxx

    def train_dataloader(self) -> DataLoader:
        # One batch on each rank. A step of L-BFGS on it holds a whole epoch of iterations.
        return DataLoader(self.points.tensor_split(self.trainer.world_size), batch_size=None)

    def training_step(self, points: Tensor, batch_idx: int) -> Tensor:
        mismatch = self(self.edge) - soliton(self.edge)
        # Scaled up because L-BFGS has absolute thresholds, and stalls on a tiny loss.
        return 1e6 * (self.residual(points).square().mean() + mismatch.square().mean())

    def val_dataloader(self) -> DataLoader:
        return DataLoader(spread(POOL_POINTS, seed=1 + self.current_epoch).split(4096), batch_size=None)

    def validation_step(self, points: Tensor, batch_idx: int) -> None:
        self.scored.append(torch.cat([points, self.residual(points).abs()], 1))

    def on_validation_epoch_end(self) -> None:
        pool, self.scored = torch.cat(gather(self.scored)), []
        # Drawn in proportion to the residual, since the very worst points all lie in one spot.
        hard = pool[torch.multinomial(pool[:, 2], HARD_POINTS), :2]
        self.points = torch.cat([self.points[:EVEN_POINTS], hard])
        self.print(f"Epoch {self.current_epoch + 1}: residual {pool[:, 2].square().mean().sqrt():.2e}", flush=True)

    def predict_step(self, points: Tensor, batch_idx: int) -> Tensor:
        return self(points)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.LBFGS(
            self.parameters(), max_iter=self.iterations, history_size=50, line_search_fn="strong_wolfe"
        )


def plot(u: np.ndarray, exact: np.ndarray, hard: Tensor, path: Path) -> None:
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    figure.colorbar(left.pcolormesh(X, T, u.T, cmap="Blues"))
    left.scatter(*hard.T, s=2, color="C3")
    left.set(title="u(x, t) and the resampled points", xlabel="x", ylabel="t")
    limit = np.abs(u - exact).max()
    figure.colorbar(middle.pcolormesh(X, T, (u - exact).T, cmap="RdBu_r", vmin=-limit, vmax=limit))
    middle.set(title="Error", xlabel="x", ylabel="t")
    for column in (0, 40, 80):
        right.plot(X, exact[:, column], color="0.8", linewidth=4)
        right.plot(X, u[:, column], "--", label=f"t = {T[column]:g}")
    right.set(title="Prediction over the exact solution", xlabel="x", ylabel="u")
    right.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=2, help="GPUs where there are enough, else CPU processes")
    parser.add_argument("--out", type=Path, default=Path("outputs/kdv"))
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--iterations", type=int, default=200, help="of L-BFGS, between two resamplings")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    pl.seed_everything(args.seed)
    warnings.filterwarnings("ignore", ".*(many workers|Grad strides|LeafSpec)")

    model = KdV(args.iterations)
    trainer = pl.Trainer(
        callbacks=[InputGradCallback(ordered=True)],
        accelerator="cuda" if torch.cuda.device_count() >= args.devices else "cpu",
        devices=args.devices,
        max_epochs=args.epochs,
        reload_dataloaders_every_n_epochs=1,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model)
    grid = torch.cartesian_prod(torch.from_numpy(X), torch.from_numpy(T))
    predictions = trainer.predict(model, DataLoader(grid.float().split(4096), batch_size=None))

    if trainer.is_global_zero:
        u, exact = (values.view(len(X), len(T)).numpy() for values in (torch.cat(predictions), soliton(grid)))
        args.out.mkdir(parents=True, exist_ok=True)
        np.savez(args.out / "solution.npz", x=X, t=T, u=u)
        plot(u, exact, model.points[EVEN_POINTS:], args.out / "solution.png")
        print(f"Relative L2 error: {np.linalg.norm(u - exact) / np.linalg.norm(exact):.2e}")
        print(f"Wrote solution.png and solution.npz to {args.out}")


if __name__ == "__main__":
    main()
