"""Setting up a loop's loaders with exact shards, which may be empty."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_inputgrad._adapters.scope import EvaluationScope
from lightning_inputgrad._ranks.rendezvous import RankSyncError, Rendezvous
from lightning_inputgrad._ranks.samplers import exact_shard, with_samplers
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import patched, replaced


def setup_shards(scope: EvaluationScope, rendezvous: Rendezvous, exact: bool, setup_data: Callable[[], None]) -> None:
    """Run the loop's ``setup_data``, so that afterwards either every rank runs the loop or none does."""
    trainer, predicting = scope.trainer, scope.stage == "predict"

    def prepare(stock: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return stock(loader, *args, **kwargs)
        shard = exact_shard(loader, rendezvous, split=lightning_private.injects_samplers(trainer), keep_last=predicting)
        if predicting and shard.batch_sampler is not None:
            return with_samplers(
                shard, batch_sampler=lightning_private.recording_batch_sampler(scope.loop, shard.batch_sampler)
            )
        return shard

    with ExitStack() as stack:
        stack.enter_context(
            replaced(trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True)
        )
        if exact:
            stack.enter_context(
                patched(lightning_private.data_connector(trainer), lightning_private.PREPARE_LOADER, prepare)
            )
        setup_data()

    limits = lightning_private.batch_limits(scope.loop, scope.stage)
    everyones = rendezvous.meet("the end of the loaders' set-up", limits)
    if len(set(map(len, everyones))) > 1:
        raise RankSyncError(
            f"The ranks have different numbers of evaluation loaders: {[len(own) for own in everyones]}. "
            "Return the same number on each; a loader may be empty."
        )
    for index, planned in enumerate(zip(*everyones, strict=True)):
        if any(planned) and not limits[index]:
            limits[index] = 1  # Lightning skips the loop, hooks and all, on a rank that expects no batch
