"""Learn energies and forces of Lennard-Jones clusters. `force_field.yaml` configures it and names the callbacks.

python examples/force_field.py
python examples/force_field.py --checkpoint outputs/force_field/final.ckpt --trainer.devices 3  # the same error
"""

import warnings
from functools import partial
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

from lightning_inputgrad import ops
from lightning_inputgrad.metrics import Parity

Batch = dict[str, Tensor]


def lennard_jones(distance: Tensor) -> Tensor:
    return 4 * (distance**-12 - distance**-6)


def make_cluster(generator: torch.Generator) -> Batch:
    """Three to eight atoms near the corners of a cube, with their true energy and forces."""
    atoms = int(torch.randint(3, 9, (), generator=generator))
    corners = torch.cartesian_prod(*[torch.tensor([0.0, 1.25])] * 3)[torch.randperm(8, generator=generator)[:atoms]]
    positions = corners + 0.25 * torch.rand(atoms, 3, generator=generator)
    slope, energy = torch.func.grad_and_value(lambda at: lennard_jones(torch.pdist(at)).sum())(positions)
    return {"positions": positions, "energy": energy[None], "forces": -slope}


def collate(clusters: list[Batch]) -> Batch:
    batch = {name: torch.cat([cluster[name] for cluster in clusters]) for name in clusters[0]}
    owner = torch.repeat_interleave(torch.tensor([len(cluster["positions"]) for cluster in clusters]))
    return batch | {"owner": owner, "pairs": (owner[:, None] == owner).triu(1).nonzero()}


class Clusters(pl.LightningDataModule):
    def __init__(self, training_clusters: int, unseen_clusters: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        counts = training_clusters, unseen_clusters, unseen_clusters
        self.splits = [[make_cluster(generator) for _ in range(count)] for count in counts]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.splits[0], batch_size=8, shuffle=True, collate_fn=collate)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.splits[1], batch_size=16, collate_fn=collate)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.splits[2], batch_size=16, collate_fn=collate)

    predict_dataloader = test_dataloader


class PairPotential(nn.Module):
    """Takes the derivative in its own forward pass, as force fields do. It knows nothing of Lightning."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.9, 2.7, 24))
        self.net = nn.Sequential(nn.Linear(24, 32), nn.SiLU(), nn.Linear(32, 1))

    def energy(self, positions: Tensor, batch: Batch) -> Tensor:
        first, second = batch["pairs"].T
        distance = (positions[first] - positions[second]).norm(dim=1, keepdim=True)
        pairs = self.net(torch.exp(-(((distance - self.centres) / 0.15) ** 2)))[:, 0]
        return pairs.new_zeros(len(batch["energy"])).index_add(0, batch["owner"][first], pairs)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        energy = self.energy(batch["positions"], batch)
        (slope,) = torch.autograd.grad(energy.sum(), batch["positions"], create_graph=self.training)
        return energy, -slope


class ForceField(pl.LightningModule):
    def __init__(self, learning_rate: float = 1e-2) -> None:
        super().__init__()
        self.potential, self.learning_rate = PairPotential(), learning_rate
        self.energy_error, self.force_error = MeanAbsoluteError(), MeanAbsoluteError()
        self.forces = Parity()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        batch["positions"].requires_grad_()  # in evaluation, `inputs: positions` does this
        energy, forces = self.potential(batch)
        return (energy - batch["energy"]).square().mean() + (forces - batch["forces"]).square().mean()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        energy, forces = self.potential(batch)
        self.energy_error.update(energy, batch["energy"])
        self.force_error.update(forces, batch["forces"])
        self.forces.update(forces, batch["forces"])
        self.log_dict({"energy_mae": self.energy_error, "force_mae": self.force_error}, batch_size=len(energy))

    test_step = validation_step

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """The highest angular frequency at which each cluster vibrates, for atoms of unit mass."""
        blocks = ops.hessian(
            partial(self.potential.energy, batch=batch), batch["positions"], batch=batch["owner"], create_graph=False
        )
        return torch.stack([torch.linalg.eigvalsh(block.flatten(2).flatten(0, 1))[-1].sqrt() for block in blocks])

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = torch.optim.Adam(self.parameters(), self.learning_rate)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--out", default="outputs/force_field")
        parser.link_arguments("out", "trainer.default_root_dir")
        parser.add_argument("--checkpoint", default="", help="evaluate these weights, and do not train")


def main() -> None:
    warnings.filterwarnings("ignore", ".*(many workers|Grad strides|LeafSpec)")
    defaults = {"default_config_files": [str(Path(__file__).with_suffix(".yaml"))]}
    cli = CLI(ForceField, Clusters, parser_kwargs=defaults, save_config_callback=None, run=False)
    trainer, model, data, out = cli.trainer, cli.model, cli.datamodule, Path(cli.config.out)
    if cli.config.checkpoint:
        model.load_state_dict(torch.load(cli.config.checkpoint, weights_only=True)["state_dict"])
    else:
        trainer.fit(model, data)
        trainer.save_checkpoint(out / "final.ckpt", weights_only=True)
    (errors,) = trainer.test(model, data, verbose=False)
    frequencies = torch.cat(trainer.predict(model, data))

    if trainer.is_global_zero:
        cluster = collate(data.splits[2][:1])
        # The whole cluster is one point.
        findings = ops.check(partial(model.potential.energy, batch=cluster), cluster["positions"], 1, point_dims=2)
        print(*findings or ["The forces agree with finite differences."], sep="\n")
        print(f"Energy error: {errors['energy_mae']:.6f}\nForce error: {errors['force_mae']:.6f}")
        print(f"Mean of the highest frequencies: {frequencies.mean():.4f}\nWrote plots/ to {out}")


if __name__ == "__main__":
    main()
