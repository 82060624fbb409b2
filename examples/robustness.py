"""Accuracy under a PGD attack in `test`, and Captum's saliency maps in `predict`, on scikit-learn's digits.

Both need the gradient of the input image. The one line that allows it is `callbacks=[InputGradCallback(...)]`.
"""

import argparse
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from captum.attr import Saliency
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_inputgrad import InputGradCallback

RADII = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3)  # the most that a pixel in [0, 1] may change


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(576, 10))

    def attack(self, images: Tensor, labels: Tensor, radius: float, steps: int = 10) -> Tensor:
        """Projected gradient ascent on the loss."""
        shift = torch.zeros_like(images)
        for _ in range(steps):
            shift.requires_grad_()
            F.cross_entropy(self.net(images + shift), labels).backward()  # frozen weights collect nothing from this
            shift = (shift + radius / 4 * shift.grad.sign()).clamp(-radius, radius)
            shift = ((images + shift).clamp(0, 1) - images).detach()
        return images + shift

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        images, labels = batch
        for radius in RADII:
            guesses = self.net(self.attack(images, labels, radius)).argmax(1)
            self.log(f"Accuracy at radius {radius}", (guesses == labels).float().mean())

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> tuple[Tensor, Tensor, Tensor]:
        guesses = self.net(batch[0]).argmax(1)
        return batch[0], guesses, Saliency(self.net).attribute(batch[0], target=guesses)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def plot(accuracies: list[float], images: Tensor, guesses: Tensor, maps: Tensor, path: Path) -> None:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(1, 2))
    curve = left.subplots()
    curve.plot(RADII, accuracies, "o-")
    curve.set(title="Accuracy under PGD", xlabel="largest change of a pixel", ylim=(-0.03, 1.03))
    right.suptitle("Digits with their predicted class, and saliency")
    for index, (top, bottom) in enumerate(right.subplots(2, 6, subplot_kw={"xticks": [], "yticks": []}).T):
        top.imshow(images[index, 0], cmap="gray_r")
        top.set_title(int(guesses[index]))
        bottom.imshow(maps[index, 0], cmap="magma")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--out", type=Path, default=Path("outputs/robustness"))
    args = parser.parse_args()
    pl.seed_everything(0)
    warnings.filterwarnings("ignore", ".*(many workers|LeafSpec)")

    pixels, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(pixels / 16).float().view(-1, 1, 8, 8), torch.tensor(labels))
    training, unseen = (DataLoader(part, batch_size=64) for part in random_split(digits, [0.8, 0.2]))

    model = Classifier()
    trainer = pl.Trainer(
        callbacks=[InputGradCallback(inputs=0)],
        devices=1,
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, training)
    (accuracies,) = trainer.test(model, unseen, verbose=False)
    args.out.mkdir(parents=True, exist_ok=True)
    plot(list(accuracies.values()), *trainer.predict(model, unseen)[0], args.out / "robustness.png")
    for name, accuracy in accuracies.items():
        print(f"{name}: {accuracy:.3f}")
    print(f"Wrote robustness.png to {args.out}")


if __name__ == "__main__":
    main()
