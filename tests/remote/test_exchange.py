"""``send`` and ``recv`` against one process, in float64."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import input_grad_mode, remote
from lightning_inputgrad.remote import _exchange, _wire
from tests.support.models import points
from tests.support.ranks import attempt, on_ranks


def stages():
    torch.manual_seed(0)
    first, middle = nn.Linear(2, 4), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 3), nn.Tanh())
    return nn.Sequential(first, middle, nn.Linear(3, 1)).double()


def leaf(count=4, seed=0):
    return points(count, seed).double().requires_grad_()


def gradients(net):
    return [parameter.grad for parameter in net.parameters()]


def _joined(rank, function, *args):
    dist.init_process_group("gloo")
    return function(rank, *args)


def run(function, world_size, *args):
    return on_ranks(_joined, world_size, function, *args)


def _chain(rank, frozen):
    own, x = stages()[rank], leaf()
    with input_grad_mode(own) if frozen else torch.enable_grad():
        output = own(remote.recv(rank - 1) if rank else x)
        (output.square().sum() if rank == 2 else remote.send(output, rank + 1)).backward()
    return x.grad, gradients(own)


@pytest.mark.parametrize("frozen", [False, True])
def test_chain_of_three(frozen):
    net, x = stages().requires_grad_(not frozen), leaf()
    net(x).square().sum().backward()
    outcomes = run(_chain, 3, frozen)
    assert_close(outcomes[0][0], x.grad)
    assert_close([own for _, own in outcomes], [gradients(stage) for stage in net])


def _there_and_back(rank):
    net, x = stages(), leaf()
    if rank == 1:
        remote.send(net[1](remote.recv(0)), 0).backward()
    else:
        sent = remote.send(net[0](x), 1)
        (sent + net[2](remote.recv(1)).square().sum()).backward()
    return x.grad


def test_loss_on_the_client():
    x = leaf()
    stages()(x).square().sum().backward()
    assert_close(run(_there_and_back, 2)[0], x.grad)


def _several_in_flight(rank):
    if rank == 1:
        received = [remote.recv(0) for _ in range(4)]
        for index in (2, 0, 3, 1):
            (received[index] ** (index + 1)).sum().backward()
        return None
    inputs = [leaf(seed=index) for index in range(4)]
    sent = [remote.send(x, 1) for x in inputs]
    for index in (1, 2, 3, 0):
        (0.5 * sent[index]).backward()
    return [x.grad for x in inputs]


def test_gradients_come_back_in_any_order():
    expected = [0.5 * (index + 1) * leaf(seed=index).detach() ** index for index in range(4)]
    assert_close(run(_several_in_flight, 2)[0], expected)


def samples():
    grid = torch.arange(6).view(2, 3)
    kinds = torch.int64, torch.bool, torch.uint8, torch.bfloat16, torch.complex128
    return [*(grid.to(kind) for kind in kinds), grid.T, torch.tensor(2.5), torch.empty(0, 3), (grid * 1j).conj()]


def _shapes_and_dtypes(rank):
    return [remote.recv(0) if rank else remote.send(sample, 1) for sample in samples()]


def test_shape_and_dtype_travel_with_the_tensor():
    sent, received = run(_shapes_and_dtypes, 2)
    assert_close(received, samples())
    assert not any(tensor.requires_grad for tensor in sent + received)


def _nobody_waits(rank):
    if rank == 1:
        scale = leaf()
        (remote.recv(0) * scale).sum().backward()  # sent under `no_grad`
        remote.recv(0).sum().backward()  # the sender never asks for this gradient
        remote.recv(0)  # never used
        remote.recv(0).square().sum().backward()
        return scale.grad
    with torch.no_grad():
        assert not remote.send(leaf(), 1).requires_grad
    remote.send(leaf(), 1)
    unused, used = leaf(), leaf(seed=1)
    (remote.send(unused, 1) + remote.send(used, 1)).backward()
    return unused.grad, used.grad


def test_nobody_waits_for_a_gradient_that_is_not_coming():
    assert_close(run(_nobody_waits, 2), [(None, 2 * leaf(seed=1).detach()), leaf().detach()])


def _in_a_group(rank):
    group, x = dist.new_group([1, 2]), leaf()
    if rank == 0:
        with pytest.raises(ValueError, match="Rank 0 is not in `group`"):
            remote.send(x, 1, group)
    elif rank == 1:
        remote.recv(2, group=group).sin().sum().backward()
    else:
        remote.send(x, 1, group=group).backward()
    return x.grad


def test_group_takes_global_ranks():
    assert_close(run(_in_a_group, 3)[2], leaf().detach().cos())


def _second_derivative(rank, how):
    x = leaf()
    if rank == 1:
        loss = remote.recv(0).square().sum()
        loss.backward(retain_graph=True)
        return loss.backward()
    (first,) = torch.autograd.grad(remote.send(x.sin(), 1), x, create_graph=True)
    assert_close(first, (2 * x).sin())
    return first.sum().backward() if how == "backward" else torch.autograd.grad(first.sum(), x)


@pytest.mark.parametrize("how", ["backward", "grad"])
def test_second_derivative_and_second_pass_raise(how):
    for error in attempt(_joined, 2, _second_derivative, how):
        assert "first derivatives only" in error.message


def _received_without_grad_mode(rank):
    with torch.set_grad_enabled(rank == 0):
        return remote.recv(0) if rank else remote.send(leaf(), 1).backward()


def test_sender_learns_that_the_receiver_had_grad_mode_off():
    assert (
        "Rank 1 received this tensor with grad mode off" in attempt(_joined, 2, _received_without_grad_mode)[0].message
    )


def _bad_calls(rank):
    for peer in (rank, 2, None):
        with pytest.raises(ValueError, match=rf"another process, one of \[{1 - rank}\]"):
            remote.recv(peer)
    for payload in ([1.0], torch.eye(2).to_sparse()):
        with pytest.raises(TypeError, match="Expected a dense tensor"):
            remote.send(payload, 1 - rank)
    return remote.recv(0) if rank else remote.send(torch.ones(1), 1)


def test_bad_calls_send_nothing():
    assert run(_bad_calls, 2)[1].tolist() == [1]


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        remote.send(leaf(), 1)


def _out_of_turn(rank):
    _exchange._OUT_OF_TURN_SECONDS = 0.5
    if rank == 1:
        return remote.send(2 * remote.recv(0), 0).backward()
    for _ in range(10):  # so that autograd takes the token first, as it may when the loss is on a device
        leaf().sum()
    token = remote.send(leaf(), 1)
    with ThreadPoolExecutor(1) as other_thread:
        loss = other_thread.submit(lambda: remote.recv(1).sum()).result()
    return (token + loss).backward()


def test_token_that_runs_out_of_turn_raises():
    (error,) = attempt(_joined, 2, _out_of_turn, wait_for=[0])
    assert "Keep both on one device" in error.message


def _many_in_flight(rank, count):
    if rank == 1:
        return sum(remote.recv(0).sum() for _ in range(count)).backward()
    looks, has_reply = [], _wire.Mailbox.has_reply.fget
    _wire.Mailbox.has_reply = property(lambda self: looks.append(1) or has_reply(self))
    x = leaf()
    sum(remote.send(x * 1, 1) for _ in range(count)).backward()
    return len(looks), x.grad


def test_work_is_linear_in_the_tensors_in_flight():
    looks, gradient = run(_many_in_flight, 2, 300)[0]
    assert looks < 4 * 300
    assert (gradient == 300).all()
