"""``input_grad_mode`` in plain PyTorch and Fabric."""

from contextlib import nullcontext, suppress

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import input_grad_mode
from tests.support.models import (
    Wave,
    flags,
    points,
    slope,
    true_slope,
)


@pytest.mark.parametrize("outer", [nullcontext, torch.no_grad, torch.inference_mode])
def test_derivative_is_right_with_dropout_off(outer):
    net = nn.Sequential(nn.Dropout(0.9), Wave())
    with outer():
        before = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        with input_grad_mode(net) as model:
            assert not any(flags(model).values())
            assert_close(slope(model, points(3)), true_slope(points(3)))
        assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) == before


@pytest.mark.parametrize("keep_trainable", [(), "1.head.weight"])
def test_everything_is_put_back_after_an_error(keep_trainable):
    net = nn.Sequential(nn.Dropout().eval(), Wave())
    head = net[1].head
    head.bias.requires_grad_(False)
    head.weight.grad = torch.ones(1, 2)
    with suppress(KeyboardInterrupt), input_grad_mode(net, keep_trainable) as model:
        model(points(3).requires_grad_()).sum().backward()
        assert (type(head.weight.grad) is torch.Tensor) == bool(keep_trainable)
        raise KeyboardInterrupt
    assert (head.weight.requires_grad, head.bias.requires_grad) == (True, False)
    assert head.weight.grad.tolist() == [[1, 1]]
    assert [child.training for child in net] == [False, True]


def test_blocks_nest():
    net = Wave()
    with input_grad_mode(net):
        with input_grad_mode(net):
            pass
        assert not any(flags(net).values())
    assert all(flags(net).values())


def test_pattern_matches_through_torch_compile():
    with input_grad_mode(torch.compile(Wave(), backend="eager"), "head.bias") as model:
        assert list(flags(model).values()) == [False, True]


@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-6), ("bf16-mixed", 2e-2)])
def test_fabric_keeps_its_precision(precision, tolerance):
    seen = []
    net = Wave()
    net.head.register_forward_hook(lambda _, args, output: seen.append(output.dtype))
    with input_grad_mode(Fabric(accelerator="cpu", devices=1, precision=precision).setup(net)) as model:
        assert_close(slope(model, points(3)), true_slope(points(3)), rtol=tolerance, atol=tolerance)
    assert seen == [torch.float64 if precision == "64-true" else torch.bfloat16]
    assert all(flags(net).values())


def test_only_a_module_is_taken():
    with pytest.raises(TypeError, match="Pass the model itself"), input_grad_mode(Wave().parameters()):
        pass


def test_efficient_attention_is_off_on_an_accelerator():
    cuda = torch.backends.cuda
    with input_grad_mode(nn.Linear(1, 1, device="meta")):
        assert (cuda.mem_efficient_sdp_enabled(), cuda.flash_sdp_enabled()) == (False, True)
    assert cuda.mem_efficient_sdp_enabled()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("autocast", [False, True])
def test_gradient_of_an_attention_mask_alone(device, autocast):
    tokens, mask = torch.randn(1, 1, 64, 16, device=device), torch.randn(64, 64, device=device, requires_grad=True)
    with input_grad_mode(nn.Linear(1, 1, device=device)), torch.autocast(device, torch.bfloat16, autocast):
        got = nn.functional.scaled_dot_product_attention(tokens, tokens / 8, tokens, mask)
    expected = (tokens @ tokens.mT / 32 + mask).softmax(-1) @ tokens
    tolerance = 0.05 if autocast else 1e-4
    assert_close(*(torch.autograd.grad(own.sum(), mask) for own in (got, expected)), rtol=tolerance, atol=tolerance)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(2, 3)

    def forward(self, x):
        return self.rnn(x)[0]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scripted_rnn_runs_without_cudnn(device):
    rnn, x = Recurrent().to(device), points(4).to(device)
    expected = slope(rnn, x[:, None])
    with input_grad_mode(torch.jit.script(rnn)) as model:
        assert not torch.backends.cudnn.enabled
        assert_close(slope(model, x[:, None]), expected, rtol=1e-3, atol=1e-4)
    assert torch.backends.cudnn.enabled


def test_input_grad_mode_refuses_a_sharded_part():
    model = torch.nn.Sequential(Wave(), type("FullyShardedDataParallel", (Wave,), {})())
    with pytest.raises(ValueError, match="does not support FullyShardedDataParallel"), input_grad_mode(model):
        pass
    assert model.training
    assert all(flags(model).values())


def test_a_hook_may_resize_a_parameter_that_has_a_pending_gradient():
    net = Wave()
    net(points(2)).sum().backward()
    with input_grad_mode(net):
        net.head.bias.data = torch.zeros(3)
    assert (net.head.bias.grad, net.head.weight.grad is None) == (None, False)
