import pytest

from lightning_inputgrad.ops import _operators
from lightning_inputgrad.ops._forward import replay


@pytest.fixture(autouse=True)
def _small_inputs_go_forward_in_several_chunks(monkeypatch):
    monkeypatch.setattr(replay, "CPU_CHUNK_BYTES", 2**15)
    monkeypatch.setattr(_operators, "_LEAST_FORWARD_WORK", 1024)
