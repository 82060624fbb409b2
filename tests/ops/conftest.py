import pytest

from lightning_inputgrad.ops import _forward


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(_forward, "CPU_CHUNK_BYTES", 2**15)
