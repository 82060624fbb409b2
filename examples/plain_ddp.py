"""Poisson's equation without Lightning: every rank trains, and rank 0 alone validates with input derivatives.

torchrun --nproc-per-node 2 examples/plain_ddp.py
"""

import argparse
import gc
import math
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad import input_grad_mode, ops


def exact(points: Tensor) -> Tensor:
    return torch.sin(math.pi * points).prod(1, keepdim=True)


class Solution(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, points: Tensor) -> Tensor:
        x, y = points.split(1, dim=1)
        return 16 * x * (1 - x) * y * (1 - y) * self.net(2 * points - 1)  # zero on the edge of the unit square


def residual(model: nn.Module, points: Tensor) -> Tensor:
    return ops.laplacian(model, points) + 2 * math.pi**2 * exact(points)


def plot(history: dict[int, float], error: Tensor, path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.semilogy(history.keys(), history.values(), "o-")
    left.set(title="Validation residual on rank 0", xlabel="step")
    limit = error.abs().max()
    figure.colorbar(right.imshow(error.T, origin="lower", extent=(0, 1, 0, 1), cmap="RdBu_r", vmin=-limit, vmax=limit))
    right.set(title="Error", xlabel="x", ylabel="y")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("outputs/plain_ddp"))
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Grad strides")
    torch.manual_seed(dist.get_rank())

    wrapper = DistributedDataParallel(Solution())
    optimizer = torch.optim.Adam(wrapper.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    grid, history = torch.cartesian_prod(*[torch.linspace(0, 1, 65)] * 2), {}
    for step in range(1, args.steps + 1):
        optimizer.zero_grad()
        residual(wrapper, torch.rand(128, 2)).square().mean().backward()
        optimizer.step()
        schedule.step()
        if dist.get_rank() == 0 and (step % 100 == 0 or step == args.steps):
            with input_grad_mode(wrapper) as model:  # no collective, so the other ranks need not come along
                history[step] = residual(model, grid).square().mean().sqrt().item()
                error = model(grid) - exact(grid)
            print(f"Step {step}: validation residual {history[step]:.2e}")

    if dist.get_rank() == 0:
        args.out.mkdir(parents=True, exist_ok=True)
        plot(history, error.view(65, 65), args.out / "poisson.png")
        print(f"Relative L2 error: {error.norm() / exact(grid).norm():.2e}\nWrote poisson.png to {args.out}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    gc.collect()  # a reference cycle may hold the DDP wrapper, which can hang at exit if it outlives the group
    dist.barrier()
    dist.destroy_process_group()
