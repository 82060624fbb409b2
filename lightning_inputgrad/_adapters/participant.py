"""The seams of Lightning's loops, at which a participant can act."""

from collections.abc import Callable
from typing import Any

from pytorch_lightning import Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._adapters.options import STAGES
from lightning_inputgrad._upstream import lightning_private

# Runs the participants further in, and then Lightning's own method.
Proceed = Callable[..., Any]


def stage_of(trainer: Trainer) -> str:
    """The evaluation stage of the current Trainer call."""
    return next((stage for stage in STAGES if trainer.state.fn == stage), "validate")


class Participant:
    """Has one job in the loops, for one Trainer call, and overrides the seams that it needs.

    Each ``around_*`` method wraps one method of Lightning's. A seam that nobody overrides is not patched. They nest
    like this:

        load_checkpoint
        model_summary
        trainer_call
          setup_training_data
            training_limits
          training_batch
          validation_due
          checkpoint
          run
            setup_data
              prepare_loader
            reset
            start_hooks
            batch
              transfer
              writer_indices
              step
                log
            store_logs
            epoch_end
              read_logs
              close_logs
              end_hooks
          training_end
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer: Any = trainer
        self.stage = stage_of(trainer)
        self.loop = lightning_private.evaluation_loop(trainer, self.stage)

    def ddp_wrapper(self) -> DistributedDataParallel | None:
        model = self.trainer.strategy.model
        return model if isinstance(model, DistributedDataParallel) else None

    # --- The whole call ---

    def around_load_checkpoint(self, proceed: Proceed, *args: Any, **kwargs: Any) -> None:
        """Restores the model and the callbacks, with their hooks, if there is a checkpoint to resume from."""
        proceed(*args, **kwargs)

    def around_model_summary(self, proceed: Proceed, trainer: Trainer, module: Any) -> Any:
        """Returns the summary that ``fit`` prints. It runs the model on its ``example_input_array``."""
        return proceed(trainer, module)

    def around_trainer_call(self, proceed: Proceed) -> Any:
        """Training or one evaluation, with all its hooks. Returns what the Trainer call returns."""
        return proceed()

    def around_checkpoint(self, proceed: Proceed, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Collects what a checkpoint holds. A hook, a step or a signal handler may ask for one at any time."""
        return proceed(*args, **kwargs)

    # --- Training ---

    def around_setup_training_data(self, proceed: Proceed) -> None:
        """Requests the training loaders, or does nothing if they need no reloading."""
        proceed()

    def around_training_limits(self, proceed: Proceed) -> None:
        """The limits of the training loaders are known, and nothing has been derived from them yet."""
        proceed()

    def around_training_batch(self, proceed: Proceed, fetcher: Any) -> None:
        """Fetches and trains one batch. Raises ``StopIteration`` at the end of the epoch."""
        proceed(fetcher)

    def around_validation_due(self, proceed: Proceed, fetcher: Any) -> bool:
        """Returns whether a validation follows this training batch."""
        return proceed(fetcher)

    def around_training_end(self, proceed: Proceed) -> None:
        """Calls ``on_train_end``."""
        proceed()

    # --- One evaluation ---

    def around_run(self, proceed: Proceed) -> Any:
        """One evaluation. The batch size finder starts further ones from inside its hooks."""
        return proceed()

    def around_setup_data(self, proceed: Proceed) -> None:
        """Requests the loaders and counts their batches. ``fit`` also calls this between runs."""
        proceed()

    def around_prepare_loader(self, proceed: Proceed, loader: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns ``loader`` with its distributed sampler. Training loaders pass here too."""
        return proceed(loader, *args, **kwargs)

    def around_reset(self, proceed: Proceed) -> None:
        """Starts iterating over the loaders."""
        proceed()

    def around_start_hooks(self, proceed: Proceed) -> None:
        """Sets eval mode, and calls ``on_*_start`` and ``on_*_epoch_start``."""
        proceed()

    def around_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        """Batch ``index`` of that ``loader``, with its hooks. ``iterator`` is set if the step fetches for itself."""
        proceed(batch, index, loader, iterator)

    def around_transfer(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        """Returns a batch on the device. Training and the user's own code pass here too."""
        return proceed(*args, **kwargs)

    def around_writer_indices(self, proceed: Proceed, index: int, loader: int) -> Any:
        """Looks up the sample indices of a batch for prediction writers."""
        return proceed(index, loader)

    def around_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        """``validation_step``, ``test_step`` or ``predict_step``. Returns its output."""
        return proceed(*args, **kwargs)

    def around_log(self, proceed: Proceed, hook: str, name: str, value: Any, **options: Any) -> None:
        """One ``self.log`` from the step or from that ``hook``."""
        proceed(hook, name, value, **options)

    def around_store_logs(self, proceed: Proceed) -> None:
        """Adds the logged values of one loader to the results."""
        proceed()

    def around_epoch_end(self, proceed: Proceed) -> Any:
        """All that follows the batches. Returns the results of the run."""
        return proceed()

    def around_read_logs(self, proceed: Proceed, on_step: bool) -> Any:
        """Computes the logged values, as for ``trainer.callback_metrics``."""
        return proceed(on_step)

    def around_close_logs(self, proceed: Proceed) -> None:
        """The epoch-end hooks have run. Training epochs pass here too."""
        proceed()

    def around_end_hooks(self, proceed: Proceed) -> None:
        """``on_validation_end``, ``on_test_end`` or ``on_predict_end``."""
        proceed()
