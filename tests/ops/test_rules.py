"""Each forward rule against stock torch and finite differences."""

import random

import pytest
import torch
import torch.nn.functional as F

from lightning_inputgrad.ops._forward.rules import RULES
from lightning_inputgrad.ops._forward.tape import Tape
from tests.ops.oracle import ROWS, check_derivatives, fallbacks, rows

MATRIX, VECTOR, PER_ROW = rows(3, 4, seed=2), rows(1, 3, seed=3)[0], rows(seed=4)


def positive(h):
    return h.square() + 0.5


# These keep the shape (N, 3), so that they can be chained.
SAME_SHAPE = {
    **{name: getattr(torch, name) for name in ("tanh", "sin", "cos", "sinh", "cosh", "exp", "erf", "sigmoid", "neg")},
    **{name: getattr(F, name) for name in ("silu", "gelu", "softplus")},
    **{name: lambda h, name=name: getattr(torch, name)(positive(h)) for name in ("log", "sqrt", "rsqrt", "reciprocal")},
    "gelu tanh": lambda h: F.gelu(h, approximate="tanh"),
    "softplus beta": lambda h: F.softplus(h, beta=3),
    "add": lambda h: torch.add(h, h.sin(), alpha=2) + 1 + torch.add(VECTOR, h, alpha=3),
    "sub": lambda h: (1 - h) - h.cos() - VECTOR + (PER_ROW - h),
    "mul": lambda h: 2 * h * h.sin() * VECTOR * PER_ROW,
    "same operand twice": lambda h: h * h + (h + h),
    "broadcast": lambda h: h[:, :1] * h + h[:, 1:2] + (h[:, 2:] + VECTOR) + h[:, :1] * PER_ROW,
    "div": lambda h: h / 3 + h / positive(h) + VECTOR / positive(h) + h / positive(PER_ROW),
    "pow": lambda h: h**0 + h**1 + h**3 + positive(h) ** -1.5 + 2**h,
    "in place": lambda h: h.clone().mul_(2).add_(h).tanh_(),
    "layer norm": lambda h: F.layer_norm(h, [3], VECTOR, VECTOR.flip(0), eps=0.1),
    "index": lambda h: h[:, [2, 0, 0]],
    "cat": lambda h: torch.cat([h[:, 1:], PER_ROW[:, :1]], 1),
    "stack": lambda h: torch.stack([h[:, 0] * h[:, 1], h[..., -1], torch.ones_like(h[:, 0])], -1),
    "expand": lambda h: h[:, :1].expand(-1, 3) * h,
}
OTHERS = {
    "relu": F.relu,
    "leaky relu": lambda h: F.leaky_relu(h, 0.2),
    "abs": torch.abs,
    "softplus threshold": lambda h: F.softplus(h, threshold=0.5),
    "mm": lambda h: h @ MATRIX,
    "mv": lambda h: (h @ VECTOR)[:, None],
    "linear": lambda h: F.linear(h, MATRIX.T, MATRIX[0]),
    "addmm": lambda h: torch.addmm(h, h, MATRIX[:, :3], beta=2, alpha=3),
    "linear on tokens": lambda h: F.linear(h[:, :, None] * VECTOR, MATRIX.T, MATRIX[0]).tanh().flatten(1),
    "matmul on tokens": lambda h: ((h[:, :, None] * VECTOR) @ MATRIX).sum(1),
    "sum": lambda h: h.sum(1, keepdim=True),
    "mean": lambda h: (h[:, None] * h[:, :, None]).mean((1, 2)).unsqueeze(1),
    "prod": lambda h: h.prod(1, keepdim=True) + h.prod(-1)[:, None],
    "norm": lambda h: torch.linalg.vector_norm(h, dim=1, keepdim=True),
    "var": lambda h: h.var(1, keepdim=True) + h.std(1, correction=0)[:, None],
    "slice": lambda h: h[:, ::2][:][...],
    "split": lambda h: h.split(2, 1)[0] * h.split([2, 1], 1)[1],
    "unbind": lambda h: torch.stack(h.unbind(1)[::-1], 1),
    "squeeze": lambda h: h[:, None, :, None].squeeze(1).squeeze(),
    "transpose": lambda h: (h[:, :, None] * MATRIX).transpose(1, 2).reshape(len(h), -1),
    "row count": lambda h: h / len(h) + torch.arange(len(h))[:, None] * h,
}
CASES = SAME_SHAPE | OTHERS


def between_curves(rule):
    """The rule must handle incoming second derivatives, and pass on right first ones."""
    return lambda x: rule((x @ MATRIX[:, :3]).sin() + 0.1 * x).sin()


@pytest.mark.parametrize("name", CASES)
def test_rule(name, caplog):
    with fallbacks(caplog) as reasons:
        check_derivatives(between_curves(CASES[name]), rows())
    assert reasons == []


def test_every_rule_has_a_case():
    used = {step.rule for rule in CASES.values() for step in Tape(between_curves(rule), rows(), True).steps}
    assert [name for name, rule in RULES.items() if rule not in used] == []


@pytest.mark.parametrize("seed", range(25))
def test_random_program(seed, caplog):
    """Values are read again after later steps, which shows a rule that overwrites what is still needed."""
    draw = random.Random(seed)
    program = [(draw.choice(list(SAME_SHAPE)), draw.randint(0, n), draw.randint(0, n)) for n in range(6)]

    def fn(x):
        values = [x.tanh()]
        for name, first, second in program:
            values.append((0.3 * SAME_SHAPE[name](values[first])).tanh() + 0.3 * values[second])
        return values[-1] * values[3]

    with fallbacks(caplog) as reasons:
        check_derivatives(fn, rows(ROWS), draw.choice([None, [1], [2, 0]]))
    assert reasons == []
