"""Each validation in ``fit`` has a stream of random numbers of its own."""

import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from lightning_inputgrad import InputGradCallback
from tests.support.models import loader, module, trainer


def draws(seed=0, accelerator="cpu", ckpt_path=None, seeds_torch=True, **options):
    def draw(self):
        return torch.rand((), dtype=torch.float64, device=self.device).item(), np.random.rand(), random.random()

    def training_step(self, x, batch_idx):
        trained.extend(draw(self) if batch_idx == 0 else ())  # so none between some of the validations
        return self.net(x).sum()

    trained, validated = [], []
    model = module(pl, step=lambda self, x: validated.extend(draw(self)), training_step=training_step)
    np.random.seed(seed)
    random.seed(seed)
    torch.manual_seed(seed) if seeds_torch else torch.seed()
    options = {"max_epochs": 2, "val_check_interval": 1, "accumulate_grad_batches": 2} | options
    lightning = trainer(pl, InputGradCallback(), accelerator=accelerator, **options)
    lightning.fit(model, loader(8), loader(1), ckpt_path=ckpt_path)
    return trained, validated, lightning


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fresh_reproducible_and_apart_from_training(accelerator):
    trained, validated, _ = draws(accelerator=accelerator)
    assert len({round(value, 7) for value in trained + validated}) == len(trained + validated)
    assert trained == draws(accelerator=accelerator, limit_val_batches=0)[0]
    assert validated == draws(accelerator=accelerator)[1]
    assert set(validated).isdisjoint(draws(seed=1, accelerator=accelerator)[1])


def test_the_same_after_resuming():
    saver = {"enable_checkpointing": True}
    path = draws(max_epochs=1, val_check_interval=1.0, **saver)[2].checkpoint_callback.best_model_path
    resumed, straight = (draws(ckpt_path=own, max_epochs=3, val_check_interval=1.0)[1] for own in (path, None))
    assert resumed[-6:] == straight[-6:]


def test_numpy_and_python_follow_their_own_seeds_if_torch_has_none():
    first, second = (draws(seeds_torch=False)[1] for _ in range(2))
    assert (first[1::3], first[2::3]) == (second[1::3], second[2::3])


def states():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )


def test_fits_in_a_row_validate_with_new_numbers():
    drawn = []
    model = module(pl, step=lambda self, x: drawn.extend([torch.rand(()).item(), np.random.rand(), random.random()]))
    for _ in range(3):
        trainer(pl, InputGradCallback(), num_sanity_val_steps=0).fit(model, loader(2), loader(1))
    assert len(set(drawn)) == 9


def test_checkpoints_and_end_hooks_see_the_generators_of_training():
    seen = []
    notes = dict.fromkeys(
        ["on_train_batch_end", "on_save_checkpoint", "on_validation_end"], lambda *_: seen.append(states())
    )
    model = module(
        pl,
        step=lambda self, x: (np.random.rand(), random.random()),
        on_validation_epoch_end=lambda self: self.trainer.save_checkpoint("inside.ckpt"),
        **notes,
    )
    trainer(pl, InputGradCallback(), num_sanity_val_steps=0).fit(model, loader(2), loader(1))
    assert seen == [seen[0]] * 3


def trained_numbers(validations, **hooks):
    torch.manual_seed(0)
    drawn = []
    model = module(pl, on_train_batch_start=lambda *_: drawn.append(torch.rand(()).item()), **hooks)
    options = {"val_check_interval": 1, "limit_val_batches": validations, "num_sanity_val_steps": 0}
    trainer(pl, InputGradCallback(), **options).fit(model, loader(4), loader(1))
    return drawn


def test_a_seed_from_an_end_hook_lasts():
    expected = torch.rand((), generator=torch.Generator().manual_seed(7)).item()
    assert trained_numbers(1, on_validation_end=lambda self: torch.manual_seed(7))[1] == expected


def test_hooks_that_save_and_restore_the_state_leave_training_alone():
    saved = []
    hooks = {
        "on_validation_start": lambda self: saved.append(torch.get_rng_state()) or torch.manual_seed(1),
        "on_validation_end": lambda self: torch.set_rng_state(saved.pop()),
    }
    assert trained_numbers(1, **hooks) == trained_numbers(0)


def test_the_same_after_resuming_with_the_generator_from_the_checkpoint():
    def fit(epochs, ckpt_path=None):
        torch.manual_seed(0)
        drawn = []
        model = module(
            pl,
            step=lambda self, x: drawn.append(torch.rand(()).item()),
            on_save_checkpoint=lambda self, checkpoint: checkpoint.update(rng=torch.get_rng_state()),
            on_load_checkpoint=lambda self, checkpoint: torch.set_rng_state(checkpoint["rng"]),
        )
        lightning = trainer(pl, InputGradCallback(), max_epochs=epochs)
        lightning.fit(model, loader(4), loader(1), ckpt_path=ckpt_path)
        lightning.save_checkpoint(f"{epochs}.ckpt")
        return drawn[-1]

    fit(1)
    assert fit(3, "1.ckpt") == fit(3)


def test_an_error_in_validation_leaves_the_generators_to_training():
    def fail(self, x):
        raise ValueError("bad sample")

    seen = []
    model = module(pl, step=fail, on_train_batch_end=lambda *_: seen.append(states()))
    with pytest.raises(ValueError, match="bad sample"):
        trainer(pl, InputGradCallback(), num_sanity_val_steps=0).fit(model, loader(2), loader(1))
    assert seen == [states()]


def test_a_seed_from_the_start_of_training_reaches_validation():
    def validated(seed):
        torch.manual_seed(0)
        drawn = []
        hooks = {"step": lambda *_: drawn.append(torch.rand(())), "on_train_start": lambda _: torch.manual_seed(seed)}
        trainer(pl, InputGradCallback(), num_sanity_val_steps=0).fit(module(pl, **hooks), loader(2), loader(1))
        return drawn

    assert validated(1) == validated(1) != validated(2)


def test_fits_in_a_row_get_new_points_from_a_loader_that_draws():
    seen = []
    model = module(
        pl,
        step=lambda self, x: seen.append(x.item()),
        val_dataloader=lambda self: torch.utils.data.DataLoader(np.random.rand(1)),
    )
    for _ in range(3):
        trainer(pl, InputGradCallback(), limit_train_batches=1).fit(model, loader(2))
    assert len(set(seen)) == 3


def test_a_loader_that_draws_leaves_training_alone_without_a_sanity_check():
    def numbers(validations):
        torch.manual_seed(0)
        drawn = []
        model = module(
            pl,
            val_dataloader=lambda self: torch.utils.data.DataLoader(torch.rand(2, 2)),
            on_train_batch_start=lambda *_: drawn.append(torch.rand(()).item()),
        )
        trainer(pl, InputGradCallback(), limit_val_batches=validations, num_sanity_val_steps=0).fit(model, loader(4))
        return drawn

    assert numbers(1) == numbers(0)


def test_a_seed_repeats_each_evaluation_and_leaves_the_program_its_own_numbers():
    def draw(*_):
        drawn.append((torch.rand(()).item(), np.random.rand(), random.random()))

    drawn, model = [], module(pl, step=draw, on_test_epoch_end=draw)
    for seed in (0, 1):
        pl.seed_everything(seed)
        before = states()
        trainer(pl, InputGradCallback(seed=5)).test(model, loader(4), verbose=False)
        assert states() == before
    assert drawn[:3] == drawn[3:]
    assert len({number for numbers in drawn for number in numbers}) == 9
