"""Each rule's case on the kernel, and the poles and kinks on every engine, against nested autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import ops
from tests.ops.cases import CASES, CONSTANTS, between_curves
from tests.ops.forward.kernel.test_kernel import DTYPES, assert_near, with_gradients
from tests.ops.oracle import ROWS, kernel_only, on_engines, rows, stock_partial

# These are replayed: matrices, windows, look-ups, complex numbers, special functions, and infinite masks.
REPLAYED = (
    *("inverse", "determinant", "solve", "cumsum", "convolution", "pooling", "gather", "table", "embedding"),
    *("buckets", "phase", "complex", "lgamma", "pow of tensors", "attention"),
)
IN_KERNEL = [name for name in CASES if not any(word in name for word in REPLAYED)]
WANTED = [(), (0,), (1, 2), (0, 0, 1), (0, 1, 1, 2)]


@pytest.fixture
def constants(dtype):
    """The weights of the cases, trainable and in that dtype."""
    originals = [constant.data for constant in CONSTANTS]
    for constant in CONSTANTS:
        constant.data = constant.data.to(dtype)
    yield [constant.requires_grad_() for constant in CONSTANTS]
    for constant, original in zip(CONSTANTS, originals, strict=True):
        constant.requires_grad_(False).data = original


def all_orders(fn, x, constants):
    return with_gradients(ops.partials(fn, x, WANTED), [x, *constants])


@on_engines("kernel")
@DTYPES
@pytest.mark.parametrize("name", IN_KERNEL)
def test_to_the_fourth_order_with_the_gradients_of_the_weights(name, dtype, constants, monkeypatch):
    fn = between_curves(CASES[name])
    x = rows().to(dtype).requires_grad_()
    with monkeypatch.context() as patch:
        # Our path through autograd, since stock torch has no third derivative of some norms.
        patch.setattr("lightning_inputgrad.ops._dispatch.Call.tries_forward", lambda *_: False)
        try:
            expected = all_orders(fn, x, constants)
        except RuntimeError:
            assert dtype is torch.float32
            pytest.skip("the case has constants in float64")
    if expected[0].dtype is not dtype:
        pytest.skip("the case has constants in float64")
    for _ in range(2):  # the second call follows a script
        with kernel_only():
            got = all_orders(fn, x, constants)
        # Autograd differentiates a product by dividing it, which loses digits.
        assert_near(got, expected, dtype, roundings=50_000 if name == "prod" else 5000, least_scale=1)


AT_EDGES = {
    "sqrt": lambda h: h.abs().sqrt(),
    "norm": lambda h: h.norm(dim=1, keepdim=True),
    "log": lambda h: (h * h).log(),
    "reciprocal": lambda h: 1 / h,
    "power": lambda h: h.relu() ** 2.5,
    "abs": lambda h: h.abs() * h.exp(),
    "clamp": lambda h: h.clamp(0, 1).exp() + h.clamp(min=-1).sin(),
    "maximum": lambda h: torch.maximum(h, h.flip(1)).sin() + h.amax(1, keepdim=True).exp(),
    "where with NaN": lambda h: torch.where(h > 0, h.sqrt(), h),
    "where with infinity": lambda h: torch.where(h == 0, 1.0, h.sin() / h),
    "acos": lambda h: h.clamp(-1, 1).acos(),
    "atan2": lambda h: torch.atan2(-h[:, :1], h[:, 1:] - 0.5),
    "atan2 on an axis": lambda h: torch.atan2(h[:, :1] + 0.5, -h[:, 1:]),
    "steps": lambda h: h.floor() * h.sin() + h.sign() * h.exp() + (h % 1).square(),
    **{
        function.__name__: lambda h, function=function: function(3 * h).exp()
        for function in (F.relu, F.elu, F.selu, F.celu, F.leaky_relu, F.hardswish, F.relu6, F.softsign)
    },
}


@on_engines("tape", "kernel")
@DTYPES
@pytest.mark.parametrize("name", AT_EDGES)
def test_poles_and_kinks_give_what_autograd_gives(name, dtype):
    x = torch.cartesian_prod(*[torch.tensor([-1.0, 0.0, 1.0, 2.0], dtype=dtype)] * 2).repeat(ROWS // 10, 1)
    gain = nn.Parameter(torch.ones(2, dtype=dtype))

    def fn(x):
        return AT_EDGES[name](gain * x)

    wanted = [(), (0,), (0, 0), (0, 1)]
    expected = with_gradients([stock_partial(fn, x, index) for index in wanted], [gain])
    for _ in range(2):
        got = with_gradients(ops.partials(fn, x, wanted), [gain])
        assert_close(got, expected, equal_nan=True, rtol=1e-4, atol=1e-4)
