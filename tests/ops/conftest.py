import pytest

from lightning_inputgrad.ops import _engines, _history
from lightning_inputgrad.ops._forward import chunks


@pytest.fixture(autouse=True)
def _small_inputs_go_forward_in_several_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_CHUNK_BYTES", 2**12)
    monkeypatch.setattr(_engines, "LEAST_FORWARD_WORK", 100)
    monkeypatch.setattr(_engines, "_LEAST_EVEN_WORK", 0)
    monkeypatch.setattr(_engines, "_OVERHEAD_POINTS", 0)
    _history._histories.clear()
