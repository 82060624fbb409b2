"""``InputGradCallback``, and the whole job in outline: freeze, enable grad, keep the ranks in step, restore.

``attach`` wraps the Trainer's loops for the length of one call. ``EvaluationHooks`` then says what happens to the model
at each of Lightning's hooks.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.utilities import rank_zero_info

from lightning_inputgrad._evaluation import seams
from lightning_inputgrad._evaluation.mode import refuse_sharded
from lightning_inputgrad._evaluation.scope import Scope
from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._evaluation.summary import ModelSummaryFallback
from lightning_inputgrad._options import HasOptions, Inputs, Options, announcement, holders_on, options_of
from lightning_inputgrad._participants import keep_ranks_in_step, refuse_lost_predictions
from lightning_inputgrad._upstream.packages import AnyCallback


class InputGradCallback(HasOptions, AnyCallback):
    """Lets validation, test and prediction differentiate by inputs, with one process's results on any number of ranks.

    It freezes the parameters, keeps grad mode on, and under DDP keeps the ranks in step.

    Args:
        inputs: Batch entries to hand over as fresh leaves that require grad, after cast and device transfer: ``True``
            for every floating-point tensor, or a key, index, attribute name or dotted path, or a list of them.
        keep_trainable: Glob patterns such as ``"head.*"``, for parameters to leave unfrozen. Their pending ``.grad`` is
            put back. It is refused with DDP's ``static_graph=True``.
        stages: Any of ``"validate"``, ``"test"`` and ``"predict"``. The first includes the sanity check and ``fit``.
        enable_grad: By default grad mode is on, and a derivative raises if stock Lightning and training would give it
            different values. ``True`` picks the value of training. ``False`` keeps Lightning's ``no_grad`` around the
            program's own ``torch.enable_grad()`` blocks.
        seed: Seeds torch, NumPy and Python for each batch, so that every evaluation draws the same numbers and takes
            none from training. It does not cover ``val_dataloader()`` or a loader's workers.
        ordered: Evaluate the batches of one process, dealt out whole, and return its list from ``predict``. Off by
            default.
        exact_sharding: Evaluate each sample once, which is the default. ``False`` keeps Lightning's padding.
        stop_at_shortest: End a training epoch on all ranks when the first one runs out of batches. Off by default.
        sync_timeout: How long a rank may make no progress in an evaluation before the others raise ``RankSyncError``.
            The default is nine tenths of the process group's ``timeout``, so 27 minutes unless you set that.

    Examples:
        >>> trainer = Trainer(callbacks=[InputGradCallback(inputs="positions")])
    """

    def __init__(
        self,
        inputs: Inputs = None,
        keep_trainable: str | Sequence[str] = (),
        stages: str | Sequence[str] = seams.STAGES,
        enable_grad: bool | None = None,
        *,
        seed: int | None = None,
        ordered: bool | None = None,
        exact_sharding: bool | None = None,
        stop_at_shortest: bool | None = None,
        sync_timeout: timedelta | None = None,
    ) -> None:
        super().__init__()
        self._set_options(
            inputs,
            keep_trainable,
            stages,
            enable_grad=enable_grad,
            seed=seed,
            ordered=ordered,
            exact_sharding=exact_sharding,
            stop_at_shortest=stop_at_shortest,
            sync_timeout=sync_timeout,
        )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A Trainer may have several of these callbacks, and our strategy. The first one acts for all.
        if holders_on(trainer)[0] is self:
            refuse_lost_predictions(trainer, stage)
            attach(trainer)


def attach(trainer: Trainer) -> None:
    """Take part in the Trainer call that is beginning. All that is patched here is undone when it ends."""
    seams.detach(trainer)
    options = options_of(trainer, seams.stage_of(trainer))
    if options.acts:
        refuse_sharded(type(trainer.strategy))
    # These are outermost, so that they learn of every failure, and only the user's code runs with a frozen model.
    participants = keep_ranks_in_step(trainer, options)
    participants.append(ModelSummaryFallback(trainer))
    if options.acts:
        participants.append(EvaluationHooks(trainer, options))
    seams.attach(trainer, participants)
    rank_zero_info(announcement(trainer, options))


class EvaluationHooks(Participant):
    """The hooks of a validation, in the order in which they run. A test and a prediction take the same way.

    Each method wraps the part of Lightning that calls the hook of its name, and ``proceed`` runs that part.
    """

    def __init__(self, trainer: Trainer, options: Options) -> None:
        super().__init__(trainer)
        self._scope = Scope(trainer, options.inputs, options.keep_trainable, options.enable_grad)

    def around_setup(self, proceed: Proceed, trainer: Trainer) -> None:
        """Refuse bad options now. The first validation may be an epoch of training away."""
        proceed(trainer)
        self._scope.check_patterns()

    def around_run(self, proceed: Proceed) -> Any:
        """Freeze the parameters, lift inference mode and bypass DDP. The ranks have just met, to start together."""
        return self._scope.run_frozen(proceed)

    def around_setup_data(self, proceed: Proceed) -> None:
        """Enable grad at the first chance inside Lightning's ``no_grad``. The ranks split the loaders here."""
        self._scope.enable_grad()
        self._scope.request_loaders(proceed)

    def around_validation_start(self, proceed: Proceed) -> None:
        """Hooks can differentiate by inputs too, but see the parameters' flags as they are without us."""
        self._scope.run_start_hooks(proceed)

    def around_validation_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        """From ``on_before_batch_transfer`` to ``on_validation_batch_end``. No graph may outlive that."""
        self._scope.run_batch(proceed, batch, index, loader, iterator)
        self._scope.release_graphs(loader)

    def around_batch_transfer(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        """Make the ``inputs`` require grad, once they are on the device."""
        return self._scope.mark_inputs(proceed, *args, **kwargs)

    def around_validation_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        """The user's step runs with frozen parameters and grad mode on. What it logs stays on its rank for now."""
        return self._scope.run_step(proceed, *args, **kwargs)

    def around_validation_epoch_end(self, proceed: Proceed) -> Any:
        """The ranks have just merged their logged values and metrics."""
        return self._scope.run_hooks(proceed)

    def around_validation_end(self, proceed: Proceed) -> None:
        """These hooks copy, swap and save weights, so the model and grad mode are restored before them."""
        self._scope.restore_then(proceed)

    def around_save_checkpoint(self, proceed: Proceed, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """A checkpoint from the middle of an evaluation holds the user's own flags."""
        return self._scope.with_users_flags(proceed, *args, **kwargs)

    def close(self) -> None:
        """Restore once more when the Trainer call ends, in case a Ctrl-C has cut that short."""
        self._scope.restore()
