import importlib

import pytest
import torch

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("not run: needs a GPU")
