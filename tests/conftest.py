import importlib

import pytest
import torch

from tests.support import gpus, simulated_gpu
from tests.support.models import PACKAGES


@pytest.fixture(params=PACKAGES)
def pl(request):
    """Each installed Lightning package."""
    return importlib.import_module(request.param)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--simulate-gpu", action="store_true", help="run the tests marked `gpu` on a simulated device")


def pytest_configure(config):
    if config.getoption("--simulate-gpu") and not simulated_gpu.obstacle():
        gpus.simulate()


def pytest_runtest_setup(item):
    marker = item.get_closest_marker("gpu")
    if marker is None:
        return
    if item.config.getoption("--simulate-gpu") and not gpus.is_simulated:
        pytest.skip(f"not run: {simulated_gpu.obstacle()}")
    if torch.cuda.device_count() < (count := marker.kwargs.get("count", 1)):
        pytest.skip(f"not run: needs {count} GPU(s), or `make test-simulated-gpu`")
    if marker.kwargs.get("only") == "real" and gpus.is_simulated:
        pytest.skip("not run: needs a real card")
    if marker.kwargs.get("only") == "simulated" and not gpus.is_simulated:
        pytest.skip("not run: only the simulated GPU can show this")
