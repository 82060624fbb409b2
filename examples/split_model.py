"""One model in two processes: the client has the inputs and the first layer, the server the rest and the targets.

They train it together, and then the client gets the gradient of the server's output with respect to its own inputs.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor, nn

from lightning_inputgrad import input_grad_mode, remote

CLIENT, SERVER = 0, 1


def target(x: Tensor) -> Tensor:
    return torch.sin(3 * x)


def training_inputs() -> Tensor:
    return torch.linspace(-1.1, 1.1, 128)[:, None]


def client(steps: int, out: Path) -> None:
    front = nn.Sequential(nn.Linear(1, 32), nn.Tanh())
    optimizer = torch.optim.Adam(front.parameters(), lr=5e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        remote.send(front(training_inputs()), SERVER).backward()  # waits for the server's backward pass
        optimizer.step()

    x = torch.linspace(-1, 1, 200)[:, None].requires_grad_()
    with input_grad_mode(front):
        remote.send(front(x), SERVER).backward()
    exact = 3 * torch.cos(3 * x.detach())
    out.mkdir(parents=True, exist_ok=True)
    plot(x.detach(), x.grad, exact, out / "slope.png")
    print(f"Relative error of the input gradient: {(x.grad - exact).norm() / exact.norm():.2e}")
    print(f"Wrote slope.png to {out}")


def server(steps: int) -> None:
    back = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(back.parameters(), lr=5e-3)
    targets = target(training_inputs())
    for _ in range(steps):
        optimizer.zero_grad()
        (back(remote.recv(CLIENT)) - targets).square().mean().backward()  # also sends the gradient to the client
        optimizer.step()

    with input_grad_mode(back):
        back(remote.recv(CLIENT)).sum().backward()


def plot(x: Tensor, slope: Tensor, exact: Tensor, path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(x, exact, color="0.7", linewidth=4, label="exact")
    axes.plot(x, slope, "--", color="C3", label="through both processes")
    axes.set(title="Input gradient of a split model of sin(3x)", xlabel="x")
    axes.legend(loc="lower center")
    figure.savefig(path, dpi=100)


def run(rank: int, meeting_file: str, args: argparse.Namespace) -> None:
    dist.init_process_group("gloo", init_method=meeting_file, rank=rank, world_size=2)
    torch.manual_seed(rank)
    torch.set_num_threads(1)
    if rank == CLIENT:
        client(args.steps, args.out)
    else:
        server(args.steps)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--out", type=Path, default=Path("outputs/split_model"))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (Path(folder, "meeting").as_uri(), parser.parse_args()), nprocs=2)
