"""The ready-made strategy for ``import lightning``."""

from lightning.pytorch.strategies import DDPStrategy

from lightning_inputgrad._strategy import InputGradStrategyMixin

__all__ = ["InputGradDDPStrategy"]


class InputGradDDPStrategy(InputGradStrategyMixin, DDPStrategy):
    """``DDPStrategy`` with input derivatives and exact evaluation; takes the options of both bases."""
