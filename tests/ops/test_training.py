"""Results of the forward path behave as autograd's do."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad._upstream import inductor_private
from lightning_inputgrad.ops._forward import chunks, fusing, pointwise
from tests.ops.oracle import fallbacks, forward_only, rows, stock_laplacian, stock_partial


class Skipping(nn.Module):
    def __init__(self, activation=nn.Tanh, width=8):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Linear(3, width), activation(), nn.Linear(width, width), activation(), nn.Linear(width, 1)
        self.net, self.skip = nn.Sequential(*layers), nn.Linear(3, 1)
        self.double()

    def forward(self, x):
        return self.net(x) + self.skip(x)


def gradients(result, *leaves, **options):
    return torch.autograd.grad(result.square().mean(), leaves, allow_unused=True, **options)


@pytest.mark.parametrize("index", [(), (1,), (0, 0), (0, 1, 1)])
def test_parameters_without_a_part_get_no_gradient(index):
    model, x = Skipping(), rows()
    with forward_only():
        got = ops.partials(model, x, [index, (2, 2)])[0]
    assert_close(gradients(got, *model.parameters()), gradients(stock_partial(model, x, index), *model.parameters()))


@pytest.mark.parametrize("frozen", [False, True])
def test_function_mode_changes_fn_once(frozen):
    class Steeper(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(2 * args[0], **kwargs or {}) if func is torch.tanh else func(*args, **kwargs or {})

    model, x = Skipping().requires_grad_(not frozen), rows()
    with Steeper(), forward_only():
        assert_close(ops.laplacian(model, x), stock_laplacian(model, x))


@pytest.mark.parametrize("frozen", [False, True])
def test_gradient_by_x_twice_and_of_itself(frozen):
    model, x = Skipping().requires_grad_(not frozen), rows().requires_grad_()
    scale = x[:, :1].cos()  # also depends on `x`, and counts as a constant inside
    leaves = [x, *model.net[0].parameters()][: 1 if frozen else 3]

    def outcomes(laplacian):
        result = laplacian(lambda p: model(p * scale), x.view_as(x))
        repeated = [gradients(result, *leaves, retain_graph=True) for _ in range(2)]
        first = gradients(result, *leaves, create_graph=True)
        return repeated, first, gradients(first[-1], *leaves, retain_graph=True)

    with forward_only():
        assert_close(outcomes(ops.laplacian), outcomes(stock_laplacian))


def test_batched_gradients():
    model, seeds = Skipping(), torch.eye(60).double()[:3, :, None]
    with forward_only():
        results = ops.laplacian(model, rows()), stock_laplacian(model, rows())
    assert_close(*(torch.autograd.grad(own, model.net[0].weight, seeds, is_grads_batched=True) for own in results))


def test_second_backward_and_changed_weights_raise():
    model = Skipping()
    with forward_only():
        first, second = (ops.laplacian(model, rows()).sum() for _ in range(2))
    first.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        first.backward()
    model.net[2].weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        second.backward()


def test_results_can_be_changed_in_place():
    model = Skipping()
    with forward_only():
        u = ops.derivatives(model, rows())
    expected = 2 * stock_laplacian(model, rows()) + model(rows())
    assert_close(*(gradients(own, model.net[0].weight) for own in (u.laplacian.mul_(2).add_(u.value), expected)))


@pytest.mark.parametrize("frozen", [False, True])
def test_jets_are_kept_only_for_training_and_only_until_backward(frozen, monkeypatch):
    def watched(*args):
        jets.append(StorageWeakRef((jet := apply(*args)).untyped_storage()))
        return jet

    jets, apply = [], pointwise.apply
    monkeypatch.setattr(pointwise, "apply", watched)
    with forward_only():
        result = ops.laplacian(Skipping().requires_grad_(not frozen), rows().requires_grad_())
    assert {jet.expired() for jet in jets} == {frozen}
    result.sum().backward()
    assert all(jet.expired() for jet in jets)


def test_lbfgs_takes_autograds_steps():
    def trained(laplacian):
        model = Skipping()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            loss = (laplacian(model, rows()) - 1).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)
        return list(model.parameters())

    with forward_only():
        assert_close(trained(ops.laplacian), trained(stock_laplacian))


def test_long_chunks_with_the_rows_last(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_CHUNK_BYTES", 2**17)
    model, x = Skipping(nn.SiLU).requires_grad_(False), rows(1000)
    with forward_only():
        assert_close(ops.laplacian(model, x), stock_laplacian(model, x).detach())


def test_replay_never_reads_a_number_back():
    """A tensor on the meta device has none to read."""
    model = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 1)).to("meta")
    with forward_only():
        sum(part.sum() for part in ops.derivatives(model, rows().to("meta", torch.float32), [1])).backward()
    assert model[0].weight.grad.shape == (8, 3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(only="real"))])
def test_fused_compiles_once_and_is_as_exact_as_float32(device, monkeypatch):
    monkeypatch.setattr(chunks, "CPU_CHUNK_BYTES", 2**17)
    fusing.kernel.cache_clear()
    for width, count, scale in [(8, 1000, 1), (13, 77, 1e-3), (5, 300, 5)]:
        exact, x = Skipping(width=width), scale * rows(count)
        model = Skipping(width=width).to(device, torch.float32)
        expected = stock_laplacian(exact, x)
        with forward_only():
            got = ops.laplacian(model, x.to(device, torch.float32), fused=True)
            evaluated = ops.laplacian(model, x.to(device, torch.float32), fused=True, create_graph=False)
        assert_close([got, evaluated], [expected.to(got)] * 2, rtol=1e-5, atol=3e-7)
        assert_close(gradients(got, model.net[0].weight)[0], gradients(expected, exact.net[0].weight)[0].to(got))
    assert fusing.kernel.cache_info().misses == 2


@pytest.mark.parametrize("count", [2, 60])
def test_fused_says_that_there_is_no_compiler(count, monkeypatch):
    monkeypatch.setenv("PATH", "")
    inductor_private.missing_compiler.cache_clear()
    with pytest.raises(RuntimeError, match=r"no C\+\+ compiler.*leave `fused` out"):
        ops.laplacian(torch.tanh, rows(count), fused=True)
    inductor_private.missing_compiler.cache_clear()
    assert_close(ops.laplacian(torch.sin, rows(count)), -rows(count).sin())


@pytest.mark.parametrize(
    ("operator", "trains", "count", "is_forward"),
    [
        (ops.laplacian, True, 1500, True),
        (ops.laplacian, False, 1500, True),
        (ops.laplacian, True, 1499, False),
        (ops.jacobian, True, 4000, False),
        (partial(ops.laplacian, dims=[0]), False, 3000, False),
        (partial(ops.laplacian, dims=[0]), True, 3000, True),
        (partial(ops.partials, wanted=[(0,)]), True, 4000, False),
        (partial(ops.partials, wanted=[(0,)]), True, 7000, True),
        (partial(ops.partials, wanted=[(1,), (0, 0)]), True, 1500, False),
        (partial(ops.partials, wanted=[(1,), (0, 0)]), True, 2000, True),
        (partial(ops.partials, wanted=[(1,), (0, 0)]), False, 1500, False),
        (partial(ops.partials, wanted=[(1,), (0, 0)]), False, 4000, True),
    ],
)
def test_choice_of_engine(operator, trains, count, is_forward, monkeypatch):
    monkeypatch.undo()  # the real thresholds
    with fallbacks() as reasons:
        operator(Skipping(width=32).requires_grad_(trains), rows(count))
    assert (reasons == []) == is_forward


def test_divergence_of_many_columns_goes_forward_on_few_rows(monkeypatch):
    monkeypatch.undo()
    x = rows(32, 300)
    with fallbacks() as reasons:
        assert_close(ops.divergence(torch.sin, x), x.cos().sum(1))
    assert reasons == []
