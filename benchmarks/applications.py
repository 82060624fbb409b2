"""``ops`` on residuals and models as people write them, against the same code on nested autograd."""

import argparse
import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from measuring import interleaved, peak_mib, print_table, ratio, start
from models import DeepOnet, SignedDistance, WaveFunction
from problems import Residual, Size, nested_laplacian, step
from residuals import EQUATIONS, Equation, d
from torch import Tensor, nn

from lightning_inputgrad import ops

NETWORK = Size(0, 64, 4, 4096)


def speedups(rounds: int, net: nn.Module, x: Tensor, *residuals: Residual) -> list[str]:
    """Of each later residual over the first, after checking that they agree."""
    expected = residuals[0](net, x).detach()
    for residual in residuals[1:]:
        torch.testing.assert_close(residual(net, x), expected, rtol=1e-2, atol=1e-3 * expected.abs().max().item())
    baseline, *others = interleaved(
        {residual: partial(step, residual, net, x) for residual in residuals}, rounds
    ).values()
    return [f"{ratio(baseline, seconds):.2f}x" for seconds in others]


def residual_of(equation: Equation, fused: bool | None, net: nn.Module, x: Tensor) -> Tensor:
    """With ``taylor``, unless ``fused`` is ``None``."""

    def fields(*columns: Tensor) -> tuple[Tensor, ...]:
        return net(torch.cat(columns, 1)).split(1, 1)

    columns = tuple(column.clone().requires_grad_() for column in x.split(1, 1))
    if fused is None:
        outputs = fields(*columns)
    else:
        outputs = ops.taylor(fields, columns, equation.wanted, equation.names, fused=fused)
    return torch.cat(equation.residuals(*outputs, *columns), 1)


def kovasznay(call: Callable[..., Tensor], net: nn.Module, x: Tensor) -> Tensor:
    from deepxde import grad

    x = x.detach().requires_grad_()
    u = call(net, x)
    residuals = [grad.jacobian(u, x, i=0, j=0) + grad.jacobian(u, x, i=1, j=1)]
    for i in range(2):
        transport = sum(u[:, j : j + 1] * grad.jacobian(u, x, i=i, j=j) for j in range(2))
        friction = sum(grad.hessian(u, x, component=i, i=j, j=j) for j in range(2))
        residuals.append(transport + grad.jacobian(u, x, i=2, j=i) - friction / 20)
    grad.clear()
    return torch.cat(residuals, 1)


def compare_equations(rounds: int) -> None:
    rows = []
    for name, equation in EQUATIONS.items():
        plain, ours = (partial(residual_of, equation, fused) for fused in (None, False))
        cells = []
        for trainable in (True, False):
            net, x = NETWORK._replace(inputs=len(equation.names)).build(trainable, equation.outputs)
            cells += speedups(rounds, net, x, plain, ours)
            theirs, mine = (peak_mib(partial(step, residual, net, x)) for residual in (plain, ours))
            cells.append(f"{theirs / mine:.1f}x")
        rows.append([name, *cells])
    if find_spec("deepxde"):
        calls = nn.Module.__call__, partial(ops.taylor, wanted=2)
        cells = []
        for trainable in (True, False):
            net, x = NETWORK._replace(inputs=2).build(trainable, 3)
            cells += [*speedups(rounds, net, x, *(partial(kovasznay, call) for call in calls)), ""]
        rows.append(["Kovasznay flow, with DeepXDE's operators", *cells])
    print_table(["`taylor`", "Training", "Less memory", "Evaluation", "Less memory"], rows)


def nested_kinetic_energy(net: nn.Module, r: Tensor) -> Tensor:
    r = r.detach().requires_grad_()
    slope = d(net(r), r).flatten(1)
    curvatures = (torch.autograd.grad(column.sum(), r, retain_graph=True)[0] for column in slope.unbind(1))
    return sum(curvature.flatten(1)[:, at] for at, curvature in enumerate(curvatures)) + slope.square().sum(1)


def kinetic_energy(net: nn.Module, r: Tensor, fused: bool = False) -> Tensor:
    _, slope, laplacian = ops.derivatives(net, r, point_dims=2, fused=fused)
    return laplacian + slope.square().sum((1, 2))


def diffusion(samples: Tensor, fused: bool | None, net: nn.Module, y: Tensor) -> Tensor:
    if fused is None:
        first = d(net(samples, y := y.detach().requires_grad_()), y)
        return first[..., 1] - d(first[..., 0], y)[..., 0]
    u_t, u_xx = ops.partials(lambda y: net(samples, y), y, ["t", "xx"], "xt", fused=fused)
    return u_t - u_xx


def compare_models(rounds: int) -> None:
    def with_fused(residual: Callable[..., Tensor]) -> tuple[Residual, Residual]:
        return residual, partial(residual, fused=True)

    samples = torch.randn(64, 100)
    deep_onet = [partial(diffusion, samples, fused) for fused in (None, False, True)]
    laplacians = nested_laplacian, *with_fused(ops.laplacian)
    cases = {
        "Local energy of a wave function, 6 electrons and 512 walkers": (
            WaveFunction().requires_grad_(False),
            torch.randn(512, 6, 3),
            (nested_kinetic_energy, *with_fused(kinetic_energy)),
        ),
        "Training a DeepONet on 64 functions at 256 points": (DeepOnet(), torch.rand(64, 256, 2), deep_onet),
        "Laplacian of a signed-distance field with `Softplus(beta=100)`, 4,096 points": (
            SignedDistance().requires_grad_(False),
            torch.randn(4096, 3),
            laplacians,
        ),
        "Training on that Laplacian": (SignedDistance(), torch.randn(4096, 3), laplacians),
    }
    rows = [[name, *speedups(rounds, net, x, *residuals)] for name, (net, x, residuals) in cases.items()]
    print_table(["Model", "`ops`", "Fused"], rows)


def compare_hessians(rounds: int) -> None:
    from torch_geometric.nn.models import SchNet

    def neighbours(positions: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        first, second = edges = (batch[:, None] == batch).fill_diagonal_(False).nonzero().T
        return edges, (positions[first] - positions[second]).norm(dim=1)

    def one_by_one(hessian: Callable[..., Tensor]) -> list[Tensor]:
        return [
            hessian(partial(model, part), x)
            for part, x in zip(elements.split(sizes), positions.split(sizes), strict=True)
        ]

    def together() -> list[Tensor]:
        return ops.hessian(lambda x: model(elements, x, batch), positions, batch=batch)

    model, rows = SchNet(32, 32, 3, 16, interaction_graph=neighbours).requires_grad_(False), []
    for count in (32, 320):
        sizes = torch.randint(3, 9, (count,)).tolist()
        batch = torch.repeat_interleave(torch.tensor(sizes))
        elements, positions = torch.randint(1, 9, batch.shape), 2 * torch.randn(len(batch), 3)
        loops = [
            partial(one_by_one, lambda fn, x, flag=flag: torch.autograd.functional.hessian(fn, x, vectorize=flag))
            for flag in (False, True)
        ]
        torch.testing.assert_close(together(), loops[1](), rtol=1e-3, atol=1e-3)
        *others, ours = interleaved({run: run for run in (*loops, together)}, rounds if count < 100 else 1).values()
        rows.append([str(count), *(f"{ratio(other, ours):.1f}x" for other in others), f"{peak_mib(together):.0f}"])
    print_table(["SchNet's Hessians: structures", "Over a loop", "Over a loop with `vectorize=True`", "MiB"], rows)


def time_checks(rounds: int) -> None:
    sizes = [Size(2, 64, 4, 1000), Size(2, 64, 4, 1_000_000), Size(100, 64, 4, 1000)]
    seconds = interleaved({str(size): partial(ops.check, *size.build()) for size in sizes}, 1)
    print_table(["`check`", "Seconds"], [[name, f"{times[0]:.2f}"] for name, times in seconds.items()])


def main() -> None:
    os.environ["DDE_BACKEND"] = "pytorch"
    tables = {
        "equations": compare_equations,
        "models": compare_models,
        "hessians": compare_hessians,
        "checks": time_checks,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=list(tables))
    args = start(parser, rounds=7)
    for name in args.tables:
        tables[name](args.rounds)


if __name__ == "__main__":
    main()
