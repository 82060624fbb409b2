"""``ops.explain`` says what a loop of calls then does."""

import inspect

import pytest
import torch
from torch import nn

from lightning_inputgrad import ops
from lightning_inputgrad.ops._forward.kernel import library
from tests.ops.oracle import on_engines
from tests.ops.test_choice import LogGamma, engines_of, network

pytestmark = on_engines("shipped")


@pytest.mark.parametrize(
    ("net", "expected", "reason"),
    [
        (lambda: network(2, 32), "kernel", "No engine is quicker"),
        (lambda: network(2, 32, activation=lambda: nn.LayerNorm(32)), "kernel", "No engine is quicker"),
        (lambda: network(2, 32, activation=LogGamma), "replay", "`lgamma`"),
        (lambda: network(2, 512), "replay", "so wide"),
        (lambda: network(2, 32, activation=lambda: nn.Softmax(0)).eval(), None, "depend on each other"),
        (lambda: network(2, 32).bfloat16(), "autograd", "half precision"),
    ],
)
def test_it_names_the_engine_that_the_loop_takes(net, expected, reason):
    if library.load(torch.float32) is None:
        pytest.skip("not run: needs a C++ compiler")
    net = net()
    x = torch.rand(1000, 2, dtype=net[0].weight.dtype)
    if expected is None:
        with pytest.raises(ValueError, match=reason):
            ops.explain(net, x)
        return
    found = ops.explain(net, x)
    assert found.engine == expected
    assert reason in found.reason
    assert found.reason in str(found)
    assert engines_of(lambda: ops.laplacian(net, x), 12)[-1] == expected[0]


def test_it_names_the_line():
    def fn(x):
        return x.cummax(1).values

    line = inspect.getsourcelines(fn)[1] + 1
    assert f"line {line} of {__file__}" in ops.explain(fn, torch.rand(1000, 2)).reason


def test_it_leaves_no_trace():
    def calls(explains):
        torch.manual_seed(0)
        net = network(2, 32, activation=lambda: nn.Sequential(nn.Tanh(), nn.Dropout(0.1)))
        x = torch.rand(300, 2)
        if explains:
            ops.explain(net, x)
        results = []
        return engines_of(lambda: results.append(ops.laplacian(net, x).tolist()), 4), results

    assert calls(explains=True) == calls(explains=False)
