from datetime import timedelta

import pytest
import torch
from pytorch_lightning import Trainer


@pytest.fixture(autouse=True)
def _names_for_docstrings(doctest_namespace: dict[str, object]) -> None:
    doctest_namespace.update(torch=torch, timedelta=timedelta, Trainer=Trainer)
