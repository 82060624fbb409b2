"""A real library, with its own tensor subclass, Trainer and padded samplers, equals one process on two ranks."""

import os
from importlib.util import find_spec

import pytest
import torch
from torch.testing import assert_close

from lightning_inputgrad import InputGradCallback
from tests.support.models import GEOMETRIC_IMPORTS, QUIET, weights
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.skipif(not (find_spec("pina") and GEOMETRIC_IMPORTS), reason="needs `pina-mathlab`")


def _solved(rank):
    from pina import Condition, LabelTensor, Trainer
    from pina.domain import CartesianDomain
    from pina.equation import Equation
    from pina.model import FeedForward
    from pina.operator import grad
    from pina.optim import TorchOptimizer
    from pina.problem import SpatialProblem
    from pina.solver import PhysicsInformedSingleModelSolver

    class Slope(SpatialProblem):
        output_variables = ["u"]
        spatial_domain = CartesianDomain({"x": [0, 1]})
        conditions = {
            "inside": Condition(
                input=LabelTensor(torch.linspace(0, 1, 25)[:, None], ["x"]),
                equation=Equation(lambda x, u: grad(u, x) - x.tensor.cos()),
            )
        }

    torch.manual_seed(0)
    optimizer = TorchOptimizer(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
    solver = PhysicsInformedSingleModelSolver(Slope(), FeedForward(1, 1, 4, 1), optimizer=optimizer)
    ranks = int(os.environ["TEST_RANKS"])
    options = {"accelerator": "cpu", "devices": ranks, "strategy": "ddp" if ranks > 1 else "auto", **QUIET}
    sizes = {"batch_size": 8 // ranks, "train_size": 0.64, "test_size": 0.36, "shuffle": False}
    lightning = Trainer(solver, max_epochs=1, callbacks=[InputGradCallback()], **sizes, **options)
    lightning.train()
    assert len(lightning.data_module.split_idxs["inside"]["test"]) % 2
    (result,) = lightning.test(verbose=False)
    return weights(solver), result


def test_lbfgs_and_an_odd_number_of_test_points():
    assert_close(on_ranks(_solved, 2), on_ranks(_solved, 1) * 2, rtol=1e-3, atol=1e-5)
