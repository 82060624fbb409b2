"""Keeps the model summary of ``fit`` from crashing on a model whose ``forward`` differentiates."""

from typing import Any

from pytorch_lightning import Trainer

from lightning_inputgrad._evaluation.mode import remember_modes
from lightning_inputgrad._evaluation.notes import lacks_graph
from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._utils.patching import replaced


class ModelSummaryFallback(Participant):
    """Lightning runs the example under ``no_grad`` and a counter of operations, and ``autograd.grad`` fails in both.

    Such a model gets its summary without the example, and so without the sizes of inputs and outputs.
    """

    def around_model_summary(self, proceed: Proceed, trainer: Trainer, module: Any) -> Any:
        restore_modes = remember_modes(module.modules())
        try:
            return proceed(trainer, module)
        except RuntimeError as error:
            if not lacks_graph(error) and "autograd.grad" not in str(error) and "Grad mode is off" not in str(error):
                raise
        restore_modes()
        with replaced(module, "example_input_array", None):
            return proceed(trainer, module)
