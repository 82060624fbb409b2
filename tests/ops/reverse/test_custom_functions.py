"""Compiled code and custom autograd functions: the right second derivative or an error, never a silent zero."""

import numpy as np
import pytest
import torch
from torch.autograd.function import once_differentiable
from torch.testing import assert_close

from lightning_inputgrad import ops
from tests.ops.oracle import ROWS, rows


def sine_with(backward):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

    Sine.backward = staticmethod(backward)
    return Sine.apply


def in_torch(ctx, gradient):
    return gradient * ctx.saved_tensors[0].cos()


def in_numpy(ctx, gradient):
    return torch.from_numpy(gradient.detach().numpy() * np.cos(ctx.saved_tensors[0].detach().numpy()))


def compiled_sine(x):
    return torch.compile(lambda x: 2 * (x / 2).sin() * (x / 2).cos(), backend="aot_eager")(x)


OPAQUE = {"once": sine_with(once_differentiable(in_torch)), "numpy": sine_with(in_numpy)}


@pytest.mark.parametrize("sine", [*OPAQUE.values(), compiled_sine], ids=[*OPAQUE, "compiled"])
def test_grad_gives_the_first_derivative_and_refuses_the_second(sine):
    x, t = rows(5).requires_grad_(), rows(5).requires_grad_()
    slope = ops.grad(sine(x + t) + x * t, x)
    assert_close(slope, (x + t).cos() + t)
    for variable in (x, t):
        with pytest.raises(RuntimeError, match="no second derivative through"):
            ops.grad(slope, variable)


@pytest.mark.parametrize("count", [5, ROWS])
@pytest.mark.parametrize("sine", OPAQUE.values(), ids=OPAQUE)
def test_operators_give_the_first_derivative_and_refuse_the_second(sine, count):
    x = rows(count)
    assert_close(ops.divergence(sine, x), x.cos().sum(1))
    for operator in (ops.laplacian, ops.hessian, ops.derivatives):
        with pytest.raises(RuntimeError, match="no second derivative through SineBackward"):
            operator(lambda x: sine(x) + x**2, x)


@pytest.mark.parametrize("count", [5, ROWS])
def test_a_recorded_backward_has_higher_derivatives(count):
    x, sine = rows(count), sine_with(in_torch)
    assert_close(ops.laplacian(sine, x), -x.sin())
    assert_close(ops.laplacian(lambda x: ops.laplacian(sine, x), x), x.sin())


def test_a_linear_backward_has_derivative_zero():
    x, straight_through = rows(5), sine_with(lambda ctx, gradient: -gradient)
    assert_close(ops.laplacian(straight_through, x), torch.zeros_like(x))


def test_an_unused_output_is_no_reason_to_refuse():
    class Pair(torch.nn.Module):
        def forward(self, x):
            return x.sin(), x.cos()

    x, pair = rows(5), Pair()
    pair.register_full_backward_hook(lambda *_: None)  # runs both outputs through one custom function
    assert_close(ops.laplacian(lambda x: pair(x)[0], x), -x.sin())


@pytest.mark.parametrize("count", [5, ROWS])
def test_compiled_caller(count):
    x = rows(count)
    assert_close(torch.compile(lambda x: 2 * ops.laplacian(torch.sin, x), backend="aot_eager")(x), -2 * x.sin())


@pytest.mark.parametrize("count", [5, ROWS])
def test_compiled_function_is_suspended_or_refused(count):
    x = rows(count)
    try:
        assert_close(ops.laplacian(compiled_sine, x), -x.sin())
    except RuntimeError as error:  # an older torch cannot suspend its compiler
        if torch.__version__ >= "2.6" or "without `torch.compile`" not in str(error):
            raise


def test_compiled_function_is_suspended_inside_a_compiled_caller():
    if torch.__version__ < "2.6":
        pytest.skip("this torch cannot suspend its compiler")
    x = rows(5)
    caller = torch.compile(lambda x: 2 * ops.laplacian(compiled_sine, x), backend="aot_eager")
    assert_close(caller(x), -2 * x.sin())
