import math

import pytest
import torch

from lightning_inputgrad.ops import _dispatch, _history
from lightning_inputgrad.ops._forward import replay
from lightning_inputgrad.ops._forward.kernel import library
from lightning_inputgrad.ops._forward.kernel.trace import TracedProgram
from tests.ops import oracle


@pytest.fixture(autouse=True)
def engine(request, monkeypatch):
    """With "tape" and "kernel", `oracle.ROWS` points go forward, in several chunks, and a few take autograd."""
    name = getattr(request, "param", "tape")
    _history._histories.clear()
    monkeypatch.setattr(oracle, "engine", name)
    if name == "kernel" and library.load(torch.float64) is None:
        pytest.skip("not run: needs a C++ compiler")
    if name != "shipped":
        recorders = _dispatch.Call._recorders
        monkeypatch.setattr(replay, "CPU_CHUNK_BYTES", 2**12)
        monkeypatch.setattr(_dispatch, "LEAST_TAPE_WORK", 1000 if name == "kernel" else 100)
        monkeypatch.setattr(_dispatch, "CALLS_BEFORE_LOOP", 0 if name == "kernel" else math.inf)
        monkeypatch.setattr(_dispatch, "replay_pays", lambda *_: True)
        monkeypatch.setattr(_dispatch, "kernel_pays", lambda program, *_: isinstance(program, TracedProgram))
        if name == "kernel":
            monkeypatch.setattr(
                _dispatch.Call, "_recorders", lambda call, x: recorders(call, x) if call._points.count > 5 else []
            )
    return name
