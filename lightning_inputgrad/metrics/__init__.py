"""Error measures, and pictures of where a model is wrong.

All are torchmetrics objects. They pool all samples in float64, keep no graph and pass NaN on. Apple's MPS has no
float64, so there they keep their totals on the CPU.

The sample that ``plot()`` draws depends on neither the batches nor the ranks. On several ranks, call ``compute()`` on
all of them before one plots. Plots need matplotlib, which the extra ``plot`` installs.
"""

from lightning_inputgrad._utils.patching import publish
from lightning_inputgrad.metrics._errors import RelativeL2Error, ResidualNorm
from lightning_inputgrad.metrics._samples import Parity, ResidualMap

__all__ = ["Parity", "RelativeL2Error", "ResidualMap", "ResidualNorm"]
publish(__name__)
