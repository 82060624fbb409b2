"""A step or hook that trains gets what plain torch gives, or an error that names ``keep_trainable``."""

import copy
import pickle
import signal
import sys

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.testing import assert_close

import lightning_inputgrad
from lightning_inputgrad import InputGradCallback, input_grad_mode, ops
from tests.support.models import Wave, flags, loader, module, points, trainer, weights


def tune(net, optimizer, x):
    for _ in range(2):
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()
    return net(x)


def new_optimizer(self, x):
    return tune(self.net, torch.optim.Adam(self.net.parameters(), 0.1), x)


def older_optimizer(self, x):
    return tune(self.net, self.older, x)


def tuned_copy(self, x):
    net = copy.deepcopy(copy.deepcopy(self.net)).double()
    return tune(net, torch.optim.SGD(net.parameters(), 0.1), x.double())


def copy_with_a_frozen_part(self, x):
    net = copy.deepcopy(self.net)
    net.head.weight.requires_grad = False
    return tune(net, torch.optim.SGD(net.parameters(), 0.1), x)


def copy_chosen_by_its_flags(self, x):
    net = nn.Sequential(copy.deepcopy(self.net), nn.PReLU(device=x.device))
    return tune(net, torch.optim.SGD([weight for weight in net.parameters() if weight.requires_grad], 0.1), x)


def filtered_for_the_optimizer(self, x):
    net = nn.Sequential(self.net, nn.PReLU(device=x.device))
    return tune(
        net, torch.optim.SGD([{"params": filter(lambda weight: weight.requires_grad, net.parameters())}], 0.1), x
    )


def chosen_by_hand(self, x):
    self.requires_grad_(False).net.head.bias.requires_grad_()
    self.net(x).sum().backward()
    self.older.step()
    self.zero_grad()
    return self.net(x)


def saliency(self, x):
    self.net(x.requires_grad_()).sum().backward()
    return x.grad


def zeroed_in_every_way(self, x):
    for zero in (torch.Tensor.zero_, lambda grad: grad.data.fill_(0), lambda grad: grad.detach_().mul_(0)):
        saliency(self, x)
        for parameter in self.parameters():
            zero(parameter.grad)
        assert nn.utils.clip_grad_norm_(self.parameters(), 1) == 0
    saliency(self, x)
    self.double().float().zero_grad(set_to_none=False)
    return x.grad


def compiled_after_a_backward_pass(self, x):
    saliency(self, x)
    pickle.dumps(self.net)
    return torch.compile(self.net, backend="eager")(x)


def build(step, **hooks):
    model = module(pl, step=step, **hooks)
    model.older = torch.optim.Adam(model.parameters(), 0.1)
    return model


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "step",
    [
        *(new_optimizer, older_optimizer, tuned_copy, copy_with_a_frozen_part, chosen_by_hand, zeroed_in_every_way),
        *(copy_chosen_by_its_flags, filtered_for_the_optimizer),
    ],
)
def test_equals_plain_torch(step, accelerator):
    ours, plain = build(step), build(step)
    got = trainer(pl, InputGradCallback(), accelerator=accelerator).predict(ours, loader())
    assert_close((got, weights(ours)), ([step(plain, x) for x in loader()], weights(plain)))
    assert all(parameter.requires_grad and parameter.grad is None for parameter in ours.parameters())


def test_stand_ins_do_not_disturb_the_compiler():
    torch.compiler.reset()
    got = trainer(pl, InputGradCallback()).predict(build(compiled_after_a_backward_pass), loader())
    assert_close(torch.cat(got), Wave()(points(5)))


def zeroed_after_the_forward_pass(self, x):
    loss = self.net(x.requires_grad_()).sum()
    self.older.zero_grad()
    loss.backward()
    self.older.step()


USES = {
    "older optimizer": lambda self: self.older.step(),
    "by hand": lambda self: self.net.head.bias.data.sub_(self.net.head.bias.grad.clone()),
    "norm": lambda self: nn.utils.clip_grad_norm_(self.parameters(), 1),
    "numpy": lambda self: self.net.head.bias.grad.cpu().numpy(),
    "late thaw": lambda self: zeroed_after_the_forward_pass(self, points(2)),
}


@pytest.mark.parametrize("place", ["step", "hook", "context manager"])
@pytest.mark.parametrize("use", USES)
def test_using_a_gradient_that_freezing_took_away_raises_and_changes_nothing(use, place):
    def run():
        if place == "context manager":
            with input_grad_mode(model):
                step(model, points(2))
        else:
            trainer(pl, InputGradCallback()).predict(model, loader())

    def step(self, x):
        saliency(self, x)
        return 0 if place == "hook" else USES[use](self)

    model = build(step, on_predict_epoch_end=USES[use])
    with pytest.raises(RuntimeError, match="keep_trainable"):
        run()
    assert_close(weights(model), weights(Wave()))
    assert not model.older.state
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


def test_the_thaw_ends_with_its_step_or_hook_and_spares_what_the_user_froze():
    def step(self, x):
        seen.append(list(flags(self).values()))
        self.older.zero_grad()
        seen.append(list(flags(self).values()))
        return self.net(x).numpy()

    seen, model = [], build(step, on_predict_start=lambda self: self.older.zero_grad())
    model.net.head.bias.requires_grad_(False)
    trainer(pl, InputGradCallback()).predict(model, loader(4))
    assert seen == [[False, False], [True, False]] * 2


def test_a_copy_that_outlives_the_evaluation_has_the_users_flags():
    with input_grad_mode(Wave()) as net:
        kept = copy.deepcopy(net)
        saliency(module(pl, kept), points(2))
    assert [(parameter.requires_grad, parameter.grad) for parameter in kept.parameters()] == [(True, None)] * 2


def test_a_copy_stays_frozen_under_the_compiler_and_ops_and_torch_is_left_as_it_was():
    torch.compiler.reset()
    with input_grad_mode(Wave()) as net:
        kept = copy.deepcopy(net)
        assert not torch.compile(kept, backend="eager", fullgraph=True)(points(2)).requires_grad
        assert not ops.laplacian(kept, points(2)).requires_grad
        assert not any(flags(net).values())
    assert "requires_grad" not in vars(nn.Parameter)


def test_tuning_a_part_that_stock_lightning_would_leave_alone_has_two_meanings():
    def step(self, x):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        features = self.net(x)
        with torch.enable_grad():
            self.top(features).sum().backward()
        optimizer.step()

    model = build(step)
    model.top = nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="two meanings"):
        trainer(pl, InputGradCallback()).predict(model, loader())


def _state(model):
    backends = torch.backends.cuda.flash_sdp_enabled(), torch.backends.mha.get_fastpath_enabled()
    patches = dict(vars(nn.Parameter)), dict(vars(torch.enable_grad)), len(_global_optimizer_pre_hooks)
    return flags(model), backends, patches, torch.autograd._engine_run_backward, torch._C._len_torch_function_stack()


@pytest.mark.parametrize("seed", range(4))
def test_ctrl_c_at_any_line_of_ours_leaves_nothing_changed(seed):
    def run(target):
        def trace(frame, event, _):
            nonlocal lines
            if not frame.f_code.co_filename.startswith(lightning_inputgrad.__path__[0]):
                return None
            lines += event == "line"
            if lines == target and event == "line":
                signal.raise_signal(signal.SIGINT)
            return trace

        lines, lightning = 0, trainer(pl, InputGradCallback())
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Lightning ignores it after the first one
        sys.settrace(trace)
        try:
            lightning.predict(model, loader(2))
        except (SystemExit, KeyboardInterrupt):
            pass
        finally:
            sys.settrace(None)
            signal.signal(signal.SIGINT, signal.default_int_handler)
        return lines

    model = module(pl)
    before = _state(model)
    for target in range(1 + 7 * seed, run(None), 29):
        run(target)
        assert _state(model) == before, target
