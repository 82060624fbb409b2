"""Whole programs give the same with ``taylor`` as with the plain call, in values, gradients, ``None`` and state."""

import random
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

from lightning_inputgrad import ops
from tests.ops.oracle import d, forward_only, on_engines

pytestmark = on_engines()
POINTS = 200


def mlp(inputs=2, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, outputs)).double()


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def points(columns=2):
    return rand(POINTS, columns).requires_grad_()


def gradients(*modules):
    return [parameter.grad for module in modules for parameter in module.parameters()]


def same_as_plain(program, *args):
    torch.manual_seed(0)
    expected = program(lambda fn, x: fn(*x) if isinstance(x, tuple) else fn(x), *args)
    torch.manual_seed(0)
    assert_close(program(in_a_loop, *args), expected)


def in_a_loop(fn, x):
    """As the third call of ``fn``."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops._dispatch, "CALLS_BEFORE_LOOP", ops._dispatch.CALLS_BEFORE_LOOP - 2)
        return ops.taylor(fn, x, 2)


# --- Programs that stay on the forward path ---


def advanced_in_place(call):
    velocity, start = mlp(2, 2), points()
    x = start.clone()
    for _ in range(3):
        x += 0.1 * call(velocity.requires_grad_(False), x)
    x.square().sum().backward()
    return start.grad


def another_column_is_centred(call):
    net, start = mlp(1).requires_grad_(False), points()
    batch = start.clone()
    u = call(net, batch[:, :1])
    batch[:, 1] -= 0.5
    return d(d(u, start), start)


def clamped_before_a_second_backward_pass(call):
    net, start = mlp(), points()
    x = start * 2
    u = call(lambda x: net(x + 1), x)
    x.clamp_(0, 1)
    return torch.autograd.grad(d(u.square(), net[2].weight).sum(), start)


def one_of_two_networks_is_unused(call):
    first, second, x = mlp(), mlp(), points()
    u, _ = call(lambda x: (first(x), second(x)), x)
    d(u, x).square().mean().backward()
    return gradients(first, second)


def one_of_two_heads_is_unused(call):
    trunk, first, second, x = mlp(2, 3), mlp(3), mlp(3), points()
    _, v = call(lambda x: (first(hidden := trunk(x)), second(hidden)), x)
    d(v, x).square().mean().backward()
    return gradients(trunk, first, second)


def a_backward_pass_and_a_step_for_each_network(call, normed=False):
    nets, x = [mlp(), mlp()], points()
    for net in nets if normed else ():
        weight_norm(net[2])
    results = call(lambda x: [net(x) for net in nets], x)
    for net, u in zip(nets, results, strict=True):
        (u + d(u, x)).square().mean().backward()
        torch.optim.SGD(net.parameters(), 0.1).step()
    return gradients(*nets), x.grad


def a_backward_pass_for_each_normed_network(call):
    return a_backward_pass_and_a_step_for_each_network(call, normed=True)


def a_computed_offset_with_a_hook(call):
    net, x, level = mlp(), points(), rand(1).requires_grad_()
    offset = level.exp()
    offset.register_hook(lambda gradient: gradient.clamp(-1, 1))
    d(call(lambda x: net(x) + offset, x), x).square().mean().backward()
    offset.square().sum().backward()
    return level.grad, gradients(net)


def a_computed_offset_in_the_loss(call):
    net, x, level = mlp(), points(), rand(1).requires_grad_()
    u = call(lambda x: net(x) + level.exp(), x)
    (u * d(u, x)).square().mean().backward()
    return level.grad, gradients(net)


@dataclass(frozen=True)
class Fields:
    pressure: torch.Tensor
    name: str


def nested_containers(call):
    net, x, t, viscosity = mlp(2, 3), points(1), points(1), nn.Parameter(rand())
    pair = namedtuple("pair", "u v")

    def fn(x, t):
        u, v, p = net(torch.cat([x, t], 1)).unbind(1)
        return {"velocity": pair(u, v), "more": [Fields(p, "p"), None], "x": x, "viscosity": viscosity}

    got = call(fn, (x, t))
    assert list(got) == ["velocity", "more", "x", "viscosity"]
    assert got["x"] is x
    assert got["viscosity"] is viscosity
    assert (got["more"][0].name, got["more"][1]) == ("p", None)
    return d(d(got["velocity"].v, x), t), d(got["more"][0].pressure, x)


def an_unmarked_argument_stays_unmarked(call):
    net = mlp()

    def fn(x, t):
        return net(torch.cat([x, t * (2 if t.requires_grad else t.numpy().max())], 1))

    x, t = points(1), rand(POINTS, 1)
    return d(d(call(lambda x, t: fn(x, t.clone()), (x, t)), x), x)


def noise_for_transposed_points(call):
    net, x = mlp(), rand(2, POINTS).T.requires_grad_()
    return call(lambda x, t: net(x + torch.randn_like(x)) * t, (x, points(1))), torch.rand(())


def under_vmap(call, create_graph=False):
    net, x = mlp(2, 2), points()
    u, seeds = call(net, x), torch.eye(2).double()[:, None].expand(2, POINTS, 2)

    def rows(leaf):
        return torch.vmap(lambda v: torch.autograd.grad(u, leaf, v, retain_graph=True, create_graph=create_graph)[0])(
            seeds
        )

    return rows(x), rows(net[0].weight)


def under_vmap_with_a_graph(call):
    return under_vmap(call, create_graph=True)


@pytest.mark.parametrize(
    "program",
    [
        *(advanced_in_place, another_column_is_centred, clamped_before_a_second_backward_pass),
        *(one_of_two_networks_is_unused, one_of_two_heads_is_unused),
        *(a_backward_pass_and_a_step_for_each_network, a_backward_pass_for_each_normed_network),
        *(a_computed_offset_with_a_hook, a_computed_offset_in_the_loss, nested_containers),
        *(an_unmarked_argument_stays_unmarked, noise_for_transposed_points, under_vmap, under_vmap_with_a_graph),
    ],
)
def test_on_the_forward_path(program):
    with forward_only():
        same_as_plain(program)


# --- Programs that the table cannot serve ---


def a_detached_member(call):
    net = mlp()
    return call(lambda x: (net(x), net(x).detach()), points())[1].numpy()


def a_derivative_of_one_member_by_another(call):
    net = mlp()
    u, v = call(lambda x: (u := net(x), u.sin()), points())
    return d(v, u)


def a_member_that_ignores_a_trained_code(call):
    first, second, x, code = mlp(1), mlp(), points(1), nn.Parameter(rand(POINTS, 1))
    u, _ = call(lambda x, code: (first(x), second(torch.cat([x, code], 1))), (x, code))
    u.sum().backward()
    return code.grad, x.grad


def a_write_to_an_argument(call):
    x, t = points(1) * 1, points(1)
    return call(lambda x, t: x.mul_(2) * t, (x, t)), x


def a_gate_that_starts_at_zero(call):
    encode, decode, gate, x = mlp(2, 3), mlp(3), torch.zeros(()), rand(50, 4, 2).requires_grad_()

    def fn(x):
        hidden = encode(x)
        return decode(hidden + gate * hidden.mean(1, keepdim=True))

    call(fn, x)
    gate += 1
    return d(call(fn, x), x)


def attention_without_a_graph(call):
    with torch.no_grad():
        return call(lambda x: x * torch.backends.cuda.flash_sdp_enabled(), points())


def layer_norm_without_a_graph(call):
    x = torch.rand(POINTS, 7)
    return torch.equal(call(lambda x: F.layer_norm(x, [7]), x), F.layer_norm(x, [7]))


@pytest.mark.parametrize(
    "program",
    [
        *(a_detached_member, a_derivative_of_one_member_by_another, a_member_that_ignores_a_trained_code),
        *(a_write_to_an_argument, a_gate_that_starts_at_zero, attention_without_a_graph, layer_norm_without_a_graph),
    ],
)
def test_on_the_plain_path(program):
    same_as_plain(program)


@pytest.mark.parametrize("seed", range(30))
def test_random_members_losses_and_writes(seed):
    def program(call):
        draw = random.Random(seed)
        trunk, heads, level, start = mlp(2, 2), [mlp() for _ in range(3)], rand(1).requires_grad_(), points()
        for net in (trunk, *heads):
            net.requires_grad_(draw.random() < 0.7)
        offset, x = level.exp(), start.clone()
        shares, shifts = ([draw.random() < 0.4 for _ in heads] for _ in range(2))

        def fn(x):
            hidden = trunk(x * 1)
            results = [head(hidden if share else x * 1) for head, share in zip(heads, shares, strict=True)]
            return {key: u + offset if shift else u for key, u, shift in zip("uvw", results, shifts, strict=True)}

        got, loss = call(fn, x), 0
        if draw.random() < 0.5:
            x.mul_(2)
        for u in draw.sample(list(got.values()), draw.randint(1, 2)):
            for _ in range(draw.randint(0, 2)):
                u = d(u, start)[:, draw.randint(0, 1)]
            loss = loss + u.square().mean()
        loss.backward()
        leaves = [start, level, *(net[0].weight for net in (trunk, *heads))]
        return loss, [leaf.grad for leaf in leaves]

    with forward_only():
        same_as_plain(program)
