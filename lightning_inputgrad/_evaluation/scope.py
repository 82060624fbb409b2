"""Input derivatives for each evaluation: frozen parameters, grad mode, marked batches and released graphs."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._evaluation.activations import has_only_our_graph
from lightning_inputgrad._evaluation.batches import InputMarker, Selector, apart_from_data_set
from lightning_inputgrad._evaluation.freezing import kept_parameters
from lightning_inputgrad._evaluation.graphs import GraphReleaser, KeptOutputs, without_graph
from lightning_inputgrad._evaluation.hook_view import HookView, showing
from lightning_inputgrad._evaluation.kept_tensors import detach_kept_tensors
from lightning_inputgrad._evaluation.mode import enter_input_gradients, remember_modes
from lightning_inputgrad._evaluation.notes import explain, lacks_graph
from lightning_inputgrad._evaluation.recording import Recording
from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.graph import recording_graphs
from lightning_inputgrad._utils.patching import patched, replaced
from lightning_inputgrad._utils.signals import close_whole, uninterrupted

_FLAG_WARNING = (
    "This line reads `requires_grad` of a parameter as False, because lightning_inputgrad freezes the parameters in "
    "validation, test and prediction. If your code needs the real flag, name the parameter in `keep_trainable`."
)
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
        self._recording: Recording | None = None
        self._has_warned = False
        self._view: HookView | None = None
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
                self._explain(error)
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
            self._view = None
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
        refuses_two_meanings = self._enable_grad is None
        self._recording = enter_input_gradients(
            stack, module, modules, self._keep_trainable, wrapper, refuses_two_meanings
        )
        self._recording.freeze.readings.on_reading = self._warn_of_reading
        self._view = HookView(self._recording.freeze)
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
        self._begin()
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
            output = proceed(*args, **kwargs)
            # Lightning deep-copies a dataclass to move it, which fails on a tensor with a graph beside its fields.
            return without_graph(output) if self.stage == "predict" else output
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
            if self._recording is not None and self._recording.stock_mode.has_outside_nodes():
                self._detach_kept(self._recording.is_constant_on_stock)
            self._unfreeze()
            torch.set_grad_enabled(False)
            proceed()

    def _writers(self) -> list[Any]:
        """Lightning's own hooks lead to the user's code in these."""
        callbacks = self.trainer.callbacks if self.stage == "predict" else ()
        return [callback for callback in callbacks if hasattr(callback, "write_on_batch_end")]

    def _run_hooks(self, proceed: Proceed) -> Any:
        self._begin()
        result = self._in_view(proceed)
        self._refreeze()
        return result

    def _in_view(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        with showing(self._view):
            return proceed(*args, **kwargs)

    def _begin(self) -> None:
        if self._recording is not None:
            self._recording.begin()

    def _refreeze(self) -> None:
        if self._recording is not None:
            self._recording.freeze.refreeze()

    def _explain(self, error: BaseException) -> None:
        if self._recording is not None and not lightning_private.is_tuner_exit(error):
            has_read_flag = bool(self._recording.freeze.readings.ever_misread)
            explain(error, self._enable_grad, self._recording.stock_mode.has_block, has_read_flag)

    def _warn_of_reading(self, frame: FrameType) -> None:
        if not self._has_warned:
            self._has_warned = True
            module = frame.f_globals.get("__name__")
            warnings.warn_explicit(_FLAG_WARNING, UserWarning, frame.f_code.co_filename, frame.f_lineno, module)

    def _detach_kept(self, should_detach: Callable[[Tensor], bool]) -> None:
        step = getattr(self.trainer.lightning_module, f"{self._prefix}_step")
        detach_kept_tensors(self.trainer, step, should_detach)

    def _release_graphs(self, loader: int) -> None:
        recording = self._recording
        if recording is not None and recording.activations.has_acted and recording.stock_mode.has_outside_nodes():
            # What a step keeps of such activations would hold their graphs, and need more memory than on stock.
            self._detach_kept(lambda tensor: recording.is_constant_on_stock(tensor) and has_only_our_graph(tensor))
        if (
            self.stage == "predict"
            and self._has_batch_hooks
            and (stored := lightning_private.stored_predictions(self.loop)[loader])
        ):
            stored[-1] = without_graph(stored[-1])
        self._graphs.after_batch()


def _write_without_graph(write: Proceed, trainer: Any, module: Any, prediction: Any, *args: Any, **kwargs: Any) -> Any:
    return write(trainer, module, without_graph(prediction), *args, **kwargs)
