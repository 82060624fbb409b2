"""What ``predict`` keeps, writes and returns."""

from contextlib import ExitStack
from typing import Any

from pytorch_lightning import Trainer
from typing_extensions import override

from lightning_inputgrad._adapters.participant import Participant, Proceed
from lightning_inputgrad._core.batches import without_graph
from lightning_inputgrad._ranks.gathering import gather_objects, in_turn, portable
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import patched


class Predictions(Participant):
    """Takes the graph off each prediction, and if it ``gathers``, gives every rank those of all ranks."""

    def __init__(self, trainer: Trainer, gathers: bool) -> None:
        super().__init__(trainer)
        self._gathers = gathers

    @override
    def around_run(self, proceed: Proceed) -> Any:
        with ExitStack() as stack:
            for callback in self.trainer.callbacks:
                if hasattr(callback, "write_on_batch_end"):
                    stack.enter_context(patched(callback, "write_on_batch_end", _write_without_graph))
            return proceed()

    @override
    def around_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        proceed(batch, index, loader, iterator)
        for stored in lightning_private.stored_predictions(self.loop)[loader : loader + 1]:
            stored[-1:] = map(without_graph, stored[-1:])

    @override
    def around_epoch_end(self, proceed: Proceed) -> Any:
        if self._gathers and self.loop.return_predictions:
            lists = [*lightning_private.stored_predictions(self.loop), *self.loop.epoch_batch_indices]
            by_rank = gather_objects("the gathering of predictions", portable(lists))
            for stored, *parts in zip(lists, *by_rank, strict=True):
                stored[:] = in_turn(parts)
        return proceed()


def _write_without_graph(write: Proceed, trainer: Any, module: Any, prediction: Any, *args: Any, **kwargs: Any) -> Any:
    return write(trainer, module, without_graph(prediction), *args, **kwargs)
