"""Lightning ships as two packages with separate classes. This finds the installed ones, so that we serve both."""

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING

PACKAGES = ["pytorch_lightning"]
if find_spec("lightning") and find_spec("lightning.pytorch"):
    PACKAGES.append("lightning.pytorch")

if TYPE_CHECKING:
    from pytorch_lightning import Callback

    AnyCallback = Callback
else:

    class AnyCallback(*(importlib.import_module(package).Callback for package in PACKAGES)):
        """A callback that the Trainer and the CLI of either package accept."""
