"""Physical units, functions that look at their argument, interrupts, and loops that never repeat a call."""

import gc
import itertools
import random
import sys
import tracemalloc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad._upstream import torch_private
from tests.ops.oracle import ROWS, d, mlp, on_engines, rows, stock_hessian, stock_laplacian, stock_partial

pytestmark = on_engines()


@pytest.mark.parametrize(
    ("length", "size", "order"), [(1e20, 1e12, 2), (1e13, 1e15, 3), (1e10, 1e12, 4), (1e-9, 1e-20, 4)]
)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_physical_units(length, size, order, as_tensor):
    net = mlp(1, 1).float()
    unit = torch.tensor(length) if as_tensor else length
    x = length * torch.rand(2000, 1)

    def potential(x):
        return size * net(x / unit)

    expected = stock_partial(potential, x, (0,) * order)
    for _ in range(4):
        (got,) = ops.partials(potential, x, [(0,) * order])
        assert_close(got, expected, rtol=0, atol=1e-3 * expected.abs().max().item())


@pytest.mark.parametrize(
    "looks",
    [
        lambda x: type(x) is torch.Tensor,
        lambda x: x.__class__.__name__ == "Tensor",
        lambda x: type(x.sin()) is torch.Tensor,
        lambda x: hasattr(x, "unit"),
        lambda x: isinstance(x, nn.Parameter),
    ],
)
def test_a_branch_on_what_the_argument_is(looks):
    x = rows(2000).requires_grad_()
    x.unit = "m"

    def fn(x):
        return x.sin() if looks(x) else x.exp()

    for _ in range(4):
        assert_close(d(ops.taylor(fn, x, 1), x), d(fn(x), x))


@pytest.mark.parametrize("keeper", ["hook", "global hook", "attribute", "list"])
def test_what_fn_leaves_behind_is_real(keeper, request):
    net = mlp()
    kept = []

    def fn(x):
        hidden = net[:2](x)
        if keeper == "attribute":
            net.hidden = hidden
        elif keeper == "list":
            kept.append(hidden)
        return net[2](hidden)

    def hook(module, _, output):
        if module is net[1]:
            kept.append(output)

    if "hook" in keeper:
        register = net[1].register_forward_hook if keeper == "hook" else nn.modules.module.register_module_forward_hook
        request.addfinalizer(register(hook).remove)
    x = rows(2000).requires_grad_()
    for _ in range(4):
        ops.taylor(fn, x, 2)
    expected = net[0](x).tanh()
    assert_close([net.hidden] * 4 if keeper == "attribute" else kept, [expected] * 4)


def test_a_custom_function_may_hand_its_input_to_another_library():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * torch.from_dlpack(torch.utils.dlpack.to_dlpack(x))

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    for _ in range(4):
        assert_close(ops.laplacian(lambda x: Doubled.apply(x).exp(), rows(2000)), 4 * (2 * rows(2000)).exp())


@pytest.mark.parametrize("operator", [ops.jacobian, ops.laplacian, ops.hessian])
def test_a_model_that_takes_its_forces_and_frees_the_graph(operator):
    net = mlp(1)

    def energy(x):
        result = net(x)
        torch.autograd.grad(result.sum(), x)
        return result

    assert_close(operator(energy, rows()), operator(net, rows()))
    assert_close(ops.hessian(energy, rows()), stock_hessian(net, rows()))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_moment_leaves_torch_as_it_was():
    net = mlp()
    x = rows(ROWS)
    before = torch_private.ThreadState.now(), torch.backends.cuda.flash_sdp_enabled()
    for moment in range(1, 900, 3):
        calls = itertools.count(1)

        def interrupt(*_, calls=calls, moment=moment):
            if next(calls) == moment:
                raise KeyboardInterrupt

        sys.settrace(interrupt)
        try:
            ops.laplacian(net, x)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert (torch_private.ThreadState.now(), torch.backends.cuda.flash_sdp_enabled()) == before
    assert_close(ops.laplacian(net, x), stock_laplacian(net, x))


@pytest.mark.parametrize("changes", ["dims", "wanted", "points"])
def test_a_loop_that_never_repeats_a_call_keeps_no_memory(changes, engine):
    if engine != "shipped":
        pytest.skip("the other settings of the tests lift the bound on plans")
    net = mlp(1, 40)
    draw = random.Random(0)
    calls = {
        "dims": lambda: ops.laplacian(net, rows(300, 40), draw.sample(range(40), 5)),
        "wanted": lambda: ops.partials(net, rows(300, 40), [draw.sample(range(40), 2) for _ in range(3)]),
        "points": lambda: ops.laplacian(net, rows(draw.randrange(100, 900), 40), [0, 1]),
    }

    def memory_after(count):
        for _ in range(count):
            calls[changes]()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        full = memory_after(300)
        assert memory_after(100) - full < 2**17
    finally:
        tracemalloc.stop()
