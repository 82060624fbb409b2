"""Without ``seed`` a program draws what it draws on stock Lightning. With one, every evaluation draws the same."""

import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, random_split

from lightning_inputgrad import InputGradCallback
from tests.support.models import loader, module, points, trainer


def draw(device="cpu"):
    return torch.rand((), dtype=torch.float64, device=device).item(), np.random.rand(), random.random()


def states():
    numpy = np.random.get_state()
    return torch.get_rng_state().tolist(), numpy[1].tolist(), numpy[2], random.getstate()


def draws_of_a_fit(callbacks, data, **options):
    def note(self, *_):
        drawn.append(draw(self.device))

    drawn = []
    hooks = dict.fromkeys(["on_train_batch_start", "on_validation_epoch_start", "on_validation_end"], note)
    model = module(pl, step=lambda self, x: drawn.append((x.tolist(), draw(self.device))), **hooks)
    pl.seed_everything(0)
    trainer(pl, *callbacks, max_epochs=2, val_check_interval=2, **options).fit(model, loader(8, shuffle=True), data)
    return drawn, states()


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("plugin", [{}, {"ordered": True}], ids=str)
@pytest.mark.parametrize("options", [{}, {"shuffle": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*shuffling enabled")
def test_a_fit_draws_what_it_draws_on_stock(accelerator, plugin, options):
    ours = draws_of_a_fit([InputGradCallback(**plugin)], loader(3, **options), accelerator=accelerator)
    assert ours == draws_of_a_fit([], loader(3, **options), accelerator=accelerator)


@pytest.mark.parametrize("plugin", [{}, {"seed": 1}, {"ordered": True, "seed": 1}], ids=str)
def test_a_random_split_in_both_loader_hooks_does_not_leak(plugin):
    def part(index):
        return DataLoader(random_split(range(20), [14, 6])[index], 7)

    trained, validated = set(), set()
    model = module(
        pl,
        step=lambda self, x: validated.update(x.tolist()),
        training_step=lambda self, x, _: trained.update(x.tolist()) or self.net(points(1)).sum(),
        train_dataloader=lambda self: part(0),
        val_dataloader=lambda self: part(1),
    )
    trainer(pl, InputGradCallback(**plugin), max_epochs=2).fit(model)
    assert validated == set(range(20)) - trained


def test_a_seed_repeats_each_evaluation_and_leaves_the_program_its_own_numbers():
    drawn = []
    model = module(
        pl, step=lambda _, x: drawn.append((x.tolist(), *draw())), on_test_epoch_end=lambda _: drawn.append(draw())
    )
    for seed in (0, 1):
        pl.seed_everything(seed)
        before = states()
        data = DataLoader(range(40), 20, sampler=SubsetRandomSampler(range(40)))
        trainer(pl, InputGradCallback(seed=5)).test(model, data, verbose=False)
        assert states() == before
    assert drawn[:3] == drawn[3:]
    assert len({number for numbers in drawn for number in numbers[-3:]}) == 9


def test_under_a_seed_checkpoints_and_end_hooks_see_the_generators_of_training():
    seen = []
    names = ["on_train_batch_end", "on_save_checkpoint", "on_validation_end"]
    model = module(
        pl,
        step=lambda self, x: draw(),
        on_validation_epoch_end=lambda self: self.trainer.save_checkpoint("inside.ckpt"),
        **dict.fromkeys(names, lambda *_: seen.append(states())),
    )
    trainer(pl, InputGradCallback(seed=0), num_sanity_val_steps=0).fit(model, loader(2), loader(1))
    assert seen == [seen[0]] * 3


def trained_numbers(validations, **hooks):
    torch.manual_seed(0)
    drawn = []
    model = module(pl, on_train_batch_start=lambda *_: drawn.append(torch.rand(()).item()), **hooks)
    options = {"val_check_interval": 1, "limit_val_batches": validations, "num_sanity_val_steps": 0}
    trainer(pl, InputGradCallback(seed=0), **options).fit(model, loader(4), loader(1))
    return drawn


def test_under_a_seed_one_from_an_end_hook_lasts():
    expected = torch.rand((), generator=torch.Generator().manual_seed(7)).item()
    assert trained_numbers(1, on_validation_end=lambda self: torch.manual_seed(7))[1] == expected


def test_under_a_seed_hooks_that_save_and_restore_the_state_leave_training_alone():
    saved = []
    hooks = {
        "on_validation_start": lambda self: saved.append(torch.get_rng_state()) or torch.manual_seed(1),
        "on_validation_end": lambda self: torch.set_rng_state(saved.pop()),
    }
    assert trained_numbers(1, **hooks) == trained_numbers(0)


def test_under_a_seed_an_error_leaves_the_generators_to_training():
    def fail(self, x):
        raise ValueError("bad sample")

    seen = []
    model = module(pl, step=fail, on_train_batch_end=lambda *_: seen.append(states()))
    with pytest.raises(ValueError, match="bad sample"):
        trainer(pl, InputGradCallback(seed=0), num_sanity_val_steps=0).fit(model, loader(2), loader(1))
    assert seen == [states()]
