"""``partials``, complex outputs, and the keyword options."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad.ops._forward import replay
from tests.ops.oracle import (
    ROWS,
    check_adjoint,
    forward_only,
    on_engines,
    rows,
    stock_jacobian,
    stock_laplacian,
    stock_partial,
)

pytestmark = on_engines()
COUNTS = pytest.mark.parametrize("count", [0, 4, ROWS])


def mlp(inputs=3, outputs=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, 6), nn.SiLU(), nn.Linear(6, outputs)).double()


@COUNTS
@pytest.mark.parametrize(
    "wanted",
    [[()], [(2,), (), (2,)], [(1, 0), (0, 0, 0)], [(0, 0, 0, 0), (0, 2, 0, 2), (2,) * 4], [(0, 1, 2, 1)], [(1,) * 5]],
)
def test_partials(wanted, count):
    net, x = mlp(), rows(count)
    assert_close(ops.partials(net, x, wanted), tuple(stock_partial(net, x, index) for index in wanted))


@COUNTS
def test_partials_by_name_solve_kdv(count):
    def soliton(points):
        return 0.5 / torch.cosh((points[:, :1] - points[:, 1:]) / 2) ** 2

    u, u_t, u_x, u_xxx = ops.partials(soliton, rows(count, 2), ["", "t", "x", "xxx"], names="xt")
    assert_close(u_t + 6 * u * u_x, -u_xxx)
    assert_close(u_t, -u_x)


@pytest.mark.parametrize(
    ("wanted", "names", "message"),
    [
        (["xy"], "xt", "'y' is not among"),
        (["x"], None, "Pass `names`"),
        (["spotvol"], ["spot", "vol"], "Words go in a tuple"),
        ([("spot", "time")], ["spot", "vol"], "'time' is not among"),
        (["x"], ["x", 1], "distinct letters or words"),
        (["x"], "xx", "2 distinct letters"),
        (["x"], "xyt", "2 distinct letters"),
        ("xx", "xt", "to be a list"),
        ([], None, "to be a list"),
        ((0, 0), None, r"written \(0,\)"),
        ([(2,)], None, "from 0 to 1"),
    ],
)
def test_bad_partials(wanted, names, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.partials(torch.sin, rows(2, 2), wanted, names)


def test_an_earlier_call_of_partials_does_not_change_what_entries_mean():
    def product(x):
        return x[:, :1] * x[:, 1:2]

    x = rows(2, 2)
    for wanted, names, other in [(["x"], "xt", 1), (["x"], "tx", 0), ([[0]], "xt", 1), ([(0,)], "xt", 1)]:
        assert torch.equal(ops.partials(product, x, wanted, names)[0][:, 0], x[:, other])
    with pytest.raises(ValueError, match="3 distinct letters"):
        ops.partials(product, rows(2, 3), ["x"], "xt")
    with pytest.raises(TypeError, match="tuple of columns"):
        ops.partials(product, x, [(0.0,)], "xt")


@pytest.mark.parametrize("option", [{"probes": 0}, {"probes": 1.5}, {"create_graph": "no"}, {"fused": 1}])
def test_bad_option(option):
    with pytest.raises((TypeError, ValueError), match=f"Expected `{next(iter(option))}`"):
        ops.laplacian(torch.sin, rows(2), **option)


OPERATORS = [
    ops.jacobian,
    ops.hessian,
    ops.divergence,
    ops.laplacian,
    lambda *args, **options: ops.derivatives(*args, **options).value,
    lambda *args, **options: ops.partials(*args, [(0, 1)], **options)[0],
    lambda fn, x, **options: ops.grad(torch.enable_grad()(fn)(x), x, **options),
]


@pytest.mark.parametrize("count", [4, ROWS])
@pytest.mark.parametrize("operator", OPERATORS)
def test_create_graph(operator, count):
    net, x = mlp(outputs=3), rows(count).requires_grad_()
    without = operator(net, x, create_graph=False)
    with torch.no_grad():
        forced = operator(net, x, create_graph=True)
    assert (without.requires_grad, forced.requires_grad) == (False, True)
    assert_close([without, forced], [operator(net, x)] * 2)


@COUNTS
def test_complex_output(count):
    k = torch.tensor([2.0, -1.0, 0.5], dtype=torch.float64)

    def wave(x):
        return torch.exp(1j * x @ k.cdouble())[:, None].expand(-1, 3)

    x = rows(count).requires_grad_()
    psi = wave(x)
    assert_close(tuple(ops.derivatives(wave, x)), (psi, 1j * psi[..., None] * k, -k.dot(k) * psi))
    assert_close(ops.hessian(wave, x), -psi[..., None, None] * k.outer(k))
    assert_close(ops.divergence(wave, x), 1j * psi[:, 0] * k.sum())
    assert_close(ops.partials(wave, x, [(0, 0, 0)])[0], -8j * psi)
    assert_close(ops.grad(ops.grad(psi[:, 0], x)[:, 0], x), -2 * psi * k)


def test_complex_input_is_refused_without_bad_advice():
    with pytest.raises(TypeError, match="real and imaginary parts as columns"):
        ops.laplacian(torch.sin, rows().cdouble())


def test_grad_by_several_tensors_takes_one_pass():
    position, strain, passes = rows(4).requires_grad_(), torch.eye(3).double().requires_grad_(), []
    energy = (position @ strain).sin()
    energy.register_hook(passes.append)
    assert_close(ops.grad(energy, [position, strain]), (position.cos(), position.T @ position.cos()))
    assert len(passes) == 1


@pytest.mark.parametrize("operator", [ops.laplacian, ops.divergence])
def test_probes_are_unbiased_and_the_same_on_both_engines(operator, monkeypatch):
    monkeypatch.setattr(replay, "CPU_CHUNK_BYTES", 2**18)
    net, x = mlp(outputs=3), rows(1).expand(4000, 3)
    torch.manual_seed(0)
    with forward_only():
        estimates = operator(net, x, probes=2)
    assert ((estimates.mean(0) - operator(net, x[:1])[0]).abs() < 5 * estimates.std(0) / len(x) ** 0.5).all()
    torch.manual_seed(0)
    assert_close(operator(lambda x: net(x[:, :, None].cummax(2).values[..., 0]), x, probes=2), estimates)


@COUNTS
def test_probes_are_exact_on_a_diagonal_and_follow_dims(count):
    x = rows(count)
    got = ops.laplacian(lambda x: x.sin().sum(1, keepdim=True), x, dims=[0, 2], probes=3)
    assert_close(got[:, 0], -x[:, ::2].sin().sum(1))


def test_many_directions_go_in_blocks():
    net, x = mlp(40, 40), rows(20, 40).requires_grad_()
    jacobian = stock_jacobian(net, x)
    with forward_only():
        assert_close(ops.jacobian(net, x), jacobian)
        assert_close(ops.divergence(net, x), jacobian.diagonal(dim1=1, dim2=2).sum(1))
        assert_close(ops.laplacian(net[:2], x), stock_laplacian(net[:2], x))
        u = ops.derivatives(net, x, dims=[30, 3])
        assert_close(u, (net(x), jacobian, stock_partial(net, x, (3, 3)) + stock_partial(net, x, (30, 30))))
        check_adjoint(lambda: (ops.laplacian(net, x), ops.divergence(net, x)), x, net[0].weight)


def test_probes_keep_a_graph_that_is_asked_for_under_no_grad():
    scale = torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
    with torch.no_grad():
        got = ops.laplacian(lambda x: scale * x.square().sum(1, keepdim=True), rows(), probes=2, create_graph=True)
    assert torch.autograd.grad(got.mean(), scale)[0].item() == pytest.approx(6)


@COUNTS
def test_words_as_names(count):
    net, x = mlp(), rows(count)
    got = ops.partials(net, x, [(), "vol", ("spot", "vol"), ("t", 0), "t"], names=["spot", "vol", "t"])
    assert_close(got, tuple(stock_partial(net, x, index) for index in [(), (1,), (0, 1), (0, 2), (2,)]))
