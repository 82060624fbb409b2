"""``process_map`` against one process, in float64."""

import os
import random
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import input_grad_mode
from lightning_inputgrad._utils.graph import nodes_behind
from lightning_inputgrad.remote import process_map
from tests.support.models import points, slope
from tests.support.ranks import PROCESSES

TRAINABLE = torch.ones(2, dtype=torch.float64, requires_grad=True)


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2, PROCESSES) as executor:
        yield executor


def leaf(count=6):
    return points(count).double().requires_grad_()


def mlp(*middle):
    torch.manual_seed(0)
    net = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(2, 3), *middle, nn.Tanh(), nn.Linear(3, 1)).double()
    net[1].bias.requires_grad_(False)
    net.register_parameter("unused", nn.Parameter(torch.ones(1)))
    return net


@pytest.mark.parametrize("threads", [False, True])
def test_gradients_reach_items_and_parameters(pool, threads):
    def gradients(mapper):
        net, x = mlp(), leaf()
        first, _, third = mapper(net, [part.sin() for part in x.split([1, 2, 3])])
        (first.sum() * third.square().sum()).backward()
        return first, x.grad, [parameter.grad for parameter in net.parameters()]

    with ThreadPoolExecutor(2) as threaded:
        assert_close(gradients(partial(process_map, executor=threaded if threads else pool)), gradients(map))


def energy_and_force(x):
    return {"energy": x.sin().sum(), "force": [-slope(torch.sin, x)], "count": torch.tensor(len(x)), "name": "a"}


def test_structured_result_with_a_derivative_taken_in_the_worker(pool):
    x = leaf()
    results = process_map(energy_and_force, x.split(2), pool)
    sum(result["energy"] + 2 * result["force"][0].sum() for result in results).backward()
    assert_close(x.grad, x.cos() + 2 * x.sin())
    assert [(result["count"], result["name"]) for result in results] == [(2, "a")] * 3


def noisy(x):
    return nn.functional.dropout(x) * random.random() * np.random.rand()


def test_random_function_gets_the_gradient_of_the_pass_that_ran(pool):
    x = torch.ones(4, 50, dtype=torch.float64, requires_grad=True)
    torch.manual_seed(0)
    y = torch.stack(process_map(noisy, x, pool))
    y.sum().backward()
    assert_close(x.grad, y)
    assert len({tuple(row.tolist()) for row in y}) == 4
    torch.manual_seed(0)
    assert_close(torch.stack(process_map(noisy, x, pool)), y)


def test_parameters_changed_before_backward_do_not_change_the_gradient(pool):
    net, x = nn.Linear(2, 1).double(), leaf(1)
    expected, (y,) = net.weight.detach().clone(), process_map(net, [x], pool)
    nn.init.zeros_(net.weight)
    y.sum().backward()
    assert_close(x.grad, expected)


def test_graph_exists_only_where_one_process_has_one(pool):
    net, x = mlp(), leaf()
    with torch.no_grad():
        assert not process_map(net, [x], pool)[0].requires_grad
    with input_grad_mode(net):
        constant, variable = process_map(net, [x.detach(), x], pool)
        assert (constant.requires_grad, variable.requires_grad) == (False, True)
        assert_close(torch.autograd.grad(variable.sum(), x), torch.autograd.grad(net(x.clone()).sum(), x))
    assert process_map(net, [], pool) == []


def test_only_the_kept_parameters_of_a_frozen_model_get_gradients(pool):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    x = torch.rand(3, 2)
    with input_grad_mode(net, keep_trainable="1.*"):
        got = torch.autograd.grad(process_map(net, [x], pool)[0].sum(), net[1].weight)
    assert_close(got, torch.autograd.grad(net(x).sum(), net[1].weight))


def meeting(folder, x):
    """Returns only if another worker is in the same pass at the same time."""

    def meet(name):
        Path(folder, f"{name}{os.getpid()}").touch()
        deadline = time.monotonic() + 60
        while len(list(Path(folder).glob(f"{name}*"))) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    meet("forward")
    y = 2 * x
    y.register_hook(lambda _: meet("backward"))
    return y


def test_both_passes_run_in_parallel(pool, tmp_path):
    x = leaf(2)
    sum(process_map(partial(meeting, tmp_path), x, pool)).sum().backward()
    assert x.grad.tolist() == [[2, 2]] * 2


def failing(x):
    raise KeyError("bad row")


def with_global(x):
    return x * TRAINABLE


def unseeded(x):
    return x * np.random.default_rng().random()


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (failing, KeyError, "bad row"),
        (lambda x: x, TypeError, "Cannot pickle `fn`"),
        (with_global, ValueError, "gradient would be lost"),
        (partial(torch.mul, 2 * TRAINABLE), ValueError, "gradient would be lost"),
        (mlp().forward, ValueError, "gradient would be lost"),
        (mlp(nn.BatchNorm1d(3)), ValueError, "changed its buffer '2.running_mean'"),
        (unseeded, RuntimeError, "another result when backward ran it again"),
    ],
)
def test_error_reaches_the_caller_and_the_pool_lives_on(pool, fn, error, message):
    with pytest.raises(error, match=message):
        process_map(fn, [leaf()], pool)[0].sum().backward()
    assert process_map(torch.neg, [torch.ones(())], pool) == [-1]


def test_second_derivative_raises(pool):
    x = leaf()
    (first,) = torch.autograd.grad(process_map(torch.sin, [x * x], pool)[0].sum(), x, create_graph=True)
    assert_close(first, 2 * x * (x * x).cos())
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(first.sum(), x)


def faint_and_unseeded(x):
    return 1e-8 * unseeded(x).float()


def test_small_result_that_cannot_be_repeated_raises(pool):
    with pytest.raises(RuntimeError, match="another result"):
        sum(process_map(faint_and_unseeded, leaf(2), pool)).sum().backward()


def test_graph_of_the_gradients_is_linear_in_the_items(pool):
    x = leaf(40)
    (gradient,) = torch.autograd.grad(sum(process_map(torch.sin, x, pool)).sum(), x, create_graph=True)
    assert sum(len(node.next_functions) for node in nodes_behind(gradient)) < 20 * len(x)


def default_dtype(_):
    return torch.ones(1)


def test_a_worker_has_the_default_dtype_of_the_caller(pool):
    torch.set_default_dtype(torch.float64)
    try:
        assert process_map(default_dtype, [leaf()], pool)[0].dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_thread_has_the_grad_mode_of_the_caller():
    with ThreadPoolExecutor(1) as threads, torch.no_grad():
        assert not process_map(torch.sin, [TRAINABLE], threads)[0].requires_grad
