"""A program with blocks of its own gets one clear meaning, or an error that names the choice."""

import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_inputgrad import InputGradCallback
from tests.support.models import callback, loader, module, points, trainer, true_score, true_slope


def guided(self, x):
    for _ in range(3):
        drift = self.net(x)
        with torch.enable_grad():
            pull = torch.autograd.grad((x.requires_grad_() - drift).square().sum(), x)[0]
        x = x - 0.1 * drift - 0.05 * pull
    return x.numpy().tolist()


def test_without_enable_grad_a_sampler_equals_stock_lightning():
    expected = trainer(pl, inference_mode=False).predict(module(pl, step=guided), loader())
    assert trainer(pl, InputGradCallback(enable_grad=False)).predict(module(pl, step=guided), loader()) == expected


@pytest.mark.parametrize(("options", "expected"), [([False], False), ([False, None], False), ([None, True], True)])
def test_enable_grad_reaches_steps_hooks_and_data(options, expected):
    def note(*_):
        seen.add((torch.is_grad_enabled(), torch.is_inference_mode_enabled()))

    seen = set()
    model = module(pl, step=note, **dict.fromkeys(["on_test_start", "on_test_batch_end", "on_test_epoch_end"], note))
    callbacks = [InputGradCallback(enable_grad=option) for option in options]
    trainer(pl, *callbacks).test(model, DataLoader(points(2), collate_fn=note), verbose=False)
    assert seen == {(expected, False)}


def trace_of(call):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        call()
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("step", "options", "note"),
    [
        (guided, {}, "two meanings"),
        (guided, {"enable_grad": True}, "pass `enable_grad=False`"),
        (lambda self, x: x.requires_grad_().add_(1), {}, "pass `enable_grad=False`"),
        (None, {"enable_grad": False}, "With `enable_grad=False`"),
        (lambda self, x: torch.optim.SGD([p for p in self.parameters() if p.requires_grad]), {}, "`keep_trainable`"),
    ],
)
def test_errors_name_the_option(step, options, note):
    assert note in trace_of(lambda: trainer(pl, InputGradCallback(**options)).predict(module(pl, step=step), loader()))


@pytest.mark.parametrize("hook", ["on_predict_start", "on_predict_batch_end"])
def test_grad_mode_comes_back_after_a_hook_turned_it_off(hook):
    hooks = callback(pl, **{hook: lambda *_: torch.set_grad_enabled(False)})
    got = trainer(pl, InputGradCallback(), hooks).predict(module(pl), loader(5))
    assert_close(torch.cat(got), true_score(points(5)))


# --- Two meanings ---


def both_sides(block):
    def step(self, x):
        outside = self.net(x.requires_grad_())
        return block(lambda: torch.autograd.grad((outside + x.square()).sum(), x)[0])

    return step


def inside(make):
    def block(call):
        with make():
            return call()

    return block


def by_hand(call):
    before = torch.is_grad_enabled()
    torch.set_grad_enabled(True)
    result = call()
    torch.set_grad_enabled(before)
    return result


def in_a_backward_pass(self, x):
    outside = self.net(x.requires_grad_())
    with torch.enable_grad():
        (outside + x.square()).sum().backward()
    return x.grad


def after_a_block_by_hand(self, x):
    by_hand(lambda: None)
    return both_sides(by_hand)(self, x)


def after_torchs_own_derivative(self, x):
    torch.func.grad(torch.sum)(x)
    return in_a_backward_pass(self, x)


def through_compiled_code(self, x):
    outside = torch.compile(self.net, backend="aot_eager")(x.requires_grad_())
    with torch.enable_grad():
        return torch.autograd.grad((outside + x.square()).sum(), x)[0]


TWO_MEANINGS = {
    "enable_grad": both_sides(inside(torch.enable_grad)),
    "set_grad_enabled": both_sides(inside(lambda: torch.set_grad_enabled(True))),
    "inference_mode": both_sides(inside(lambda: torch.inference_mode(False))),
    "decorator": both_sides(lambda call: torch.enable_grad()(call)()),
    "setter as a decorator": both_sides(lambda call: torch.set_grad_enabled(True)(call)()),
    "restored by hand": after_a_block_by_hand,
    "backward": in_a_backward_pass,
    "after torch.func": after_torchs_own_derivative,
    "compiled": through_compiled_code,
}
ACCELERATORS = pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def predicted(step, *callbacks, **options):
    return torch.cat(trainer(pl, *callbacks, **options).predict(module(pl, step=step), loader()))


@pytest.mark.parametrize("name", TWO_MEANINGS)
def test_two_meanings_raise_until_the_user_picks_one(name):
    step, x = TWO_MEANINGS[name], points(5)
    with pytest.raises(RuntimeError, match=r"two meanings.*enable_grad=False.*enable_grad=True"):
        predicted(step, InputGradCallback())
    assert_close(predicted(step, InputGradCallback(enable_grad=False)), 2 * x)
    assert_close(predicted(step, InputGradCallback(enable_grad=True)), 2 * x + 2 * true_slope(x))


@torch.enable_grad()
def derivative(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def helper_with_a_block(self, x):
    u = self.net(x.requires_grad_())
    return derivative(derivative(u, x) * x, x)


def unrolled(self, x):
    moved = x.requires_grad_()
    for _ in range(3):
        with torch.enable_grad():
            force = derivative(self.net(moved), moved)
        moved = moved - 0.1 * force
    return torch.autograd.grad(moved.square().sum(), x)[0]


def curvature_after_unrelated_nodes(self, x):
    """On a GPU, the numbers that the backward thread gives its nodes overlap those of the nodes outside."""
    unrelated = torch.ones(1, requires_grad=True)
    for _ in range(300):
        unrelated = unrelated * 1
    with torch.enable_grad():
        return derivative(derivative(self.net(x.requires_grad_()), x) * x, x)


def turned_on_in_each_batch(self, x):
    torch.set_grad_enabled(True)
    return both_sides(inside(torch.enable_grad))(self, x)


@ACCELERATORS
@pytest.mark.parametrize(
    "step", [helper_with_a_block, unrolled, curvature_after_unrelated_nodes, turned_on_in_each_batch]
)
def test_one_meaning_is_that_of_plain_torch(step, accelerator):
    # In a thread of its own, which numbers its nodes from 0 as that of a GPU does.
    with ThreadPoolExecutor(1) as pool:
        got = pool.submit(predicted, step, InputGradCallback(), accelerator=accelerator).result()
    assert_close(got, step(module(pl), points(5)))


def test_grad_mode_that_a_hook_has_turned_on_holds_for_the_steps():
    model = module(pl, step=TWO_MEANINGS["enable_grad"], on_predict_start=lambda _: torch.set_grad_enabled(True))
    expected = trainer(pl, inference_mode=False).predict(model, loader())
    assert_close(trainer(pl, InputGradCallback()).predict(model, loader()), expected)


@pytest.mark.parametrize("has_block", [False, True])
def test_any_error_after_a_block_names_the_option(has_block):
    def step(self, x):
        with torch.enable_grad() if has_block else torch.no_grad():
            pass
        raise ValueError("no memory left")

    said = trace_of(lambda: predicted(step, InputGradCallback()))
    assert ("pass `enable_grad=False`" in said) == has_block


def test_other_threads_are_not_checked_and_torch_is_left_as_it_was():
    def step(self, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(TWO_MEANINGS["enable_grad"], self, x).result()

    owners = torch.enable_grad, torch.set_grad_enabled, torch.inference_mode, torch.optim.Optimizer, nn.Parameter
    before = [dict(vars(owner)) for owner in (*owners, torch.autograd)]
    assert_close(predicted(step, InputGradCallback()), 2 * points(5) + 2 * true_slope(points(5)))
    assert [dict(vars(owner)) for owner in (*owners, torch.autograd)] == before


def test_compiled_code_with_a_block_gets_no_graph_break():
    def energy(x):
        with torch.enable_grad():
            y = x.sin()
        with torch.no_grad(), torch.set_grad_enabled(False):
            return y * 2

    compiled = torch.compile(energy, backend="eager", fullgraph=True)
    assert_close(predicted(lambda self, x: compiled(x), InputGradCallback()), 2 * points(5).sin())
