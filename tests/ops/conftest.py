import pytest
import torch

from lightning_inputgrad.ops import _costs, _dispatch, _history
from lightning_inputgrad.ops._forward import replay
from lightning_inputgrad.ops._forward.kernel import library
from tests.ops import oracle


def is_large(call, name):
    return call._points.count > 5 if name == "kernel" else call._points.count * call._cost.coeffs >= 100


@pytest.fixture(autouse=True)
def engine(request, monkeypatch):
    """With "tape" and "kernel", `oracle.ROWS` points go forward, in several chunks, and a few take autograd."""
    name = getattr(request, "param", "tape")
    _history._histories.clear()
    monkeypatch.setattr(oracle, "engine", name)
    if name == "kernel" and library.load(torch.float64) is None:
        pytest.skip("not run: needs a C++ compiler")
    if name != "shipped":
        monkeypatch.setattr(replay, "CPU_CHUNK_BYTES", 2**12)
        monkeypatch.setattr(_dispatch, "CALLS_BEFORE_LOOP", 0)
        monkeypatch.setattr(_dispatch.Call, "_is_worth_recording", lambda call: is_large(call, name))
        monkeypatch.setattr(_costs.Estimate, "replay_pays", lambda _: True)
        monkeypatch.setattr(_costs.Estimate, "kernel_pays", lambda *_, **__: name == "kernel")
        monkeypatch.setattr(_history.History, "may_plan", lambda _: True)
    return name
