"""``InputGradCallback``, and who takes part in a Trainer call that has it."""

import importlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch.distributed as dist
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.utilities import rank_zero_info

from lightning_inputgrad._distributed.buffers import SharedBuffers
from lightning_inputgrad._distributed.collectives import Collectives
from lightning_inputgrad._distributed.coordinator import Coordinator
from lightning_inputgrad._distributed.failures.meetings import Alone
from lightning_inputgrad._distributed.generators import GeneratorsInStep
from lightning_inputgrad._distributed.logged_values import Merging
from lightning_inputgrad._distributed.run import Run
from lightning_inputgrad._distributed.sharding import Sharding
from lightning_inputgrad._distributed.training import ShortestTraining, Training
from lightning_inputgrad._evaluation import seams
from lightning_inputgrad._evaluation.mode import is_sharded, refuse_sharded
from lightning_inputgrad._evaluation.random_numbers import RandomNumbers
from lightning_inputgrad._evaluation.scope import Scope
from lightning_inputgrad._evaluation.summary import Summary
from lightning_inputgrad._options import HasOptions, Inputs, Options, holders_on, options_of
from lightning_inputgrad._upstream import lightning_private

# Lightning ships as two packages with separate classes. These are the ones that are installed.
PACKAGES = ["pytorch_lightning"]
if find_spec("lightning") and find_spec("lightning.pytorch"):
    PACKAGES.append("lightning.pytorch")

if TYPE_CHECKING:
    from pytorch_lightning import Callback as AnyCallback
else:

    class AnyCallback(*(importlib.import_module(package).Callback for package in PACKAGES)):
        """A callback that the Trainer and the CLI of either package accept."""


class InputGradCallback(HasOptions, AnyCallback):
    """Lets validation, test and prediction differentiate by inputs, with one process's results on any number of ranks.

    It freezes the parameters, keeps grad mode on, and under DDP keeps the ranks in step.

    Args:
        inputs: Batch entries to hand over as fresh leaves that require grad, after cast and device transfer: ``True``
            for every floating-point tensor, or a key, index, attribute name or dotted path, or a list of them.
        keep_trainable: Glob patterns of parameter names to leave unfrozen. Their pending ``.grad`` is put back.
        stages: Where to act. ``"validate"`` includes the sanity check and validation inside ``fit``.
        enable_grad: By default grad mode is on, and a derivative raises if stock Lightning and training would give it
            different values. ``True`` picks the value of training. ``False`` keeps Lightning's ``no_grad`` around the
            program's own ``torch.enable_grad()`` blocks.
        seed: Makes every evaluation draw the same random numbers, and different ones in each batch.
        ordered: Evaluate the batches of one process, dealt out whole, and return its list from ``predict``. Off by
            default.
        exact_sharding: Evaluate each sample once, which is the default. ``False`` keeps Lightning's padding.
        stop_at_shortest: End a training epoch on all ranks when the first one runs out of batches. Off by default.
        sync_timeout: How long a rank may make no progress in an evaluation before the others raise ``RankSyncError``.
            The default is nine tenths of the process group's ``timeout``.

    Example:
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
        if holders_on(trainer)[0] is not self:
            return
        is_ordered_prediction = stage == "predict" and options_of(trainer, "predict").ordered
        has_writer = any(hasattr(callback, "write_on_batch_end") for callback in trainer.callbacks)  # type: ignore[attr-defined]
        if is_ordered_prediction and lightning_private.starts_fresh_workers(trainer.strategy) and not has_writer:
            raise ValueError(
                "With ranks that are spawned or forked, a callback comes too late to bring the predictions back. For "
                "`ordered=True`, pass `strategy=InputGradDDPStrategy(start_method=...)` to the Trainer."
            )
        attach(trainer)


def attach(trainer: Trainer) -> None:
    """Take part in the Trainer call that is beginning, until it ends."""
    seams.detach(trainer)
    options = options_of(trainer, seams.stage_of(trainer))
    if options.acts:
        refuse_sharded(type(trainer.strategy))
    seams.attach(trainer, list(_participants(trainer, options)))
    rank_zero_info(_summary(trainer, options))


def _summary(trainer: Trainer, options: Options) -> str:
    stage = {"validate": "validation", "test": "testing", "predict": "prediction"}[seams.stage_of(trainer)]
    if not options.acts:
        return f"InputGradCallback: leaves {stage} as it is, because that is not among its `stages`."
    exceptions = f" except {', '.join(options.keep_trainable)}" if options.keep_trainable else ""
    grad_mode = "lifts inference mode" if options.enable_grad is False else "keeps grad mode on"
    shards = "without padding" if options.exact_sharding else "with padding"
    ranks = f" It splits the loaders {shards}, and merges the ranks' results." if trainer.world_size > 1 else ""
    return f"InputGradCallback: in {stage}, it freezes the parameters{exceptions} and {grad_mode}.{ranks}"


def _participants(trainer: Trainer, options: Options) -> Iterator[seams.Participant]:
    """From the outermost to the innermost."""
    is_fitting, run, meetings = trainer.state.fn == "fit", Run(options.ordered), None
    has_peers = trainer.world_size > 1 and dist.is_available() and dist.is_initialized()
    if has_peers and not is_sharded(type(trainer.strategy)):
        # First, so that it learns of every failure.
        yield (coordinator := Coordinator(trainer, options.sync_timeout, guards_evaluation=options.acts))
        meetings = coordinator.meetings
        yield Collectives(trainer, meetings, run)
        if is_fitting:
            yield Training(trainer, meetings)
        if is_fitting and options.stop_at_shortest:
            yield ShortestTraining(trainer, meetings)
    elif is_fitting and trainer.world_size == 1:
        yield Training(trainer, Alone())
    if is_fitting:
        yield Summary(trainer)
    if not options.acts:
        return
    numbers = None
    if options.seed is not None or (options.ordered and meetings is not None and not is_fitting):
        numbers = RandomNumbers(trainer, options.seed, options.ordered)
    generators = None
    if meetings is not None and numbers is None and trainer.state.fn != "predict":
        yield (generators := GeneratorsInStep(trainer, meetings, run))
    if meetings is not None:
        yield SharedBuffers(trainer, meetings)
    # Before all that must not see the batches of other ranks.
    # One process keeps its own order, unless predictions are sorted or a seed must match that of several ranks.
    plans_alone = options.ordered and trainer.world_size == 1 and (trainer.state.fn == "predict" or numbers is not None)
    if meetings is not None or plans_alone:
        yield Sharding(trainer, meetings or Alone(), run, options.exact_sharding, numbers)
    if meetings is not None:
        yield Merging(trainer, meetings, run, generators)
    if numbers is not None:
        yield numbers
    # Last, so that only the user's code runs in the changed state.
    yield Scope(trainer, options.inputs, options.keep_trainable, options.enable_grad)
