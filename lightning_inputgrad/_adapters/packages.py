"""Lightning ships as two packages with separate classes and registries. This serves those that are installed."""

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING

# The name of each package, and of our module with its strategy.
_PACKAGES = {"pytorch_lightning": "pytorch_lightning"}
if find_spec("lightning") and find_spec("lightning.pytorch"):
    _PACKAGES["lightning.pytorch"] = "lightning"

if TYPE_CHECKING:
    from pytorch_lightning import Callback as AnyCallback
else:

    class AnyCallback(*(importlib.import_module(package).Callback for package in _PACKAGES)):
        """A callback that the Trainer and the CLI of either package accept."""


__all__ = ["AnyCallback", "register_strategy_name"]


def register_strategy_name() -> None:
    for package, ours in _PACKAGES.items():
        importlib.import_module(f"{package}.strategies").StrategyRegistry.register(
            "ddp_inputgrad",
            importlib.import_module(f"lightning_inputgrad.{ours}").InputGradDDPStrategy,
            description="DDP with input derivatives and exact evaluation",
            override=True,
        )
