"""Results of the forward path behave as autograd's do."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from lightning_inputgrad import ops
from tests.ops.oracle import forward_only, on_engines, rows, stock_laplacian, stock_partial

pytestmark = on_engines("tape", "kernel")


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


def test_replay_never_reads_a_number_back():
    """A tensor on the meta device has none to read."""
    model = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 1)).to("meta")
    with forward_only():
        sum(part.sum() for part in ops.derivatives(model, rows().to("meta", torch.float32), [1])).backward()
    assert model[0].weight.grad.shape == (8, 3)


@pytest.mark.parametrize("frozen", [False, True])
def test_jets_are_kept_only_for_training_and_only_until_backward(frozen):
    with forward_only():
        result = ops.partials(Skipping(width=30).requires_grad_(not frozen), rows(600).requires_grad_(), [(0, 0)])[0]
    storages = [tensor.untyped_storage() for tensor in result.grad_fn.saved_tensors if not tensor.requires_grad]
    assert (sum(storage.nbytes() for storage in storages) > 600 * 30 * 8) != frozen
    storages = list(map(StorageWeakRef, storages))
    result.sum().backward()
    assert all(storage.expired() for storage in storages)
