"""Each forward rule and its adjoint against stock torch and finite differences."""

import random

import pytest
import torch
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad.ops._forward import tape
from lightning_inputgrad.ops._forward.rules.registry import RULES
from tests.ops.cases import CASES, CONSTANTS, SAME_SHAPE, between_curves
from tests.ops.oracle import check_adjoint, check_derivatives, finite_differences, forward_only, rows

# Not reached on a CPU, or only by some versions of torch.
ELSEWHERE = {
    "cudnn_batch_norm",
    "_native_batch_norm_legit_no_training",
    "_safe_softmax",
    "_fused_rms_norm",
    "norm",
    "alias",
}


@pytest.fixture
def trainable():
    yield [constant.requires_grad_() for constant in CONSTANTS]
    for constant in CONSTANTS:
        constant.requires_grad_(False)


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    fn, x = between_curves(CASES[name]), rows()
    with forward_only():
        check_derivatives(fn, x)
        # Each higher order against differences of the one below.
        for lower in [(0, 0), (0, 1, 2)]:
            expected = finite_differences(lambda x, lower=lower: ops.partials(fn, x, [lower])[0], x)[..., 1]
            assert_close(ops.partials(fn, x, [(*lower, 1)])[0], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_adjoint(name, trainable):
    fn, x = between_curves(CASES[name]), rows().requires_grad_()
    with forward_only():
        check_adjoint(lambda: (*ops.derivatives(fn, x), *ops.partials(fn, x, [(0, 0, 1)])), x, *trainable)


def test_every_rule_has_a_case(monkeypatch):
    used, rule_of = set(), tape.rule_of
    monkeypatch.setattr(tape, "rule_of", lambda operation: used.add(operation.name) or rule_of(operation))
    with forward_only():
        for rule in CASES.values():
            ops.jacobian(between_curves(rule), rows())
    assert {name for name, rule in RULES.items() if rule.primitive or rule.composite} - used - ELSEWHERE == set()


def random_program(draw, names):
    """Values are read again after later steps, which shows a rule that overwrites what is still needed."""
    program = [(draw.choice(names), draw.randint(0, n), draw.randint(0, n)) for n in range(6)]

    def fn(x):
        values = [x.tanh()]
        for name, first, second in program:
            values.append((0.3 * SAME_SHAPE[name](values[first])).tanh() + 0.3 * values[second])
        return values[-1] * values[3]

    return fn


@pytest.mark.parametrize("seed", range(25))
def test_random_program(seed, trainable):
    draw = random.Random(seed)
    fn, x, dims = random_program(draw, list(SAME_SHAPE)), rows().requires_grad_(), draw.choice([None, [1], [2, 0]])
    with forward_only():
        check_derivatives(fn, x, dims)
        check_adjoint(lambda: ops.derivatives(fn, x, dims), x, *trainable)


@pytest.mark.parametrize(
    "fn",
    [
        torch.relu,
        torch.abs,
        torch.nn.functional.elu,
        torch.nn.functional.logsigmoid,
        torch.nn.functional.leaky_relu,
        lambda h: h.clamp(0, 1),
        lambda h: h.clamp(torch.zeros(3, dtype=h.dtype), torch.ones(3, dtype=h.dtype)),
        lambda h: torch.maximum(h, 2 * h),
        lambda h: h.amax(1, keepdim=True),
        lambda h: h.softmax(1),
        lambda h: torch.logaddexp(h, 2 * h),
    ],
)
def test_kinks_and_ties_are_as_in_autograd(fn):
    def curved(x):
        return fn(x + x**3).exp()

    x = torch.zeros_like(rows())
    few = ops.derivatives(curved, x[:2])
    with forward_only():
        assert_close([part[:2] for part in ops.derivatives(curved, x)], list(few))
