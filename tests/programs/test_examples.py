"""Each example in a tiny form."""

import gc
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from examples import burgers_pinn, helium, kdv_soliton
from lightning_inputgrad import ops
from lightning_inputgrad.ops._forward.kernel import library
from tests.ops.oracle import kernel_only
from tests.support.commands import ROOT, run_python, run_script
from tests.support.ranks import on_ranks

EXAMPLES = ROOT / "examples"


def figures(name, *arguments, picture, ranks=2):
    """The numbers that an example prints, by label."""
    output = run_script(EXAMPLES / f"{name}.py", *arguments, "--out", "out", ranks=ranks)
    assert min(path.stat().st_size for path in Path("out").glob(picture)) > 10_000
    assert "find_unused_parameters" not in output
    return {label: float(value) for label, value in re.findall(r"^(.+): (-?\d[\d.e+-]*)$", output, re.MULTILINE)}


def relative_error(exact):
    return np.linalg.norm(np.load("out/solution.npz")["u"] - exact) / np.linalg.norm(exact)


def test_burgers():
    printed = figures("burgers_pinn", "--tiny", picture="plots/residual_map-test*.png")
    assert [np.load("out/solution.npz")[name].shape for name in "xtu"] == [(256,), (100,), (256, 100)]
    assert printed["Relative L2 error"] == pytest.approx(relative_error(burgers_pinn.exact_solution()), rel=1e-2)
    assert printed["Relative L2 error"] < 0.4  # the initial values alone give 0.59


def test_kdv():
    printed = figures("kdv_soliton", "--epochs=2", "--iterations=100", picture="solution.png")
    saved = np.load("out/solution.npz")
    error = relative_error(0.5 / np.cosh((saved["x"][:, None] - saved["t"]) / 2) ** 2)
    assert printed["Relative L2 error"] == pytest.approx(error, rel=1e-2)
    assert error < 0.03


def test_helium_gets_below_hartree_fock_but_not_below_the_exact_energy():
    printed = figures("helium", "--steps=100", "--walkers=512", picture="energy.png")
    margin = 3 * printed["Error bar"]
    assert helium.EXACT - margin < printed["Energy"] < helium.HARTREE_FOCK - margin


def test_local_energy_of_two_independent_electrons():
    walkers = torch.randn(5, 2, 3, dtype=torch.float64)
    energies = helium.local_energy(lambda walkers: -2 * walkers.norm(dim=2).sum(1), walkers)
    torch.testing.assert_close(energies, -4 + 1 / helium.distances(walkers)[1][:, 0])


def test_exact_solution_solves_burgers_equation(monkeypatch):
    assert burgers_pinn.exact_solution()[:, 0] == pytest.approx(-np.sin(np.pi * burgers_pinn.X))
    step = 1e-5
    for x, t in [(-0.6, 0.2), (0.004, 0.5), (0.9, 0.99)]:
        monkeypatch.setattr(burgers_pinn, "X", x + step * np.arange(-1, 2))
        monkeypatch.setattr(burgers_pinn, "T", t + step * np.arange(-1, 2))
        (_, left, _), (before, u, after), (_, right, _) = burgers_pinn.exact_solution()
        transport = (after - before + u * (right - left)) / (2 * step)
        assert transport == pytest.approx(burgers_pinn.NU * (left - 2 * u + right) / step**2, rel=1e-4, abs=1e-4)


def test_force_error_is_the_same_on_two_and_three_ranks():
    command = ["force_field", "--data.training_clusters=64", "--data.unseen_clusters=7"]
    two = figures(*command, "--trainer.max_epochs=25", picture="plots/forces-test*.png")
    assert two["Force error"] < 0.6
    three = figures(
        *command, "--checkpoint=out/final.ckpt", "--trainer.devices=3", picture="plots/forces-test*.png", ranks=3
    )
    assert three == pytest.approx(two, rel=1e-4)


def test_attack_lowers_the_accuracy():
    printed = figures("robustness", "--epochs=2", picture="robustness.png", ranks=1)
    accuracies = [value for label, value in printed.items() if label.startswith("Accuracy")]
    assert accuracies == sorted(accuracies, reverse=True)
    assert accuracies[0] > 0.7
    assert accuracies[-1] < 0.1


def test_plain_ddp():
    printed = figures("plain_ddp", "--steps=120", picture="poisson.png")
    assert printed["Relative L2 error"] < 0.1


def wrappers_alive_when_the_group_ends(rank):
    destroy, counts = dist.destroy_process_group, []

    def count_and_destroy():
        counts.append(sum(type(item) is DistributedDataParallel for item in gc.get_objects()))
        destroy()

    dist.destroy_process_group, sys.argv[1:] = count_and_destroy, ["--steps=2"]
    runpy.run_path(str(EXAMPLES / "plain_ddp.py"), run_name="__main__")
    return counts


def test_plain_ddp_frees_its_wrapper_before_the_group():
    """The other order hangs at exit, but too seldom for a run to show it."""
    assert on_ranks(wrappers_alive_when_the_group_ends, 2) == [[0], [0]]


def test_split_model():
    codes, output = run_python([EXAMPLES / "split_model.py", "--steps=200", "--out", "out"])
    assert codes == [0], output
    assert float(re.search(r"Relative error of the input gradient: (.*)", output)[1]) < 0.3


@pytest.mark.parametrize("make", [burgers_pinn.BurgersPINN, lambda: kdv_soliton.KdV(1)])
def test_the_networks_are_sound_and_suit_the_kernel(make):
    if library.load(torch.float32) is None:
        pytest.skip("not run: needs a C++ compiler")
    model, points = make(), torch.rand(500, 2)
    assert ops.check(model, points, ["t", "xxx"], "xt") == []
    for _ in range(2):
        ops.partials(model, points, ["t", "xx"], "xt")
    with kernel_only():
        ops.partials(model, points, ["t", "xx"], "xt")
