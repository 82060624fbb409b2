"""Lightning ships as two packages with separate classes and registries. This serves those that are installed."""

import dis
import importlib
from importlib.util import find_spec
from types import FrameType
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


__all__ = ["AnyCallback", "missing_name", "register_strategy_name"]


def register_strategy_name() -> None:
    for package, ours in _PACKAGES.items():
        importlib.import_module(f"{package}.strategies").StrategyRegistry.register(
            "ddp_inputgrad",
            importlib.import_module(f"lightning_inputgrad.{ours}").InputGradDDPStrategy,
            description="DDP with input derivatives and exact evaluation",
            override=True,
        )


def missing_name(name: str, caller: FrameType) -> Exception:
    """The error for a name that the top of our package lacks."""
    if name != "InputGradDDPStrategy":
        return AttributeError(f"module 'lightning_inputgrad' has no attribute {name!r}")
    # An import statement would drop the message of an `AttributeError`, but `LightningCLI` probes with `hasattr`.
    is_import = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
    return (ImportError if is_import else AttributeError)(
        "Each Lightning package has its own `InputGradDDPStrategy`. Import it from `lightning_inputgrad.lightning` if "
        "you use `lightning`, or from `lightning_inputgrad.pytorch_lightning` if you use `pytorch_lightning`."
    )
