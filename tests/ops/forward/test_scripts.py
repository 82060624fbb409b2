"""Calls in a loop follow the script of an earlier one, and still see whatever has changed since."""

import pytest
import torch
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad.ops._forward import tape
from tests.ops.oracle import ROWS, forward_only, mlp, on_engines, rows, stock_laplacian, with_gradients

pytestmark = on_engines("tape", "kernel")


@pytest.fixture
def recordings(monkeypatch):
    found = []
    record = tape.record
    monkeypatch.setattr(tape, "record", lambda *args: found.append(1) or record(*args))
    return found


def assigned(h, step):
    result = torch.full((ROWS, 3), float(step), dtype=torch.float64)
    result[:, 1] = h[:, 0].sin()
    return result * h


# A function of the hidden state and the step's number, and how often it may be recorded in eight steps.
CHANGING = {
    "nothing": (lambda h, step: h.sin(), 1),
    "a factor": (lambda h, step: ((1 + step / 7) * h).sin() + step, 1),
    "a tensor": (lambda h, step: (h * rows(seed=step)).sin(), 1),
    "an exponent": (lambda h, step: h ** (2 + step % 2), 2),
    "a branch": (lambda h, step: h.sin() if step % 2 else h.exp(), 2),
    "a column": (lambda h, step: h[:, step % 3, None] * h, 3),
    "a list of columns": (lambda h, step: h[:, [step % 2, 2]].exp(), 8),
    "a tensor of columns": (lambda h, step: h.index_select(1, torch.tensor([step % 3, 1])).exp(), 8),
    "a mask": (lambda h, step: torch.where(rows(seed=step) > 0, h.sin(), h.exp()), 1),
    "a bound": (lambda h, step: h.clamp(max=step / 10).exp(), 8),
    "what is assigned into": (assigned, 1),
    "a sign of zero": (lambda h, step: h * torch.tensor(0.0 if step % 2 else -0.0).reciprocal().sign() * h, 1),
    "a norm": (lambda h, step: torch.nn.functional.layer_norm(h, [3], rows(1, seed=step)[0]), 1),
}


@pytest.mark.parametrize("name", CHANGING)
def test_what_changes_between_calls(name, recordings):
    change, most_recordings = CHANGING[name]
    net = mlp()
    for step in range(8):

        def fn(x, step=step):
            return change(net(x), step)

        expected = with_gradients(stock_laplacian(fn, rows()), net)
        with forward_only():
            got = with_gradients(ops.laplacian(fn, rows()), net)
        assert_close(got[0], expected[0])
        if name != "a norm":  # stock torch has the wrong third derivative of it
            assert_close(got[1], expected[1])
        torch.nn.init.normal_(net[0].weight)
    assert len(recordings) <= most_recordings


@pytest.mark.parametrize(
    "last",
    [torch.sin, lambda h: h.view(len(h), -1).exp(), lambda h: (h / len(h)).exp(), lambda h: h[:, len(h) % 3].exp()],
)
def test_another_number_of_points_in_each_call(last):
    net = mlp()

    def fn(x):
        return last(net(x)).reshape(len(x), -1)

    for count in (60, 90, 75, 61, 89, 120, 45, 75):
        assert_close(ops.laplacian(fn, rows(count)), stock_laplacian(fn, rows(count)))


def test_sizes_between_two_known_ones_need_no_recording(recordings):
    net = mlp()
    for count in (60, 90, 75, 61, 89):
        assert_close(ops.laplacian(net, rows(count)), stock_laplacian(net, rows(count)))
    assert len(recordings) == 2


def test_a_layer_that_is_frozen_later_gets_no_gradient():
    net = mlp()
    for is_frozen in (False, False, True, False):
        net.zero_grad()
        net[0].requires_grad_(not is_frozen)
        ops.laplacian(net, rows()).sum().backward()
        assert (net[0].weight.grad is None) == is_frozen
