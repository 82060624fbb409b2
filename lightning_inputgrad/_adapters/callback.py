"""``InputGradCallback``."""

from collections.abc import Sequence

from pytorch_lightning import LightningModule, Trainer
from typing_extensions import override

from lightning_inputgrad._adapters import loop
from lightning_inputgrad._adapters.options import STAGES, HasOptions, Inputs, Options
from lightning_inputgrad._adapters.packages import AnyCallback
from lightning_inputgrad._adapters.participant import stage_of
from lightning_inputgrad._adapters.participants import participants
from lightning_inputgrad._adapters.scope import check_options
from lightning_inputgrad._core.mode import refuse_sharded


class InputGradCallback(HasOptions, AnyCallback):
    """Freezes the parameters and keeps grad mode on in validation, test and prediction.

    Args:
        inputs: Batch entries to hand over as fresh leaves that require grad, after cast and device transfer: ``True``
            for every floating-point tensor, or a key, index, attribute name or dotted path, or a list of them.
        keep_trainable: Glob patterns of parameter names to leave unfrozen. Their pending ``.grad`` is put back.
        stages: Where to act. ``"validate"`` includes the sanity check and validation inside ``fit``.
        enable_grad: ``False`` keeps Lightning's ``no_grad``, for programs with their own ``torch.enable_grad()``
            blocks. Inference mode stays off, and all else is the same.

    Example:
        >>> trainer = Trainer(callbacks=[InputGradCallback(inputs="positions")])
    """

    def __init__(
        self,
        inputs: Inputs = None,
        keep_trainable: str | Sequence[str] = (),
        stages: str | Sequence[str] = STAGES,
        enable_grad: bool = True,
    ) -> None:
        super().__init__()
        self._inputgrad_options = Options.parse(inputs, keep_trainable, stages, enable_grad)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self._acts_for_all(trainer):
            return
        if HasOptions.combined(trainer, stage_of(trainer)):
            refuse_sharded(type(trainer.strategy))
        loop.attach(trainer, list(participants(trainer)))

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not in `setup`: the module may build its layers after that.
        check_options(trainer)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._detach(trainer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._detach(trainer)

    def _acts_for_all(self, trainer: Trainer) -> bool:
        return HasOptions.on(trainer)[0] is self

    def _detach(self, trainer: Trainer) -> None:
        if self._acts_for_all(trainer):
            loop.detach(trainer)
