import math

import matplotlib.pyplot as plt
import pytest
import torch
from torch.testing import assert_close
from torchmetrics import MetricCollection

from lightning_inputgrad import metrics
from lightning_inputgrad.metrics import RelativeL2Error, ResidualNorm
from tests.support.models import points

PREDS, TARGET = points(7).double(), points(7, seed=1).double()
CASES = {
    "relative": (RelativeL2Error, lambda preds, target: (preds - target).norm() / target.norm()),
    "mean": (lambda: ResidualNorm(1), lambda residual: residual.abs().mean()),
    "rms": (ResidualNorm, lambda residual: residual.square().mean().sqrt()),
    "fractional": (lambda: ResidualNorm(0.5), lambda residual: residual.abs().sqrt().mean().square()),
    "maximum": (lambda: ResidualNorm(math.inf), lambda residual: residual.abs().max()),
}


@pytest.fixture(params=CASES)
def case(request):
    kind, reference = CASES[request.param]
    return kind(), reference, [PREDS.clone(), TARGET][: reference.__code__.co_argcount]


def test_pools_over_uneven_batches_and_keeps_no_graph(case):
    metric, reference, data = case
    data[0].requires_grad_()
    for batch in zip(*(tensor.split([4, 0, 1, 2]) for tensor in data), strict=True):
        value = metric(*batch)
    assert_close(value, reference(*batch))
    assert_close(metric.compute(), reference(*data))
    assert not any(state.requires_grad for state in metric.metric_state.values())


def test_totals_stay_in_double_precision(case):
    metric, reference, data = case
    data = [(300 * tensor).half() for tensor in data]  # their squares overflow in half precision
    metric.to(torch.bfloat16).update(*data)
    assert_close(metric.compute(), reference(*(tensor.double() for tensor in data)))


def test_nan_is_not_hidden(case):
    metric, _, data = case
    metric.update(*(tensor * math.nan for tensor in data))
    metric.update(*data)
    assert metric.compute().isnan()


def test_no_samples_is_not_a_perfect_score(case):
    metric, _, data = case
    metric.update(*(tensor[:0] for tensor in data))
    assert metric.compute().isnan()


def test_plot(case):
    metric, reference, data = case
    metric.update(*data)
    figure, axes = metric.plot()
    plt.close(figure)
    assert axes.lines[0].get_ydata()[0] == pytest.approx(reference(*data).item())


def test_norms_in_a_collection_keep_their_own_states():
    norms = MetricCollection({"one": ResidualNorm(1), "two": ResidualNorm(2)})
    norms.update(torch.ones(1))  # both states are equal now
    norms.update(torch.tensor([7.0]))
    assert {name: value.item() for name, value in norms.compute().items()} == {"one": 4, "two": 5}


def test_shapes_are_not_broadcast():
    with pytest.raises(ValueError, match=r"\(7, 1\) and \(7,\)"):
        RelativeL2Error().update(PREDS[:, :1], TARGET[:, 0])


@pytest.mark.parametrize("p", [0, -1, math.nan, "inf", True])
def test_bad_p(p):
    with pytest.raises(ValueError, match="Expected `p`"):
        ResidualNorm(p)


def test_totals_stay_on_the_cpu_beside_a_device_without_float64(case, monkeypatch):
    monkeypatch.setattr(metrics._errors, "_WITHOUT_FLOAT64", ("meta",))
    metric, reference, data = case
    torch.nn.Sequential(metric).to("meta")
    metric.update(*data)
    assert_close(metric.compute(), reference(*data))


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="not run: needs Apple silicon")
def test_on_apple_silicon(case):
    metric, reference, data = case
    metric.to("mps").update(*(tensor.float().to("mps") for tensor in data))
    assert_close(metric.compute(), reference(*data), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("saved", "loaded"), [(2, 2.0), (2.0, 2)])
def test_a_whole_p_loads_however_it_was_spelled(saved, loaded):
    source, target = ResidualNorm(saved), ResidualNorm(loaded)
    source.persistent(True), target.persistent(True)
    source.update(torch.tensor([3.0, -3.0]))
    target.load_state_dict(source.state_dict())
    target.update(torch.tensor([3.0]))
    assert (target.compute(), target.count) == (3, 3)
