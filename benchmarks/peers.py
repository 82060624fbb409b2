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
from measuring import interleaved, print_table, ratio, start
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


def jax_step(problem: Problem, net: nn.Sequential, x: Tensor, with_folx: bool) -> Callable[[], object]:
    """The same work under ``jax.jit``: by folx's forward Laplacian, or by nested ``jvp``."""
    import folx
    import jax
    import jax.numpy as jnp

    def at(layers: list, point: Any) -> Any:
        def u(h: Any) -> Any:
            for weight, bias in layers[:-1]:
                h = jnp.tanh(h @ weight + bias)
            return h @ layers[-1][0] + layers[-1][1]

        def along(function: Callable, direction: Any) -> Callable:
            return lambda h: jax.jvp(function, (h,), (direction,))[1]

        if with_folx:
            return folx.forward_laplacian(u)(point).laplacian
        unit = jnp.eye(len(point))
        if problem.ours is not burgers:
            return jax.vmap(lambda direction: along(along(u, direction), direction)(point))(unit).sum(0)
        (value, u_x), (_, u_xx) = jax.jvp(lambda h: jax.jvp(u, (h,), (unit[0],)), (point,), (unit[0],))
        return along(u, unit[1])(point) + value * u_x - 0.01 * u_xx

    layers = [
        (jnp.array(layer.weight.detach().T.numpy()), jnp.array(layer.bias.detach().numpy())) for layer in net[::2]
    ]
    residual, points = jax.jit(jax.vmap(at, (None, 0))), jnp.array(x.numpy())
    np.testing.assert_allclose(residual(layers, points), problem.ours(net, x).detach(), rtol=1e-3, atol=1e-5)
    trains = net[0].weight.requires_grad
    run = jax.jit(jax.grad(lambda *args: jnp.square(residual(*args)).mean())) if trains else residual
    return lambda: jax.block_until_ready(run(layers, points))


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
    runs: dict[str, Callable[[], object]] = {
        name: partial(step, residual, net, x) for name, residual in residuals.items()
    }
    if find_spec("jax") and find_spec("folx"):
        runs["JAX, `jvp`"] = jax_step(problem, net, x, with_folx=False)
        if not is_burgers:  # folx sums over all inputs
            runs["JAX, folx"] = jax_step(problem, net, x, with_folx=True)
    return runs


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


if __name__ == "__main__":
    main()
