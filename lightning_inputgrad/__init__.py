"""Derivatives with respect to inputs in Lightning's validation, test and prediction."""

from lightning_inputgrad._adapters.callback import InputGradCallback
from lightning_inputgrad._adapters.packages import register_strategy_name
from lightning_inputgrad._adapters.strategy import InputGradStrategyMixin
from lightning_inputgrad._core.mode import input_grad_mode
from lightning_inputgrad._ranks.gathering import gather
from lightning_inputgrad._ranks.rendezvous import RankSyncError

__all__ = ["InputGradCallback", "InputGradStrategyMixin", "RankSyncError", "gather", "input_grad_mode"]

register_strategy_name()
