"""Derivatives with respect to inputs in Lightning's validation, test and prediction."""

import sys
from importlib.metadata import version
from typing import TYPE_CHECKING

from lightning_inputgrad._adapters.callback import InputGradCallback
from lightning_inputgrad._adapters.packages import missing_name, register_strategy_name
from lightning_inputgrad._adapters.strategy import InputGradStrategyMixin
from lightning_inputgrad._core.mode import input_grad_mode
from lightning_inputgrad._ranks.gathering import gather
from lightning_inputgrad._ranks.rendezvous import RankSyncError

__all__ = ["InputGradCallback", "InputGradStrategyMixin", "RankSyncError", "gather", "input_grad_mode"]
register_strategy_name()


if TYPE_CHECKING:
    __version__: str
else:

    def __getattr__(name: str) -> str:
        if name == "__version__":
            return version("lightning-inputgrad")
        raise missing_name(name, sys._getframe(1))  # noqa: SLF001
