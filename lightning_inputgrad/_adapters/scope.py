"""Input derivatives for each evaluation: the one implementation behind callback and strategy."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Trainer
from torchmetrics import Metric
from typing_extensions import override

from lightning_inputgrad._adapters.options import HasOptions, Options
from lightning_inputgrad._adapters.participant import Participant, Proceed, stage_of
from lightning_inputgrad._core.batches import InputMarker, apart_from_data_set
from lightning_inputgrad._core.explaining import explain_grad_mode, lacks_graph
from lightning_inputgrad._core.freezing import kept_parameters
from lightning_inputgrad._core.hook_view import HookView
from lightning_inputgrad._core.metric_graphs import GraphReleaser, find_metrics
from lightning_inputgrad._core.mode import input_gradients, remember_modes
from lightning_inputgrad._core.outputs import KeptOutputs
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import replaced

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_HARMLESS_MODULES = tuple(
    f"{package}.{module}"
    for package in ("pytorch_lightning", "lightning.pytorch")
    for module in ("core.hooks", "callbacks.callback", "callbacks.progress.tqdm_progress")
)


def check_options(trainer: Trainer) -> None:
    """Raise now what the first evaluation would raise, which may be an epoch of training away."""
    if options := HasOptions.combined(trainer, stage_of(trainer)):
        kept_parameters(trainer.lightning_module, options.keep_trainable, Participant(trainer).ddp_wrapper())


def metrics_of(trainer: Any) -> dict[str, Metric]:
    owners = {"model": trainer.lightning_module, "datamodule": trainer.datamodule}
    for callback in trainer.callbacks:
        name = type(callback).__name__
        while name in owners:
            name += "'"
        owners[name] = callback
    return find_metrics(owners)


def _has_batch_hooks(trainer: Any, stage: str) -> bool:
    """Whether code other than Lightning's empty defaults and progress bars runs around a step."""
    prefix = "on_validation" if stage == "validate" else f"on_{stage}"
    names = f"{prefix}_batch_start", f"{prefix}_batch_end", *_TRANSFER_HOOKS
    owners = trainer.lightning_module, trainer.datamodule, *trainer.callbacks
    hooks = (getattr(owner, name) for owner in owners for name in names if hasattr(owner, name))
    return not all(getattr(hook, "__module__", None) in _HARMLESS_MODULES for hook in hooks)


class Scope(Participant):
    """Freezes the parameters and keeps grad mode on, from the start of a run until its ``on_*_end`` hooks."""

    def __init__(self, trainer: Trainer, options: Options) -> None:
        super().__init__(trainer)
        self._options = options
        self._whole_run, self._until_end_hooks = ExitStack(), ExitStack()
        self._view: HookView | None = None
        self._marker, self._outputs = InputMarker(options.inputs), KeptOutputs()
        self._graphs: GraphReleaser | None = None
        self._is_running = self._has_batch_hooks = False
        self._unmarked_loader: int | None = None

    @override
    def around_run(self, proceed: Proceed) -> Any:
        # The batch size finder starts runs from inside a hook of a run.
        is_nested, self._is_running = self._is_running, True
        with HookView.hidden():
            self._whole_run.close()
            restore_modes = remember_modes(self.trainer.lightning_module)
            try:
                with torch.inference_mode(False), self._whole_run:
                    self._open()
                    return proceed()
            except BaseException as error:
                explain_grad_mode(error, self._options.enable_grad)
                restore_modes()  # Lightning does this only after a run that ends well
                raise
            finally:
                self._is_running = is_nested
                if is_nested:
                    self._open()

    def _open(self) -> None:
        module, wrapper, enter = self.trainer.lightning_module, self.ddp_wrapper(), self._whole_run.enter_context
        if wrapper is not None:
            # With grad mode on, each forward through the wrapper would be a collective.
            enter(replaced(self.trainer.strategy, "model", module))
        enter(replaced(self.loop, "inference_mode", False))
        enter(self._until_end_hooks)
        freeze = self._until_end_hooks.enter_context(input_gradients(module, self._options.keep_trainable, wrapper))
        self._until_end_hooks.enter_context(replaced(self, "_view", HookView(freeze)))
        self._marker, self._graphs = InputMarker(self._options.inputs), None

    @override
    def around_setup_data(self, proceed: Proceed) -> None:
        if self._is_running and self._options.enable_grad:
            # The first call inside the loop's `no_grad`, which puts grad mode back when the run ends.
            torch.set_grad_enabled(True)
        self._as_hook(proceed)

    def _as_hook(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        with HookView.shown(self._view):
            return proceed(*args, **kwargs)

    @override
    def around_checkpoint(self, proceed: Proceed, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._as_hook(proceed, *args, **kwargs)

    @override
    def around_epoch_end(self, proceed: Proceed) -> Any:
        return self._as_hook(proceed)

    @override
    def around_start_hooks(self, proceed: Proceed) -> None:
        self._as_hook(proceed)
        # Skip `HookView` for each batch unless the user has a batch hook.
        self._has_batch_hooks = _has_batch_hooks(self.trainer, self.stage)

    @override
    def around_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        if iterator is not None and self._options.inputs:
            raise ValueError(
                "`inputs` cannot mark batches that a step takes from `dataloader_iter` itself. Remove the option and "
                "call `requires_grad_()` on those tensors in the step."
            )
        self._unmarked_loader = loader if self._options.inputs else None
        if self._options.enable_grad:
            torch.set_grad_enabled(True)  # a hook may have turned it off by hand
        try:
            run = partial(self._as_hook, proceed) if self._has_batch_hooks else proceed
            run(apart_from_data_set(batch), index, loader, iterator)
        except RuntimeError as error:
            if self._marker.complaint and lacks_graph(error):
                raise ValueError(self._marker.complaint) from error
            raise
        # Looked for only now, because hooks and the first step may create metrics.
        self._graphs = self._graphs or GraphReleaser(metrics_of(self.trainer).values())
        self._graphs.release()

    @override
    def around_transfer(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        # Users call this method too, on data that is not the batch.
        loader, self._unmarked_loader = self._unmarked_loader, None
        batch = proceed(*args, **kwargs)
        if loader is None:
            return batch
        return self._marker.mark(batch, loader, lightning_private.combined(self.loop).in_sequence)

    @override
    def around_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        if not self._has_batch_hooks:
            return proceed(*args, **kwargs)
        with HookView.hidden():
            output = proceed(*args, **kwargs)
            self._outputs.watch(output)
        return output

    @override
    def around_end_hooks(self, proceed: Proceed) -> None:
        # These hooks copy, swap and save weights, so they get the model and grad mode that they get without us.
        with HookView.hidden():
            GraphReleaser(metrics_of(self.trainer).values()).release()
            self._outputs.detach()
            self._until_end_hooks.close()
            torch.set_grad_enabled(False)
            proceed()
