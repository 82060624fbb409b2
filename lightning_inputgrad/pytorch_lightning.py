"""The ready-made strategy for ``import pytorch_lightning``."""

from pytorch_lightning.strategies import DDPStrategy

from lightning_inputgrad._strategy import InputGradStrategyMixin

__all__ = ["InputGradDDPStrategy"]


class InputGradDDPStrategy(InputGradStrategyMixin, DDPStrategy):
    """``DDPStrategy`` with input derivatives and exact evaluation; takes the options of both bases."""
