"""``ResidualMap``, ``Parity`` and ``PlotCallback``."""

import math
import pickle
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torchmetrics import MetricCollection

from lightning_inputgrad import InputGradCallback, PlotCallback
from lightning_inputgrad.metrics import Parity, ResidualMap
from tests.support.models import loader, module, points, slope, trainer, true_slope
from tests.support.ranks import ddp_trainer, on_ranks


def drawn(metric):
    """The dots of the plot, in a fixed order."""
    dots = np.asarray(metric.plot()[1].collections[0].get_offsets())
    return dots[np.lexsort(dots.T)]


def filled(metric, *tensors, size=10**9):
    for parts in zip(*(tensor.split(size) for tensor in tensors), strict=True):
        metric.update(*parts)
    return metric


@pytest.mark.parametrize("shape", [(50,), (50, 1), (50, 3), (5, 10, 2)], ids=str)
@pytest.mark.parametrize("components", [(), (2,)], ids=str)
def test_the_worst_points_come_after_those_that_are_not_finite(shape, components):
    x, residual = torch.rand(shape), torch.randn(50, *components)
    residual[30], residual[8] = math.nan, 1e30
    leading = shape[:-1] or shape
    metric = filled(ResidualMap(worst=4, keep=5), x, residual.view(*leading, *components), size=3)
    order = residual.view(50, -1).double().norm(dim=1).nan_to_num(math.inf).argsort(descending=True)[:4]
    expected = {"points": x.view(50, -1)[order], "residual": residual[order]}
    assert_close(metric.compute(), expected, check_dtype=False, equal_nan=True)
    assert order[:2].tolist() == [30, 8]
    assert [text.get_text() for text in metric.plot()[1].get_legend().get_texts()] == ["worst", "not finite"]


@pytest.mark.parametrize("kind", [ResidualMap, Parity])
def test_the_sample_is_bounded_even_and_the_same_for_any_batches(kind):
    grid = torch.cartesian_prod(torch.arange(64.0), torch.arange(64.0))
    # Two targets only, so that those alone cannot choose the sample.
    data = (grid, torch.ones(4096)) if kind is ResidualMap else (torch.arange(4096.0) / 64, grid[:, 1] % 2)
    whole, order = filled(kind(keep=400), *data), torch.randperm(4096)
    parts = kind(keep=400)
    for chosen in order.split(37):
        parts(*(tensor[chosen] for tensor in data))
        assert sum(part.numel() for part in parts.rows) < 3000
    assert_close(drawn(parts), drawn(whole), rtol=0, atol=0)
    assert_close(parts.compute(), whole.compute())
    counts, _ = np.histogram(drawn(whole)[:, int(kind is Parity)], bins=4, range=(0, 64))
    assert counts.sum() == 400
    assert counts.min() > 70


def test_parity_counts_every_entry_of_ragged_forces():
    target = [torch.randn(atoms, 3) for atoms in (2, 5, 0, 3)]
    preds = [part + torch.randn_like(part) for part in target]
    metric = Parity(keep=4).to(torch.bfloat16)
    metric.update(preds[:3], target[:3])
    metric.update(preds[3].requires_grad_(), target[3])
    error = (torch.cat(preds) - torch.cat(target)).detach().double()
    assert_close(
        pickle.loads(pickle.dumps(metric)).compute(), {"mae": error.abs().mean(), "rmse": error.square().mean().sqrt()}
    )
    metric.update(torch.tensor([math.nan]), torch.ones(1))
    assert metric.compute()["mae"].isnan()


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
@pytest.mark.parametrize("kind", [ResidualMap, Parity])
@pytest.mark.parametrize("value", [None, 0.0, math.nan])
def test_nothing_zeros_and_nan_can_be_drawn(kind, value, tmp_path):
    metric = kind()
    if value is not None:
        metric.update(torch.rand(3, 2), torch.full((3, 2), value))
    metric.plot()[0].savefig(tmp_path / "figure.png")
    assert (tmp_path / "figure.png").stat().st_size > 1000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ResidualMap(worst=0), "`worst` to be a positive integer, but got 0"),
        (lambda: Parity(keep=1.5), "`keep` to be a positive integer"),
        (lambda: PlotCallback(0), "`every_n_epochs` to be a positive integer"),
        (lambda: ResidualMap().update(torch.rand(4, 2), torch.rand(3)), r"shape \(4, \.\.\.\).* but got \(3,\)"),
        (lambda: ResidualMap().update([1.0], torch.rand(1)), "a tensor, but got list"),
        (
            lambda: filled(ResidualMap(), torch.rand(4, 2), torch.rand(4)).update(torch.rand(4, 3), torch.rand(4)),
            "as before",
        ),
        (lambda: Parity().update(torch.rand(4, 1), torch.rand(4)), "of the same shape"),
        (lambda: Parity().update([torch.rand(4)], []), "as many"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def plotting(pl, **methods):
    def step(self, x):
        self.where.update(x, slope(self.net, x)[:, 0])
        self.more["/tmp/a b"].update(slope(self.net, x), x)

    model = module(pl, step=step, **methods)
    model.where, model.more, model.idle = ResidualMap(worst=2), nn.ModuleDict({"/tmp/a b": Parity()}), Parity()
    return model


def pictures():
    return sorted(str(path) for path in Path().rglob("*.png"))


@pytest.mark.parametrize("resets_itself", [False, True])
def test_files_every_second_epoch_and_after_a_test(pl, resets_itself):
    hooks = {"on_validation_epoch_end": lambda self: self.where.reset()} if resets_itself else {}
    model, lightning = plotting(pl, **hooks), trainer(pl, InputGradCallback(), PlotCallback(2), max_epochs=3)
    lightning.fit(model, loader(4), loader(5))
    assert model.where.update_count == 0
    lightning.test(model, loader(5), verbose=False)
    names = ("more.%2Ftmp%2Fa%20b", "where")
    assert pictures() == [f"plots/{name}-{when}.png" for name in names for when in ("test-step=6", "validation-step=4")]


def test_a_metric_that_the_last_hook_updates_is_plotted():
    model = module(pytorch_lightning, on_test_epoch_end=lambda self: self.late.update(points(3), points(3)))
    model.late = Parity()
    trainer(pytorch_lightning, InputGradCallback(), PlotCallback()).test(model, loader(), verbose=False)
    assert pictures() == ["plots/late-test-step=0.png"]


def test_tensorboard_gets_the_figures(pl):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    loggers = [pl.loggers.CSVLogger("csv"), board := pl.loggers.TensorBoardLogger(".")]
    trainer(pl, InputGradCallback(), PlotCallback(), logger=loggers).fit(plotting(pl), loader(4), loader(5))
    (image,) = EventAccumulator(board.log_dir).Reload().Images("where")
    assert (image.step, image.width, pictures()) == (2, 600, [])


def test_a_missing_matplotlib_is_reported_at_once():
    with mock.patch.dict(sys.modules, {"matplotlib.figure": None}), pytest.raises(ImportError, match="pip install"):
        PlotCallback()


def _on_three_ranks(rank, count):
    def keep(self):
        self.seen = self.where.compute()["points"], self.more["/tmp/a b"].compute()["mae"].item()

    model = plotting(pytorch_lightning, on_test_epoch_end=keep)
    ddp_trainer(PlotCallback()).test(model, loader(count, 1), verbose=False)
    dist.barrier()
    return model.seen, len(pictures())


@pytest.mark.parametrize("count", [2, 7])
def test_all_ranks_together_and_some_of_them_empty(count):
    x = points(count)
    worst = x[true_slope(x)[:, 0].abs().topk(2).indices].double()
    assert_close(
        on_ranks(_on_three_ranks, 3, count),
        [((worst, (true_slope(x) - x).abs().mean().item()), 2)] * 3,
        rtol=1e-6,
        atol=0,
    )


def _without_the_plugin(rank):
    dist.init_process_group("gloo")
    metric = ResidualMap(keep=5)
    if rank:
        metric.update(points(20), points(20)[:, 0])
    return drawn(metric)


def test_torchmetrics_own_sync_takes_an_empty_rank():
    expected = drawn(filled(ResidualMap(keep=5), points(20), points(20)[:, 0]))
    assert_close(on_ranks(_without_the_plugin, 2), [expected] * 2)


@pytest.mark.gpu
def test_on_a_gpu():
    x = points(300)
    for kind in (ResidualMap, Parity):
        there, here = filled(kind(keep=20).cuda(), x.cuda(), 2 * x.cuda(), size=50), filled(kind(keep=20), x, 2 * x)
        assert_close(there.compute(), here.compute(), check_device=False)
        assert_close(drawn(there), drawn(here))


def test_a_metric_of_training_is_left_alone():
    def training_step(self, x, _):
        self.seen.update(x + 2, x)
        return self.net(x).sum()

    errors = []
    hooks = {"on_train_epoch_end": lambda self: errors.append(self.seen.compute()["mae"].item())}
    model = module(pytorch_lightning, training_step=training_step, **hooks)
    model.seen = Parity()
    trainer(pytorch_lightning, InputGradCallback(), PlotCallback(), max_epochs=2).fit(model, loader(4), loader(5))
    assert errors == pytest.approx([2, 2])
    assert pictures() == []


def test_the_metrics_of_a_collection_are_plotted_and_reset():
    model = module(pytorch_lightning, step=lambda self, x: self.both.update(x + 1, x))
    model.both = MetricCollection({"first": Parity(), "second": Parity()})
    for _ in range(2):
        trainer(pytorch_lightning, InputGradCallback(), PlotCallback()).test(model, loader(), verbose=False)
        assert pictures() == [f"plots/both.{name}-test-step=0.png" for name in ("first", "second")]
        assert [metric.update_count for metric in model.both.values()] == [0, 0]
        shutil.rmtree("plots")


def test_a_picture_has_its_name_as_its_title_and_the_names_on_its_axes(monkeypatch):
    figures = {}
    monkeypatch.setattr("lightning_inputgrad._plots._publish", lambda _, drawn: figures.update(drawn))
    model = module(pytorch_lightning, step=lambda self, x: self.where.update(x, x[:, 0]))
    model.where = ResidualMap(names="xt")
    trainer(pytorch_lightning, InputGradCallback(), PlotCallback()).test(model, loader(), verbose=False)
    axes = figures["where"].axes[0]
    assert (figures["where"].texts[0].get_text(), axes.get_xlabel(), axes.get_ylabel()) == ("where", "x", "t")


def test_small_residuals_in_one_dimension_keep_their_heights():
    x = torch.linspace(0, 1, 200)
    residual = 10 ** (9 * x - 9)
    assert_close(drawn(filled(ResidualMap(), x, residual))[:, 1], residual.double().numpy(), atol=0, rtol=1e-4)
