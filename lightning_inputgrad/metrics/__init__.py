"""Error measures, and pictures of where a model is wrong. All are torchmetrics objects with totals in float64."""

from lightning_inputgrad._utils.patching import publish
from lightning_inputgrad.metrics._errors import RelativeL2Error, ResidualNorm
from lightning_inputgrad.metrics._samples import Parity, ResidualMap

__all__ = ["Parity", "RelativeL2Error", "ResidualMap", "ResidualNorm"]
publish(__name__)
