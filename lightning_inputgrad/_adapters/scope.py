"""Input derivatives for each run of a Trainer's evaluation loops: the one implementation behind callback and strategy.

It wraps the loops and not the ``on_*_start`` hooks. So it comes before every callback whatever their order, survives
``Tuner`` (which removes callbacks), and cleans up in a ``finally``.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.utilities.seed import isolate_rng
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from lightning_inputgrad._adapters.options import STAGES, HasOptions, Options
from lightning_inputgrad._core.batches import apart_from_data_set, mark_inputs, without_graph
from lightning_inputgrad._core.freezing import kept_parameters
from lightning_inputgrad._core.metric_graphs import GraphReleaser, find_metrics
from lightning_inputgrad._core.mode import input_gradients, remember_modes
from lightning_inputgrad._ranks.buffers import buffers_of_rank_zero
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import patched, replaced

_STEP_HOOKS = {"validate": "validation_step", "test": "test_step", "predict": "predict_step"}

# Not kept on the callback or the strategy, which must stay picklable and may serve several Trainers.
_attached: WeakKeyDictionary[Trainer, ExitStack] = WeakKeyDictionary()


class EvaluationScope:
    """Wraps ``run`` of the loop that the current Trainer call evaluates in."""

    def __init__(self, trainer: Trainer, stage: str, loop: Any, options: Options) -> None:
        self.trainer, self.stage, self.loop, self.options = trainer, stage, loop, options
        self._whole_run, self._until_end_hooks = ExitStack(), ExitStack()
        self._running = self._batch_is_due = False
        self._graphs: GraphReleaser | None = None

    @classmethod
    def of(cls, trainer: Trainer) -> "EvaluationScope | None":
        """The scope for the current Trainer call, or ``None`` if its stage is left out."""
        stage = next((stage for stage in STAGES if trainer.state.fn == stage), "validate")
        options = HasOptions.combined(trainer, stage)
        if options is None:
            return None
        loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else getattr(trainer, f"{stage}_loop")
        return cls(trainer, stage, loop, options)

    def attach(self) -> ExitStack:
        """Start wrapping. The returned stack is closed by ``detach``."""
        self.detach(self.trainer)
        stack = _attached[self.trainer] = ExitStack()
        stack.enter_context(patched(self.loop, "run", self._run))
        return stack

    @staticmethod
    def detach(trainer: Trainer) -> None:
        _attached.pop(trainer, ExitStack()).close()

    def check(self) -> None:
        """Raise now what the first evaluation would raise, which may be an epoch of training away."""
        kept_parameters(self.trainer.lightning_module, self.options.keep_trainable, self._ddp_wrapper())

    def metrics(self) -> dict[str, Metric]:
        trainer: Any = self.trainer
        owners = {"model": trainer.lightning_module, "datamodule": trainer.datamodule}
        for callback in trainer.callbacks:
            name = type(callback).__name__
            while name in owners:
                name += "'"
            owners[name] = callback
        return find_metrics(owners)

    def _ddp_wrapper(self) -> DistributedDataParallel | None:
        model = self.trainer.strategy.model
        return model if isinstance(model, DistributedDataParallel) else None

    def _run(self, run: Callable[[], Any]) -> Any:
        # The batch size finder starts runs from inside a run.
        is_nested, self._running = self._running, True
        self._whole_run.close()
        restore_modes = remember_modes(self.trainer.lightning_module)
        try:
            with torch.inference_mode(False), self._whole_run:
                self._open()
                return run()
        except BaseException:
            restore_modes()  # Lightning does this only after a run that ends well
            raise
        finally:
            self._running = is_nested
            if is_nested:
                self._open()

    def _open(self) -> None:
        loop, strategy, module = self.loop, self.trainer.strategy, self.trainer.lightning_module
        enter = self._whole_run.enter_context
        wrapper = self._ddp_wrapper()
        if self.trainer.state.fn == "fit":
            enter(isolate_rng())  # even starting a loader draws a number that training would have drawn
        if wrapper is not None:
            # With grad mode on, each forward through the wrapper would be a collective.
            enter(buffers_of_rank_zero(wrapper))
            enter(replaced(strategy, "model", module))
        enter(replaced(loop, "inference_mode", False))
        enter(patched(loop, "setup_data", self._setup_data))
        enter(patched(loop, lightning_private.step_method(self.stage), self._batch))
        enter(patched(loop, lightning_private.end_method(self.stage), self._end))
        enter(patched(strategy, "batch_to_device", self._batch_to_device))
        enter(patched(strategy, _STEP_HOOKS[self.stage], self._step))
        enter(self._until_end_hooks).enter_context(input_gradients(module, self.options.keep_trainable, wrapper))
        self._graphs = None

    def _setup_data(self, setup_data: Callable[[], None]) -> None:
        # The first call inside the loop's `no_grad`, which puts grad mode back when the run ends.
        torch.set_grad_enabled(True)
        setup_data()

    def _batch(self, run: Callable[..., None], batch: Any, index: int, loader: int, iterator: Any) -> None:
        if iterator is not None and self.options.inputs:
            raise ValueError(
                "`inputs` cannot mark batches that a step takes from `dataloader_iter` itself. Remove the option and "
                "call `requires_grad_()` on those tensors in the step."
            )
        self._batch_is_due = iterator is None
        torch.set_grad_enabled(True)  # a hook may have turned it off by hand
        run(apart_from_data_set(batch), index, loader, iterator)
        # Looked for only now, because hooks and the first step may create metrics.
        self._graphs = self._graphs or GraphReleaser(self.metrics().values())
        self._graphs.release()

    def _batch_to_device(self, transfer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Users call this method too, on data that is not the batch.
        is_batch, self._batch_is_due = self._batch_is_due, False
        batch = transfer(*args, **kwargs)
        return mark_inputs(batch, self.options.inputs) if is_batch and self.options.inputs else batch

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return without_graph(step(*args, **kwargs))

    def _end(self, call_end_hooks: Callable[[], None]) -> None:
        # These hooks copy, swap and save weights, so they get the model and grad mode that they get without us.
        GraphReleaser(self.metrics().values()).release()
        self._until_end_hooks.close()
        torch.set_grad_enabled(False)
        call_end_hooks()
