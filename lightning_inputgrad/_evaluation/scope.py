"""Input derivatives for each evaluation: frozen parameters, grad mode, marked batches and released graphs."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._evaluation.batches import InputMarker, Selector, apart_from_data_set
from lightning_inputgrad._evaluation.freezing import Freeze, explain_freezing, kept_parameters, lacks_graph
from lightning_inputgrad._evaluation.grad_mode import StockGradMode, explain_grad_mode
from lightning_inputgrad._evaluation.graphs import GraphReleaser, KeptOutputs, without_graph
from lightning_inputgrad._evaluation.hook_view import HookView, showing
from lightning_inputgrad._evaluation.mode import enter_input_gradients, remember_modes
from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.graph import recording_graphs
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
        self._until_end_hooks = ExitStack()
        self._prefix = lightning_private.hook_prefix(self.stage)
        self._is_open = False
        self._bypassed_wrapper: DistributedDataParallel | None = None
        self._freeze: Freeze | None = None
        self._view: HookView | None = None
        self._stock_mode: StockGradMode | None = None
        self._marker, self._outputs = InputMarker(inputs), KeptOutputs()
        self._graphs = GraphReleaser(trainer)
        self._is_running = self._has_batch_hooks = False
        self._unmarked_loader: int | None = None

    def around_strategy_setup(self, proceed: Proceed, trainer: Trainer) -> None:
        proceed(trainer)
        # Raise now what the first evaluation would raise, which may be an epoch of training away.
        kept_parameters(trainer.lightning_module, self._keep_trainable, self.ddp_wrapper())

    def around_run(self, proceed: Proceed) -> Any:
        # The batch size finder starts runs from inside a hook of a run.
        is_nested, self._is_running = self._is_running, True
        with showing(None):
            if is_nested:
                self.close()
            modules = list(self.trainer.lightning_module.modules())
            restore_modes = remember_modes(modules)
            try:
                with recording_graphs():
                    self._open(modules)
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
                    self._open(modules)

    def close(self) -> None:
        # After each run, and once more after the Trainer call, in case a Ctrl-C has cut it short.
        self._unfreeze()
        if self._bypassed_wrapper is not None:
            self.trainer.strategy.model = self._bypassed_wrapper
            self._bypassed_wrapper = None

    def _unfreeze(self) -> None:
        if self._is_open:
            close_whole(self._until_end_hooks)
            self._view = self._stock_mode = None
            self._is_open = False

    @uninterrupted()
    def _open(self, modules: list[nn.Module]) -> None:
        module, wrapper, stack = self.trainer.lightning_module, self.ddp_wrapper(), self._until_end_hooks
        self._is_open = True
        if wrapper is not None:
            # With grad mode on, each forward through the wrapper would be a collective.
            self._bypassed_wrapper, self.trainer.strategy.model = wrapper, module
        if self.loop.inference_mode:
            stack.enter_context(replaced(self.loop, "inference_mode", False))
        for writer in self._writers():
            stack.enter_context(patched(writer, "write_on_batch_end", _write_without_graph))
        self._freeze = enter_input_gradients(stack, module, modules, self._keep_trainable, wrapper)
        self._view = HookView(self._freeze)
        if self._enable_grad is None:
            self._stock_mode = stack.enter_context(StockGradMode(self._freeze))
        self._marker, self._graphs = InputMarker(self._inputs), GraphReleaser(self.trainer)

    def around_setup_data(self, proceed: Proceed) -> None:
        if self._is_running and self._enable_grad is not False:
            # The first call inside the loop's `no_grad`, which puts grad mode back when the run ends.
            torch.set_grad_enabled(True)
        if lightning_private.keeps_loaders(self.loop):
            proceed()
        else:
            self._run_hooks(proceed)

    def around_start_hooks(self, proceed: Proceed) -> None:
        self._run_hooks(proceed)
        # The view has a cost for each operation, so batches skip it unless the user has a batch hook.
        names = f"on_{self._prefix}_batch_start", f"on_{self._prefix}_batch_end", *_TRANSFER_HOOKS
        self._has_batch_hooks = bool(self._writers()) or lightning_private.has_user_hook(self.trainer, *names)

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
        with showing(None):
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
        with showing(None):
            self._graphs.after_epoch(lightning_private.has_user_hook(self.trainer, f"on_{self._prefix}_epoch_end"))
            self._outputs.detach()
            self._unfreeze()
            torch.set_grad_enabled(False)
            proceed()

    def _writers(self) -> list[Any]:
        """Lightning's own hooks lead to the user's code in these."""
        callbacks = self.trainer.callbacks if self.stage == "predict" else ()
        return [callback for callback in callbacks if hasattr(callback, "write_on_batch_end")]

    def _run_hooks(self, proceed: Proceed) -> Any:
        if self._stock_mode is not None:
            self._stock_mode.begin(is_batch=False)
        result = self._in_view(proceed)
        self._refreeze()
        return result

    def _in_view(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        with showing(self._view):
            return proceed(*args, **kwargs)

    def _refreeze(self) -> None:
        if self._freeze is not None:
            self._freeze.refreeze()

    def _release_graphs(self, loader: int) -> None:
        if self.stage == "predict" and (stored := lightning_private.stored_predictions(self.loop)[loader]):
            stored[-1] = without_graph(stored[-1])
        self._graphs.after_batch()


def _write_without_graph(write: Proceed, trainer: Any, module: Any, prediction: Any, *args: Any, **kwargs: Any) -> Any:
    return write(trainer, module, without_graph(prediction), *args, **kwargs)
