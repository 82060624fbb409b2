"""Derivatives from stock torch, by another route than the operators take."""

import logging
from contextlib import contextmanager

import torch
from torch.testing import assert_close

from lightning_inputgrad import ops

# Enough for the operators to choose forward propagation, under the limit that conftest.py sets.
ROWS = 600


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


def check_derivatives(fn, x, dims=None):
    got = ops.derivatives(fn, x, dims)
    diagonal = stock_hessian(fn, x).diagonal(dim1=2, dim2=3)
    assert_close(got.value, fn(x))
    assert_close(got.jacobian, stock_jacobian(fn, x))
    assert_close(got.laplacian, diagonal[..., dims or slice(None)].sum(-1), rtol=1e-5, atol=1e-6)
    assert_close(ops.laplacian(fn, x, dims), got.laplacian)


@contextmanager
def fallbacks(caplog):
    """Yields a list that afterwards holds the reasons for which calls took autograd."""
    reasons = []
    with caplog.at_level(logging.DEBUG, "lightning_inputgrad.ops"):
        yield reasons
    reasons += caplog.messages
