"""Inputs and outputs in the shapes that people write, on both engines, against stock autograd."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import ops
from tests.ops.oracle import (
    ROWS,
    check_adjoint,
    d,
    fallbacks,
    forward_only,
    on_engines,
    rows,
    stock_hessian,
    stock_jacobian,
)

pytestmark = on_engines()
COUNTS = pytest.mark.parametrize("count", [2, ROWS])


def engine_for(count):
    return forward_only() if count >= ROWS else nullcontext()


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs)).double()


def check_all(fn, x, on_matrix, matrix, leading, outputs, point, **options):
    """``on_matrix(matrix)`` is the same function from ``(N, D)`` to ``(N, C)``."""
    jacobian, hessian, close = (
        stock_jacobian(on_matrix, matrix),
        stock_hessian(on_matrix, matrix),
        {"rtol": 1e-5, "atol": 1e-6},
    )
    shape, laplacian = (*leading, *outputs), hessian.diagonal(dim1=2, dim2=3).sum(2)
    expected = on_matrix(matrix).reshape(shape), jacobian.reshape(*shape, *point), laplacian.reshape(shape)
    assert_close(tuple(ops.derivatives(fn, x, **options)), expected, **close)
    assert_close((ops.jacobian(fn, x, **options), ops.laplacian(fn, x, **options)), expected[1:], **close)
    assert_close(ops.hessian(fn, x, **options), hessian.reshape(*shape, *point, *point), **close)
    assert_close(ops.partials(fn, x, [(0, -1)], **options)[0], hessian[:, :, 0, -1].reshape(shape), **close)


@pytest.mark.parametrize("leading", [(), (0, 2), (2, 1), (20, 3), (3, 20), (2, 17, 3), (1, ROWS)], ids=str)
@pytest.mark.parametrize("outputs", [(), (2,), (2, 2)], ids=str)
def test_leading_axes_and_outputs(leading, outputs):
    net, count = mlp(4, torch.Size(outputs).numel()), torch.Size(leading).numel()
    matrix = rows(count, 4)

    def fn(x):
        return net(x.view(-1, 4)).view((*leading, *outputs))

    if count:
        with engine_for(count):
            check_all(fn, matrix.view(*leading, 2, 2), net, matrix, leading, outputs, (2, 2), point_dims=2)
    else:
        assert ops.laplacian(net, matrix.view(*leading, 4)).shape == (*leading, net[2].out_features)


@COUNTS
def test_tuples_in_and_out(count):
    net, matrix = mlp(3, 3), rows(count)

    def fn(position, time):
        result = net(torch.cat([position, time[:, None]], 1))
        return result[:, 0], result[:, 1:]

    with engine_for(count):
        check_all(fn, (matrix[:, :2], matrix[:, 2]), net, matrix, (count,), (3,), (3,))


@COUNTS
def test_a_vector_is_one_column_and_a_grid_has_none(count):
    matrix = rows(2 * count, 1)
    with engine_for(count):
        check_all(torch.sin, matrix[:, 0], torch.sin, matrix, (2 * count,), (), (1,))
        check_all(torch.sin, matrix.view(count, 2), torch.sin, matrix, (count, 2), (), (), point_dims=0)


@pytest.mark.parametrize(("functions", "points"), [(2, 2), (3, 40), (20, 5), (20, 20)])
@pytest.mark.parametrize("product", ["einsum", "broadcast", "merged"])
def test_operator_network(functions, points, product):
    trunk, branch = mlp(2, 4), rows(functions, 4).requires_grad_()
    y = rows(functions * points, 2).view(functions, points, 2).requires_grad_()
    fn = {
        "einsum": lambda y: torch.einsum("bk,bpk->bp", branch, trunk(y)),
        "broadcast": lambda y: (branch[:, None] * trunk(y)).sum(2),
        "merged": lambda y: (branch.repeat_interleave(points, 0) * trunk(y.flatten(0, 1))).sum(1).view(y.shape[:2]),
    }[product]
    with engine_for(functions * points):
        assert_close(ops.jacobian(fn, y), torch.autograd.grad(fn(y).sum(), y)[0])
        check_adjoint(lambda: [ops.laplacian(fn, y)], y, branch, trunk[0].weight)


@pytest.mark.parametrize("leading", [(20, 5), (5, 20)], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_points_that_depend_on_each_other_along_any_axis(leading, axis):
    def fn(x):
        return (x * x.sin().cumsum(axis)).sum(2)

    x = rows(100).view(*leading, 3).requires_grad_()
    expected = torch.autograd.grad(fn(x).sum(), x)[0]
    with pytest.raises(ValueError, match="depend on each other"):
        ops.jacobian(fn, x)
    assert_close(torch.autograd.grad(ops.taylor(fn, x, 1).sum(), x)[0], expected)


@COUNTS
@pytest.mark.parametrize("dims", [[0, 1], [2, 0]], ids=str)
def test_dims_and_given_probes(count, dims):
    net, x, probes = mlp(3, 2), rows(count), rows(3 * count, 2, seed=2).view(3, count, 2)
    jacobian, hessian = stock_jacobian(net, x)[..., dims], stock_hessian(net, x)[..., dims][:, :, dims]
    with engine_for(count):
        assert_close(ops.divergence(net, x, dims), jacobian.diagonal(dim1=1, dim2=2).sum(1))
        assert_close(
            ops.divergence(net, x, dims, probes=probes), torch.einsum("kni,nij,knj->n", probes, jacobian, probes) / 3
        )
        assert_close(
            ops.laplacian(net, x, dims, probes=probes), torch.einsum("kni,ncij,knj->nc", probes, hessian, probes) / 3
        )
        check_adjoint(lambda: [ops.divergence(net, x, dims, probes=probes)], net[0].weight)


def test_a_complex_result_trains_on_the_forward_path():
    net, x, charge = mlp(3, 6), rows().requires_grad_(), torch.tensor(0.5 + 1j, dtype=torch.cdouble, requires_grad=True)

    def wave(x):
        return charge * torch.exp(net(x)[:, :3] + 1j * net(x)[:, 3:])

    def gradients(x_part):
        results = ops.laplacian(wave, x_part)[:2], ops.divergence(wave, x_part)[:2]
        loss = sum((result * (1 + 2j)).real.sum() + result.abs().sum() for result in results)
        return torch.autograd.grad(loss, [x, charge, net[0].weight])

    with forward_only():
        got = gradients(x)
    with fallbacks() as reasons:
        assert_close(got, gradients(x[:2]))
    assert reasons


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("trainable", [True, False])
def test_transformer_layer(batch_first, trainable):
    layer = (
        nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=batch_first)
        .double()
        .eval()
        .requires_grad_(trainable)
    )
    mask = nn.Transformer.generate_square_subsequent_mask(3, dtype=torch.float64)

    def fn(x):
        tokens = (x[..., None] * torch.arange(1, 5)).sin()
        return layer(tokens, mask)[:, -1] if batch_first else layer(tokens.transpose(0, 1), mask)[-1]

    with forward_only():
        got = ops.laplacian(fn, rows())
    assert_close(got[:2], ops.laplacian(fn, rows()[:2]))


@pytest.mark.parametrize("hooked", [False, True])
def test_many_small_backward_passes_run_as_a_batch(hooked):
    net, x, passes = mlp(12, 9), rows(1, 12), []

    def fn(x):
        hidden = net[:2](x)
        hidden.register_hook(lambda gradient: passes.append(gradient.sum().item() if hooked else 0))
        return net[2](hidden).cummax(1).values

    assert_close(ops.jacobian(fn, x), stock_jacobian(lambda x: net(x).cummax(1).values, x))
    assert len(passes) == (9 if hooked else 1)
    assert_close(ops.hessian(fn, x), stock_hessian(fn, x), rtol=1e-5, atol=1e-6)
    assert_close(ops.laplacian(fn, x), ops.hessian(fn, x).diagonal(dim1=2, dim2=3).sum(2))
    check_adjoint(lambda: [ops.hessian(fn, x)], net[0].weight)


@pytest.mark.filterwarnings("ignore:The rows of")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x.T.reshape(-1).sin() * x.reshape(-1)).view(-1, 3),
        lambda x: x.T.reshape(-1).sin().view(-1, 3),
        lambda x: x.T.sin().cumsum(0).T,
    ],
)
def test_rows_in_another_order_are_not_mixed_up(fn):
    x = rows().requires_grad_()
    assert_close(d(ops.taylor(fn, x, 1)[:, 0], x), d(fn(x)[:, 0], x))


def test_a_result_whose_points_have_changed_places():
    def fn(x):
        return x.sin()[:, :1].expand(-1, len(x)).T

    x = rows().requires_grad_()
    assert_close(ops.taylor(fn, x, 1), fn(x))


@COUNTS
def test_nested_containers_count_as_columns(count):
    net, matrix = mlp(3, 3), rows(count)

    def fn(x):
        result = net(x)
        return {"u": result[:, 0], "others": [(result[:, 1:2],), result[:, 2]]}

    with engine_for(count):
        check_all(fn, matrix, net, matrix, (count,), (3,), (3,))


def test_a_single_number_is_one_column():
    x = torch.tensor(0.3, requires_grad=True)
    assert_close(tuple(ops.derivatives(torch.sin, x)), (x.sin(), x.cos()[None], -x.sin()))
    assert_close(torch.autograd.grad(ops.taylor(torch.sin, x, 2), x)[0], x.cos())


@COUNTS
@pytest.mark.parametrize("dims", [1, [2, 0], range(3)], ids=str)
def test_jacobian_and_hessian_of_some_columns(dims, count):
    net, x, chosen = mlp(3, 2), rows(count), [dims] if isinstance(dims, int) else list(dims)
    with engine_for(count):
        assert_close(ops.jacobian(net, x, dims), stock_jacobian(net, x)[..., chosen])
        assert_close(ops.hessian(net, x, dims), stock_hessian(net, x)[..., chosen][:, :, chosen], rtol=1e-5, atol=1e-6)
