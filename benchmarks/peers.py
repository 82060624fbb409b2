"""``lightning_inputgrad.ops`` beside other libraries. Run with ``make benchmark``.

DeepXDE, PINA and JAX take part if they are installed (``pip install deepxde pina-mathlab jax folx``).
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from applications import kinetic_energy, nested_kinetic_energy
from measuring import interleaved, print_table, ratio, start
from models import WaveFunction
from problems import HEADLINE, Problem, burgers, step
from torch import Tensor, nn


def functional(is_burgers: bool, net: nn.Module, x: Tensor) -> Tensor:
    second = torch.func.vmap(torch.func.hessian(net))(x)
    if not is_burgers:
        return second.diagonal(dim1=-2, dim2=-1).sum(-1)
    u, pull_back = torch.func.vjp(net, x)
    (first,) = pull_back(torch.ones_like(u))
    return first[:, 1:] + u * first[:, :1] - 0.01 * second[..., 0, 0]


def with_deepxde(is_burgers: bool, net: nn.Module, x: Tensor) -> Tensor:
    from deepxde import grad

    x = x.detach().requires_grad_(True)
    u = net(x)
    result = sum(grad.hessian(u, x, i=i, j=i) for i in range(1 if is_burgers else x.shape[1]))
    if is_burgers:
        result = grad.jacobian(u, x, j=1) + u * grad.jacobian(u, x, j=0) - 0.01 * result
    grad.clear()
    return result


def with_pina(is_burgers: bool, net: nn.Module, x: Tensor) -> Tensor:
    import pina.operator

    points = pina.LabelTensor(x.clone(), [f"x{i}" for i in range(x.shape[1])]).requires_grad_(True)
    u = net(points).as_subclass(pina.LabelTensor)
    u.labels = ["u"]
    result = pina.operator.laplacian(u, points, d=["x0"] if is_burgers else None).as_subclass(Tensor)
    if not is_burgers:
        return result
    first = pina.operator.grad(u, points).as_subclass(Tensor)
    return first[:, 1:] + u.as_subclass(Tensor) * first[:, :1] - 0.01 * result


def folx_kinetic_energy(net: WaveFunction, r: Tensor, sparsity: int) -> Callable[[], object]:
    """The same wave function in JAX. folx keeps a Jacobian sparse while each entry has at most ``sparsity`` inputs."""
    import folx
    import jax
    import jax.numpy as jnp

    def apply(layer: Any, h: Any) -> Any:
        return h @ jnp.array(layer.weight.T.numpy()) + jnp.array(layer.bias.numpy())

    def log_psi(r: Any) -> Any:
        eye, offsets = jnp.eye(len(r)), r[:, None] - r[None]
        radius = jnp.linalg.norm(r, axis=1, keepdims=True)
        distances = jnp.linalg.norm(offsets + eye[..., None], axis=2, keepdims=True) * (1 - eye[..., None])
        single, pair = jnp.concatenate([r, radius], 1), jnp.concatenate([offsets, distances], 2)
        for at, layer in enumerate(net.single_layers):
            mean = jnp.broadcast_to(single.mean(0, keepdims=True), single.shape)
            single = jnp.tanh(apply(layer, jnp.concatenate([single, mean, pair.mean(1)], 1)))
            if at < len(net.pair_layers):
                pair = jnp.tanh(apply(net.pair_layers[at], pair))
        return jnp.linalg.slogdet((apply(net.orbitals, single) + eye) * jnp.exp(-radius))[1]

    def at_one(r: Any) -> Any:
        result = folx.forward_laplacian(log_psi, sparsity)(r)
        return result.laplacian + jnp.square(result.jacobian.dense_array).sum()

    run, walkers = jax.jit(jax.vmap(at_one)), jnp.array(r.numpy())
    # The median, because float32 cancels badly near a node of the determinant.
    assert np.median(np.abs(np.array(run(walkers)) / kinetic_energy(net, r).numpy() - 1)) < 1e-3
    return lambda: jax.block_until_ready(run(walkers))


def compare_wave_functions(rounds: int) -> None:
    net, r = WaveFunction().requires_grad_(False), torch.randn(512, 6, 3)
    runs = {
        "nested": partial(nested_kinetic_energy, net, r),
        "`ops`": partial(kinetic_energy, net, r),
        "`ops`, fused": partial(kinetic_energy, net, r, fused=True),
    }
    if find_spec("jax") and find_spec("folx"):
        runs |= {"folx, dense": folx_kinetic_energy(net, r, 0), "folx, sparse": folx_kinetic_energy(net, r, 6)}
    seconds = interleaved(runs, rounds)
    baseline = seconds.pop("nested")
    speedups = [f"{ratio(baseline, figures):.2f}x" for figures in seconds.values()]
    print_table(["Evaluation", *seconds], [["Local energy of a wave function", *speedups]])


def contenders(problem: Problem, trainable: bool) -> dict[str, Callable[[], object]]:
    net, x = problem.size.build(trainable)
    is_burgers = problem.ours is burgers
    residuals = {"nested": problem.nested, "`ops`": problem.ours, "`torch.func`": partial(functional, is_burgers)}
    optional = {"DeepXDE": ("deepxde", with_deepxde), "PINA": ("pina", with_pina)}
    residuals |= {
        name: partial(residual, is_burgers) for name, (package, residual) in optional.items() if find_spec(package)
    }
    for residual in residuals.values():
        torch.testing.assert_close(residual(net, x), problem.nested(net, x))
    return {name: partial(step, residual, net, x) for name, residual in residuals.items()}


def main() -> None:
    os.environ.update(DDE_BACKEND="pytorch", JAX_PLATFORMS="cpu")
    # JAX sizes its thread pool by the cores that it may use.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    args = start(argparse.ArgumentParser(description=__doc__), rounds=5)
    for mode, trainable in {"Evaluation": False, "Training": True}.items():
        speedups = []
        for problem in HEADLINE:
            seconds = interleaved(contenders(problem, trainable), args.rounds)
            baseline = seconds.pop("nested")
            speedups.append({name: f"{ratio(baseline, figures):.2f}x" for name, figures in seconds.items()})
        rows = [
            [str(problem), *(figures.get(name, "") for name in speedups[0])]
            for problem, figures in zip(HEADLINE, speedups, strict=True)
        ]
        print_table([mode, *speedups[0]], rows)
    compare_wave_functions(args.rounds)


if __name__ == "__main__":
    main()
