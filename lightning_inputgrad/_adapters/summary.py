"""The model summary of a model whose ``forward`` differentiates."""

from typing import Any

from pytorch_lightning import Trainer
from typing_extensions import override

from lightning_inputgrad._adapters.participant import Participant, Proceed
from lightning_inputgrad._core.explaining import lacks_graph
from lightning_inputgrad._core.mode import remember_modes
from lightning_inputgrad._utils.patching import replaced


class Summary(Participant):
    """Lightning runs the example under ``no_grad`` and a counter of operations, and ``autograd.grad`` fails in both.

    Such a model gets its summary without the example, and so without the sizes of inputs and outputs.
    """

    @override
    def around_model_summary(self, proceed: Proceed, trainer: Trainer, module: Any) -> Any:
        restore_modes = remember_modes(module)
        try:
            return proceed(trainer, module)
        except RuntimeError as error:
            if not lacks_graph(error) and "autograd.grad" not in str(error) and "Grad mode is off" not in str(error):
                raise
        restore_modes()
        with replaced(module, "example_input_array", None):
            return proceed(trainer, module)
