"""Chooses the parts that keep the ranks of one Trainer call in step. The first one listed wraps all the others."""

import torch.distributed as dist
from pytorch_lightning import Trainer

from lightning_inputgrad._distributed.buffers import SharedBuffers
from lightning_inputgrad._distributed.collectives import Collectives
from lightning_inputgrad._distributed.coordinator import Coordinator
from lightning_inputgrad._distributed.failures.rank_sync import SingleRank
from lightning_inputgrad._distributed.generators import GeneratorsInStep
from lightning_inputgrad._distributed.logged_values import Merging
from lightning_inputgrad._distributed.run import Run
from lightning_inputgrad._distributed.sharding import Sharding
from lightning_inputgrad._distributed.training import ShortestTraining, Training
from lightning_inputgrad._evaluation.mode import is_sharded
from lightning_inputgrad._evaluation.random_numbers import RandomNumbers
from lightning_inputgrad._evaluation.seams import Participant
from lightning_inputgrad._options import Options, options_of
from lightning_inputgrad._upstream import lightning_private


def keep_ranks_in_step(trainer: Trainer, options: Options) -> list[Participant]:
    has_peers = trainer.world_size > 1 and dist.is_available() and dist.is_initialized()
    is_distributed = has_peers and not is_sharded(type(trainer.strategy))
    found = _on_several_ranks(trainer, options) if is_distributed else _on_one_rank(trainer, options)
    return [participant for participant in found if participant is not None]


def _on_several_ranks(trainer: Trainer, options: Options) -> list[Participant | None]:
    is_fitting = trainer.state.fn == "fit"
    run = Run(options.ordered)
    coordinator = Coordinator(trainer, options.sync_timeout, guards_evaluation=options.acts)
    sync = coordinator.sync
    in_any_stage: list[Participant | None] = [
        coordinator,
        Collectives(trainer, sync, run),
        Training(trainer, sync) if is_fitting else None,
        ShortestTraining(trainer, sync) if is_fitting and options.stop_at_shortest else None,
    ]
    if not options.acts:
        return in_any_stage
    numbers = generators = None
    if options.seed is not None or (options.ordered and not is_fitting):
        numbers = RandomNumbers(trainer, options.seed, options.ordered)
    elif trainer.state.fn != "predict":
        generators = GeneratorsInStep(trainer, sync, run)
    return [
        *in_any_stage,
        generators,
        SharedBuffers(trainer, sync),
        # It skips the batches of other ranks, which those after it must not see.
        Sharding(trainer, sync, run, options.exact_sharding, numbers),
        Merging(trainer, sync, run, generators),
        numbers,
    ]


def _on_one_rank(trainer: Trainer, options: Options) -> list[Participant | None]:
    is_alone = trainer.world_size == 1
    # DDP waits for unused parameters on a single rank too.
    training = Training(trainer, SingleRank()) if is_alone and trainer.state.fn == "fit" else None
    if not options.acts:
        return [training]
    numbers = None if options.seed is None else RandomNumbers(trainer, options.seed, options.ordered)
    # One process keeps its own order, unless predictions are sorted or a seed must match that of several ranks.
    needs_plan = options.ordered and is_alone and (trainer.state.fn == "predict" or numbers is not None)
    sharding = Sharding(trainer, SingleRank(), Run(True), options.exact_sharding, numbers) if needs_plan else None
    return [training, sharding, numbers]


def refuse_lost_predictions(trainer: Trainer, stage: str) -> None:
    """Only a strategy comes early enough to bring ordered predictions back from ranks that are spawned or forked."""
    is_ordered_prediction = stage == "predict" and options_of(trainer, "predict").ordered
    has_writer = bool(lightning_private.prediction_writers(trainer))
    if is_ordered_prediction and lightning_private.starts_fresh_workers(trainer.strategy) and not has_writer:
        raise ValueError(
            "With ranks that are spawned or forked, a callback comes too late to bring the predictions back. For "
            "`ordered=True`, pass `strategy=InputGradDDPStrategy(start_method=...)` to the Trainer."
        )
