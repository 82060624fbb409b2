"""Input derivatives for each evaluation: frozen parameters, grad mode, marked batches and released graphs."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Trainer

from lightning_inputgrad._evaluation.batches import InputMarker, Selector, apart_from_data_set
from lightning_inputgrad._evaluation.freezing import Freeze, explain_freezing, kept_parameters, lacks_graph
from lightning_inputgrad._evaluation.grad_mode import StockGradMode, explain_grad_mode
from lightning_inputgrad._evaluation.graphs import GraphReleaser, KeptOutputs, metrics_of, without_graph
from lightning_inputgrad._evaluation.hook_view import HookView
from lightning_inputgrad._evaluation.mode import enter_input_gradients, remember_modes
from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import patched, replaced
from lightning_inputgrad._utils.signals import close_whole, uninterrupted

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Scope(Participant):
    """Freezes the parameters and keeps grad mode on, from the start of a run until its ``on_*_end`` hooks."""

    def __init__(
        self, trainer: Trainer, inputs: tuple[Selector, ...], keep_trainable: tuple[str, ...], enable_grad: bool | None
    ) -> None:
        super().__init__(trainer)
        self._inputs, self._keep_trainable, self._enable_grad = inputs, keep_trainable, enable_grad
        self._whole_run, self._until_end_hooks = ExitStack(), ExitStack()
        self._freeze: Freeze | None = None
        self._view: HookView | None = None
        self._stock_mode: StockGradMode | None = None
        self._marker, self._outputs = InputMarker(inputs), KeptOutputs()
        self._graphs: GraphReleaser | None = None
        self._is_running = self._has_batch_hooks = False
        self._unmarked_loader: int | None = None

    def around_strategy_setup(self, proceed: Proceed, trainer: Trainer) -> None:
        proceed(trainer)
        # Raise now what the first evaluation would raise, which may be an epoch of training away.
        kept_parameters(trainer.lightning_module, self._keep_trainable, self.ddp_wrapper())

    def around_run(self, proceed: Proceed) -> Any:
        # The batch size finder starts runs from inside a hook of a run.
        is_nested, self._is_running = self._is_running, True
        with HookView.hidden():
            if is_nested:
                self.close()
            restore_modes = remember_modes(self.trainer.lightning_module)
            try:
                with torch.inference_mode(False):
                    self._open()
                    return proceed()
            except BaseException as error:
                explain_freezing(error)
                explain_grad_mode(error, self._enable_grad, bool(self._stock_mode and self._stock_mode.has_block))
                restore_modes()  # Lightning does this only after a run that ends well
                raise
            finally:
                self.close()
                self._is_running = is_nested
                if is_nested:
                    self._open()

    def close(self) -> None:
        close_whole(self._whole_run)

    @uninterrupted()
    def _open(self) -> None:
        module, wrapper, enter = self.trainer.lightning_module, self.ddp_wrapper(), self._whole_run.enter_context
        if wrapper is not None:
            # With grad mode on, each forward through the wrapper would be a collective.
            enter(replaced(self.trainer.strategy, "model", module))
        enter(replaced(self.loop, "inference_mode", False))
        if self.stage == "predict":
            for callback in self.trainer.callbacks:
                if hasattr(callback, "write_on_batch_end"):
                    enter(patched(callback, "write_on_batch_end", _write_without_graph))
        stack = enter(self._until_end_hooks)
        self._freeze = enter_input_gradients(stack, module, self._keep_trainable, wrapper)
        stack.enter_context(replaced(self, "_view", HookView(self._freeze)))
        if self._enable_grad is None:
            stock_mode = StockGradMode(self._freeze)
            stack.enter_context(stock_mode.following())
            stack.enter_context(replaced(self, "_stock_mode", stock_mode))
        self._marker, self._graphs = InputMarker(self._inputs), None

    def around_setup_data(self, proceed: Proceed) -> None:
        if self._is_running and self._enable_grad is not False:
            # The first call inside the loop's `no_grad`, which puts grad mode back when the run ends.
            torch.set_grad_enabled(True)
        self._run_hooks(proceed)

    def around_start_hooks(self, proceed: Proceed) -> None:
        self._run_hooks(proceed)
        # The view has a cost for each operation, so batches skip it unless the user has a batch hook.
        prefix = f"on_{lightning_private.hook_prefix(self.stage)}_batch"
        names = f"{prefix}_start", f"{prefix}_end", *_TRANSFER_HOOKS
        self._has_batch_hooks = lightning_private.has_user_hook(self.trainer, *names)

    def around_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        if iterator is not None and self._inputs:
            raise ValueError(
                "`inputs` cannot mark batches that a step takes from `dataloader_iter` itself. Remove the option and "
                "call `requires_grad_()` on those tensors in the step."
            )
        self._unmarked_loader = loader if self._inputs else None
        if self._enable_grad is not False and not torch.is_grad_enabled():
            torch.set_grad_enabled(True)  # a hook has turned it off by hand
        if self._stock_mode is not None:
            self._stock_mode.begin(is_batch=True)
        try:
            run = partial(self._in_view, proceed) if self._has_batch_hooks else proceed
            run(apart_from_data_set(batch), index, loader, iterator)
        except RuntimeError as error:
            if self._marker.complaint and lacks_graph(error):
                raise ValueError(self._marker.complaint) from error
            raise
        self._refreeze()
        self._release_graphs(loader)

    def around_transfer(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        # Users call this method too, on data that is not the batch.
        loader, self._unmarked_loader = self._unmarked_loader, None
        batch = proceed(*args, **kwargs)
        if loader is None:
            return batch
        return self._marker.mark(batch, loader, lightning_private.combined(self.loop).in_sequence)

    def around_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        if not self._has_batch_hooks:
            return proceed(*args, **kwargs)
        with HookView.hidden():
            self._refreeze()
            output = proceed(*args, **kwargs)
            self._refreeze()
            self._outputs.watch(output)
        return output

    def around_checkpoint(self, proceed: Proceed, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._in_view(proceed, *args, **kwargs)

    def around_epoch_end(self, proceed: Proceed) -> Any:
        return self._run_hooks(proceed)

    def around_end_hooks(self, proceed: Proceed) -> None:
        # These hooks copy, swap and save weights, so they get the model and grad mode that they get without us.
        with HookView.hidden():
            GraphReleaser(metrics_of(self.trainer).values()).release()
            self._outputs.detach()
            close_whole(self._until_end_hooks)
            torch.set_grad_enabled(False)
            proceed()

    def _run_hooks(self, proceed: Proceed) -> Any:
        if self._stock_mode is not None:
            self._stock_mode.begin(is_batch=False)
        result = self._in_view(proceed)
        self._refreeze()
        return result

    def _in_view(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        with HookView.shown(self._view):
            return proceed(*args, **kwargs)

    def _refreeze(self) -> None:
        if self._freeze is not None:
            self._freeze.refreeze()

    def _release_graphs(self, loader: int) -> None:
        if self.stage == "predict" and (stored := lightning_private.stored_predictions(self.loop)[loader]):
            stored[-1] = without_graph(stored[-1])
        # Looked for only now, because hooks and the first step may create metrics.
        self._graphs = self._graphs or GraphReleaser(metrics_of(self.trainer).values())
        self._graphs.release()


def _write_without_graph(write: Proceed, trainer: Any, module: Any, prediction: Any, *args: Any, **kwargs: Any) -> Any:
    return write(trainer, module, without_graph(prediction), *args, **kwargs)
