"""Bad options and unsupported strategies are refused early, and good ones work in any combination."""

import subprocess
import sys
from datetime import timedelta

import pytest
import torch
from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy

import lightning_inputgrad
from lightning_inputgrad import InputGradCallback, InputGradStrategyMixin, metrics, ops, remote
from lightning_inputgrad.pytorch_lightning import InputGradDDPStrategy
from tests.support.models import PACKAGES, as_batches, loader, module, points, trainer


@pytest.mark.parametrize("holder", [InputGradCallback, InputGradDDPStrategy])
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"stages": ["fit"]}, ValueError),
        ({"stages": []}, ValueError),
        ({"stages": None}, ValueError),
        ({"inputs": 1.5}, TypeError),
        ({"inputs": [True]}, TypeError),
        ({"keep_trainable": [3]}, TypeError),
        ({"keep_trainable": True}, TypeError),
    ],
)
def test_bad_shared_option(holder, options, error):
    with pytest.raises(error, match=f"Expected `{next(iter(options))}`"):
        holder(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"sync_timeout": 5},
        {"sync_timeout": timedelta(0)},
        {"exact_sharding": "no"},
        {"ordered": 1},
        {"stop_at_shortest": 0},
        {"seed": 1.5},
        {"enable_grad": "no"},
    ],
)
@pytest.mark.parametrize("holder", [InputGradCallback, InputGradDDPStrategy])
def test_bad_flag_or_number(holder, options):
    with pytest.raises((TypeError, ValueError), match=f"Expected `{next(iter(options))}`"):
        holder(**options)


def test_ordered_needs_exact_shards():
    with pytest.raises(ValueError, match="Remove one of the two"):
        InputGradDDPStrategy(ordered=True, exact_sharding=False)


def test_pattern_without_a_match_stops_fit_before_it_trains(pl):
    lightning = trainer(pl, InputGradCallback(keep_trainable="head"), num_sanity_val_steps=0)
    with pytest.raises(ValueError, match=r"'head' matches no parameter.*net\.head\.weight"):
        lightning.fit(module(pl), loader(), loader())
    assert lightning.global_step == 0


def test_mixin_refuses_a_sharded_strategy():
    class Sharded(InputGradStrategyMixin, FSDPStrategy): ...

    with pytest.raises(ValueError, match=r"does not support FSDPStrategy.*strategy='ddp'"):
        Sharded()


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"])
def test_callback_refuses_a_sharded_strategy(pl, name):
    # The real ones cannot start without GPUs.
    strategy = type(name, (pl.strategies.SingleDeviceStrategy,), {})()
    with pytest.raises(ValueError, match=f"does not support {name}"):
        trainer(pl, InputGradCallback(), strategy=strategy).test(module(pl), loader())


def test_mixin_after_the_strategy_is_refused():
    with pytest.raises(TypeError, match=r"class Wrong\(InputGradStrategyMixin, DDPStrategy\)"):

        class Wrong(DDPStrategy, InputGradStrategyMixin): ...


def test_options_of_callback_and_strategy_add_up(pl):
    class Single(InputGradStrategyMixin, pl.strategies.SingleDeviceStrategy): ...

    model = module(pl, step=lambda self, batch: [tensor.requires_grad for tensor in batch])
    lightning = trainer(pl, InputGradCallback(inputs=0), strategy=Single(inputs=2))
    assert lightning.predict(model, as_batches([points(1) for _ in range(3)])) == [[True, False, True]]


def test_name_is_registered_when_lightning_is_imported_last():
    lines = [f"import {name} as pl; print(type(pl.Trainer(strategy='ddp_inputgrad').strategy))" for name in PACKAGES]
    code = "\n".join(["import lightning_inputgrad", *lines])
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200, check=True)
    expected = [f"lightning_inputgrad.{name.removesuffix('.pytorch')}.InputGradDDPStrategy" for name in PACKAGES]
    assert printed.stdout.split("'")[1::2] == expected


def test_public_names():
    assert lightning_inputgrad.__all__ == [
        "InputGradCallback",
        "InputGradStrategyMixin",
        "PlotCallback",
        "RankSyncError",
        "gather",
        "input_grad_mode",
    ]
    assert ops.__all__ == [
        "check",
        "derivatives",
        "divergence",
        "explain",
        "grad",
        "hessian",
        "jacobian",
        "laplacian",
        "partials",
        "taylor",
    ]
    assert metrics.__all__ == ["Parity", "RelativeL2Error", "ResidualMap", "ResidualNorm"]
    assert remote.__all__ == ["process_map", "recv", "send"]


def test_a_given_value_beats_a_default_and_two_given_values_must_agree(pl):
    model = module(pl, step=lambda self, batch: torch.is_grad_enabled())
    assert trainer(pl, InputGradCallback(), InputGradCallback(enable_grad=False)).predict(model, loader(1)) == [False]
    with pytest.raises(ValueError, match="different values of `seed`: 1, 2"):
        trainer(pl, InputGradCallback(seed=1), InputGradCallback(seed=2)).predict(model, loader(1))
    apart = InputGradCallback(seed=1, stages="test"), InputGradCallback(seed=2, stages="predict")
    assert trainer(pl, *apart).predict(model, loader(1)) == [True]


@pytest.mark.filterwarnings("ignore:.*shuffling enabled")
def test_ordered_predictions_are_in_the_order_of_the_data_on_one_device_too(pl):
    data = torch.utils.data.DataLoader(range(9), 4, shuffle=True)
    got = trainer(pl, InputGradCallback(ordered=True)).predict(module(pl, step=lambda self, batch: batch), data)
    assert torch.cat(got).tolist() == list(range(9))
