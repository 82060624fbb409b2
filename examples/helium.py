"""Variational Monte Carlo for the ground state of helium, on two ranks.

Each rank moves its own walkers with its own seed. `ops.derivatives` gives the local energy, which needs the Laplacian
of the wave function in training and in the test. Energies are in hartree, and lengths in bohr.
"""

import argparse
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_inputgrad import InputGradCallback, gather, ops

HARTREE_FOCK, EXACT = -2.8617, -2.9037
CHARGE, MOVE, MOVES_IN_A_STEP, BURN_IN_STEPS = 2, 0.35, 5, 30


def distances(walkers: Tensor) -> tuple[Tensor, Tensor]:
    """Of both electrons from the nucleus, ``(N, 2)``, and from each other, ``(N, 1)``."""
    return walkers.norm(dim=2), (walkers[:, 0] - walkers[:, 1]).norm(dim=1, keepdim=True)


class WaveFunction(nn.Module):
    """``log psi``. It is symmetric in the electrons, and has the exact cusps where two particles meet."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1, False))
        nn.init.zeros_(self.net[-1].weight)

    def forward(self, walkers: Tensor) -> Tensor:
        radii, gap = distances(walkers)
        cusps = -CHARGE * radii.sum(1, keepdim=True) + gap / (2 + 2 * gap)
        # These are flat at zero, so the network leaves the cusps alone.
        smooth_radii, smooth_gap = ((length.square() + 0.25).sqrt() - 1 for length in (radii, gap))
        orders = (torch.cat([order, smooth_gap], 1) for order in (smooth_radii, smooth_radii.flip(1)))
        return (cusps + sum(map(self.net, orders)))[:, 0]


def local_energy(log_psi: nn.Module, walkers: Tensor) -> Tensor:
    _, slope, laplacian = ops.derivatives(log_psi, walkers, point_dims=2, create_graph=False)
    radii, gap = distances(walkers)
    return -(laplacian + slope.square().sum((1, 2))) / 2 - (CHARGE / radii).sum(1) + 1 / gap[:, 0]


class Helium(pl.LightningModule):
    def __init__(self, walkers: int, steps: int, seed: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.log_psi, self.history = WaveFunction(), []

    def on_train_start(self) -> None:
        torch.manual_seed(1000 * self.hparams.seed + 1 + self.global_rank)
        # No buffer: DDP would overwrite each rank's walkers with those of rank 0.
        self.walkers = 0.6 * torch.randn(self.hparams.walkers, 2, 3, device=self.device)
        for _ in range(BURN_IN_STEPS):
            self.move()

    @torch.no_grad()
    def move(self) -> None:
        """Metropolis steps, which keep the walkers distributed as ``psi ** 2``."""
        current = self.log_psi(self.walkers)
        for _ in range(MOVES_IN_A_STEP):
            proposal = self.walkers + MOVE * torch.randn_like(self.walkers)
            proposed = self.log_psi(proposal)
            accepted = torch.rand_like(current).log() < 2 * (proposed - current)
            self.walkers = torch.where(accepted[:, None, None], proposal, self.walkers)
            current = torch.where(accepted, proposed, current)

    def training_step(self, batch: Tensor) -> Tensor:
        self.move()
        energies = local_energy(self.log_psi, self.walkers)
        mean = self.trainer.strategy.reduce(energies.mean())
        self.history.append(mean.item())
        if len(self.history) % 100 == 0:
            self.print(f"Step {len(self.history)}: energy {sum(self.history[-100:]) / 100:.4f}", flush=True)
        # The gradient of this is that of the energy.
        return 2 * ((energies - mean) * self.log_psi(self.walkers)).mean()

    def on_test_start(self) -> None:
        self.totals, self.samples = torch.zeros(len(self.walkers), device=self.device), 0

    def test_step(self, batch: Tensor) -> None:
        self.move()
        self.totals += local_energy(self.log_psi, self.walkers)
        self.samples += 1

    def on_test_epoch_end(self) -> None:
        # One walker's samples are correlated, but the walkers are not, so their means give an honest error bar.
        means = torch.cat(gather([self.totals / self.samples])).double()
        self.energy, self.error = means.mean().item(), means.std().item() / len(means) ** 0.5

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.hparams.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def plot(model: Helium, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(model.history, linewidth=0.7, label="Mean of all walkers")
    axes.axhline(HARTREE_FOCK, color="C1", linestyle="--", label=f"Hartree-Fock, {HARTREE_FOCK}")
    axes.axhline(EXACT, color="black", linestyle=":", label=f"Exact, {EXACT}")
    axes.errorbar(len(model.history), model.energy, model.error, fmt="o", color="C3", label=f"Test, {model.energy:.4f}")
    axes.set(title="Ground state of helium", xlabel="Training step", ylabel="Energy (hartree)")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=2, help="GPUs where there are enough, else CPU processes")
    parser.add_argument("--out", type=Path, default=Path("outputs/helium"))
    parser.add_argument("--walkers", type=int, default=2048, help="on each rank")
    parser.add_argument("--steps", type=int, default=1000, help="of training; the test takes a fifth as many")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    pl.seed_everything(args.seed)
    warnings.filterwarnings("ignore", ".*(many workers|Grad strides|LeafSpec)")

    model = Helium(args.walkers, args.steps, args.seed)
    trainer = pl.Trainer(
        callbacks=[InputGradCallback()],
        accelerator="cuda" if torch.cuda.device_count() >= args.devices else "cpu",
        devices=args.devices,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    # The walkers are the data, so the loaders only count the steps.
    trainer.fit(model, DataLoader(range(args.steps * args.devices)))
    trainer.test(model, DataLoader(range(max(args.steps // 5, 1) * args.devices)), verbose=False)

    if trainer.is_global_zero:
        args.out.mkdir(parents=True, exist_ok=True)
        plot(model, args.out / "energy.png")
        print(f"Energy: {model.energy:.5f}\nError bar: {model.error:.5f}\nWrote energy.png to {args.out}")


if __name__ == "__main__":
    main()
