"""What a release stored still opens and works, and its signatures still take the same calls."""

import importlib
import json
import pickle
import re
import zipfile
from datetime import timedelta
from operator import attrgetter
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from pytorch_lightning.cli import LightningCLI
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import lightning_inputgrad as ig
from lightning_inputgrad import metrics, ops, remote
from lightning_inputgrad._options import options_of
from tests.released.write import Scored, parameters
from tests.support.models import PACKAGES, Stream, loader, module, points, trainer
from tests.support.ranks import ddp_trainer, on_ranks

# The stored metrics saw (3, 5), with the target (3, 4).
METRIC_VALUES = [0.2, 17**0.5, ((3**1.5 + 5**1.5) / 2) ** (1 / 1.5), 5]
# The stored options mark the first entry and keep the bias trainable.
FLAGS = [True, False, False, True]
UNSET = ("sync_timeout", "exact_sharding", "ordered", "stop_at_shortest", "enable_grad")


@pytest.fixture(params=["586fbcf", "1f49814", "11f6dcf", "1df9fcd"])
def release(request):
    return Path(__file__).with_name(request.param)


def load(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def pairs():
    return DataLoader(TensorDataset(points(1), points(1)))


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_checkpoint_restores_the_metrics_and_needs_no_plugin(release):
    model = Scored()
    model.load_state_dict(torch.load(release / "metrics.ckpt", weights_only=True)["state_dict"])
    assert [metric.compute().item() for metric in (model.error, *model.norms)] == pytest.approx(METRIC_VALUES)
    with zipfile.ZipFile(release / "metrics.ckpt") as archive:
        assert not any(b"inputgrad" in archive.read(name) for name in archive.namelist())


def test_pickled_metrics_go_on_counting(release):
    error, *norms = load(release, "metrics")
    assert [metric.compute().item() for metric in (error, *norms)] == pytest.approx(METRIC_VALUES)
    norms[-1].update(torch.tensor([-7.0]))
    assert norms[-1].compute() == 7


def test_callback(release):
    assert trainer(pl, load(release, "callback")).predict(Scored(), pairs()) == [FLAGS]


def _unpickled_strategy(rank, release, package):
    strategy = load(release, f"strategy_{package.removesuffix('.pytorch')}")
    lightning = ddp_trainer(package=package, strategy=strategy, limit_val_batches=0)
    model = module(importlib.import_module(package), torch.nn.Linear(2, 1), predict_step=Scored.predict_step)
    lightning.fit(model, loader(4))
    return lightning.global_step, lightning.predict(model, DataLoader(TensorDataset(points(2), points(2))))


@pytest.mark.parametrize("package", PACKAGES)
def test_strategy(release, package):
    assert on_ranks(_unpickled_strategy, 2, release, package) == [(1, [FLAGS])] * 2


def test_results_errors_and_functions(release):
    u = load(release, "derivatives")
    assert type(u) is type(ops.derivatives(torch.sin, points(1)))
    assert_close((u.value, u.jacobian, u.laplacian), tuple(map(torch.tensor, ([[40.0]], [[[60.0, 8.0]]], [[60.0]]))))
    with pytest.raises(ig.RankSyncError, match="Rank 1 failed"):
        raise load(release, "error")
    assert {ig.input_grad_mode, ops.derivatives, ops.divergence} < set(load(release, "functions"))


def _configured(rank, config):
    cli = LightningCLI(Scored, args=config, run=False, save_config_callback=None)
    return cli.trainer.predict(cli.model, DataLoader(TensorDataset(points(2), points(2))))


def read_config(path):
    # The file also lists every option of the Lightning and torch that wrote it.
    if pl.__version__ < "2.6" or torch.__version__ < "2.13":
        pytest.skip("written by a newer Lightning or torch")
    return yaml.safe_load(path.read_text())


def test_cli_config(release):
    assert on_ranks(_configured, 2, read_config(release / "config.yaml")) == [[FLAGS]] * 2


def _ordered(rank, release, package):
    if package is None:
        config = read_config(release / "ordered.yaml")
        lightning = LightningCLI(Scored, args=config, run=False, save_config_callback=None).trainer
        lightning.fit_loop.max_epochs, lightning.limit_val_batches = 1, 0
    else:
        strategy = load(release, f"ordered_{package.removesuffix('.pytorch')}")
        lightning = ddp_trainer(package=package, strategy=strategy, limit_val_batches=0)
    flavour = importlib.import_module(package or "pytorch_lightning")
    model = module(flavour, torch.nn.Linear(2, 1), predict_step=Scored.predict_step)
    lightning.fit(model, DataLoader(Stream(points(2 + rank))))
    searches = lightning.strategy._ddp_kwargs["find_unused_parameters"]
    return lightning.global_step, searches, lightning.predict(model, DataLoader(TensorDataset(points(3), points(3))))


@pytest.mark.parametrize("package", [*PACKAGES, pytest.param(None, id="config")])
@pytest.mark.parametrize("commit", ["1f49814", "11f6dcf", "1df9fcd"])
def test_ordered_and_stop_at_shortest(package, commit):
    release = Path(__file__).with_name(commit)
    if package is None:
        read_config(release / "ordered.yaml")
    assert on_ranks(_ordered, 2, release, package) == [(2, False, [FLAGS] * 3)] * 2


def test_signatures_only_gain_optional_parameters(release):
    for path, released in json.loads((release / "signatures.json").read_text()).items():
        module_name, name = path.split(":")
        if module_name.endswith(".lightning") and len(PACKAGES) == 1:
            continue
        value = attrgetter(name)(importlib.import_module(module_name))
        today = parameters(value.__init__ if isinstance(value, type) else value)
        # These now default to `None`, which tells a value that the user gave from one that nobody did.
        released = [[*parameter[:2], "None"] if parameter[0] in UNSET else parameter for parameter in released]
        assert [parameter for parameter in today if parameter in released] == released, path
        positional = [parameter for parameter in released if parameter[1].startswith("POSITIONAL")]
        assert today[: len(positional)] == positional, path
        assert all(parameter[2] is not None for parameter in today if parameter not in released), path


def test_an_old_strategy_keeps_its_options_and_pickles_anew_under_public_names(release):
    strategy = pickle.loads(stored := pickle.dumps(load(release, "strategy_pytorch_lightning")))
    options = options_of(trainer(pl, strategy=strategy), "test")
    assert (options.exact_sharding, options.sync_timeout, options.inputs) == (False, timedelta(minutes=2), (0,))
    assert b"lightning_inputgrad._" not in stored


@pytest.mark.parametrize("old", ["_ranks.gathering\ngather", "_adapters.strategy\nInputGradStrategyMixin"])
def test_other_names_that_an_old_pickle_can_hold(old):
    assert pickle.loads(f"clightning_inputgrad.{old}\n.".encode()) is getattr(ig, old.split()[1])


def test_public_objects_pickle_under_public_names():
    modules = [ig, ops, metrics, remote]
    objects = [getattr(package, name) for package in modules for name in package.__all__]
    objects += [ig.InputGradCallback(seed=1), ops.derivatives(torch.sin, points(1))]
    assert not re.search(rb"lightning_inputgrad[.a-z]*\._", pickle.dumps(objects))
