"""Derivatives with respect to inputs in Lightning's validation, test and prediction."""

import importlib
from importlib.metadata import version
from typing import TYPE_CHECKING

from lightning_inputgrad._callback import InputGradCallback
from lightning_inputgrad._distributed.failures.rank_sync import RankSyncError
from lightning_inputgrad._distributed.gathering import gather
from lightning_inputgrad._evaluation.mode import input_grad_mode
from lightning_inputgrad._pickles import register_old_modules
from lightning_inputgrad._plots import PlotCallback
from lightning_inputgrad._strategy import InputGradStrategyMixin
from lightning_inputgrad._upstream.packages import PACKAGES
from lightning_inputgrad._utils.patching import publish

__all__ = ["InputGradCallback", "InputGradStrategyMixin", "PlotCallback", "RankSyncError", "gather", "input_grad_mode"]
publish(__name__)
register_old_modules()

for _package in PACKAGES:
    importlib.import_module(f"{_package}.strategies").StrategyRegistry.register(
        "ddp_inputgrad",
        importlib.import_module(f"{__name__}.{_package.removesuffix('.pytorch')}").InputGradDDPStrategy,
        description="DDP with input derivatives and exact evaluation",
        override=True,
    )


if TYPE_CHECKING:
    __version__: str
else:

    def __getattr__(name: str) -> str:
        if name == "__version__":
            return version("lightning-inputgrad")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
