"""Derivatives from stock torch, by another route than the operators take."""

import logging
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad._utils.graph import nodes_behind

# Enough for the operators to choose forward propagation, under the limit that conftest.py sets.
ROWS = 60
# Set by conftest.py for each test.
engine = "tape"
COUNTS = pytest.mark.parametrize("count", [4, ROWS])


def rows(count=ROWS, columns=3, seed=1):
    return torch.randn(count, columns, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def finite_differences(fn, x, step=1e-6):
    """The derivative of ``fn(x)`` by each column of ``x``, on a new last axis."""
    shifts = step * torch.eye(x.shape[1], dtype=x.dtype)
    return torch.stack([(fn(x + shift) - fn(x - shift)).detach() / (2 * step) for shift in shifts], -1)


def stock_jacobian(fn, x):
    x = x.detach().requires_grad_(True)
    columns = fn(x).unbind(1)
    return torch.stack([torch.autograd.grad(column.sum(), x, retain_graph=True)[0] for column in columns], 1)


def stock_hessian(fn, x):
    # Differences of first derivatives, which torch has for every kernel and gets right.
    return finite_differences(lambda x: stock_jacobian(fn, x), x)


def stock_partial(fn, x, index):
    """By nested ``autograd.grad``, with a graph."""
    x = x if x.requires_grad else x.detach().requires_grad_(True)
    columns = fn(x).unbind(1)
    for dim in index:
        columns = [_slope(column, x)[:, dim] for column in columns]
    return torch.stack(columns, 1)


def _slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True, materialize_grads=True)[0] if y.requires_grad else 0 * x


def stock_laplacian(fn, x):
    return sum(stock_partial(fn, x, (dim, dim)) for dim in range(x.shape[1]))


def check_derivatives(fn, x, dims=None):
    got = ops.derivatives(fn, x, dims)
    diagonal = stock_hessian(fn, x).diagonal(dim1=2, dim2=3)
    assert_close(got.value, fn(x))
    assert_close(got.jacobian, stock_jacobian(fn, x))
    assert_close(got.laplacian, diagonal[..., dims or slice(None)].sum(-1), rtol=1e-5, atol=1e-6)
    assert_close(ops.laplacian(fn, x, dims), got.laplacian)


def check_adjoint(results, *leaves, step=1e-6):
    """The gradient of a random mix of ``results()`` against finite differences, along a random line for each leaf."""
    weights = [torch.randn_like(result) for result in results()]

    def loss():
        return sum((weight * result).sum() for weight, result in zip(weights, results(), strict=True))

    for leaf, gradient in zip(leaves, torch.autograd.grad(loss(), leaves, materialize_grads=True), strict=True):
        line, start, ends = torch.randn_like(leaf), leaf.detach().clone(), []
        for shift in (step, -step):
            leaf.data.copy_(start + shift * line)
            ends.append(loss().detach())
        leaf.data.copy_(start)
        assert_close((gradient * line).sum(), (ends[0] - ends[1]) / (2 * step), rtol=2e-5, atol=2e-5)


@contextmanager
def fallbacks(start="Using autograd"):
    """Yields a list that afterwards holds the reasons for which calls took autograd."""
    reasons, handler, log = [], logging.Handler(), logging.getLogger("lightning_inputgrad.ops")
    handler.emit, level = lambda record: reasons.append(record.getMessage()), log.level
    handler.addFilter(lambda record: record.getMessage().startswith(start))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        yield reasons
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@contextmanager
def forward_only():
    """Each call in the block must take the forward path, unless the shipped thresholds decide."""
    with fallbacks() as reasons:
        yield
    assert reasons == [] or engine == "shipped"


@contextmanager
def kernel_only():
    with fallbacks(("Using autograd", "Not using the kernel")) as reasons:
        yield
    assert reasons == []


def on_engines(*names):
    return pytest.mark.parametrize("engine", names or ("tape", "kernel", "shipped"), indirect=True)


def d(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def mlp(outputs=3, inputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs)).double()


def with_gradients(result, net):
    return result, torch.autograd.grad(result.square().mean(), list(net.parameters()), materialize_grads=True)


def derivatives_from(y, leaves, count):
    """Each is by all leaves, of a nonlinear function of the ones before."""
    found = [y]
    for _ in range(count):
        total = sum(part.sin().sum() for part in found[-len(leaves) :])
        found += torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)
    return found


def has_node(result, name):
    return any(type(node).__name__ == name for node in nodes_behind(result))
