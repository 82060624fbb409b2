"""The state in which the user's code runs during an evaluation: frozen parameters, grad mode on, and marked inputs.

Lightning runs evaluations under ``inference_mode`` or ``no_grad``, and a step cannot leave the first by itself:
https://github.com/Lightning-AI/pytorch-lightning/issues/14497. Whichever way an evaluation ends, flags, gradients,
modes and the DDP wrapper are put back. ``EvaluationHooks`` in ``_callback.py`` calls these methods in their order.
"""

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
from lightning_inputgrad._evaluation.graph_tracker import GraphTracker
from lightning_inputgrad._evaluation.graphs import GraphReleaser, KeptOutputs, without_graph
from lightning_inputgrad._evaluation.hook_view import HookView, using_view
from lightning_inputgrad._evaluation.kept_tensors import detach_kept_tensors
from lightning_inputgrad._evaluation.mode import enter_input_gradients, remember_modes
from lightning_inputgrad._evaluation.notes import explain, lacks_graph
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
    """One for each Trainer call. It is open from the start of each run until that run's ``on_*_end`` hooks.

    While it is open, ``_until_end_hooks`` holds what undoes every change. Between two runs it changes nothing.
    """

    def __init__(
        self, trainer: Trainer, inputs: tuple[Selector, ...], keep_trainable: tuple[str, ...], enable_grad: bool | None
    ) -> None:
        super().__init__(trainer)
        self._inputs = inputs
        self._keep_trainable = keep_trainable
        self._enable_grad = enable_grad
        self._until_end_hooks = ExitStack()
        self._prefix = lightning_private.hook_prefix(self.stage)
        self._is_open = False
        self._bypassed_wrapper: DistributedDataParallel | None = None
        self._tracker: GraphTracker | None = None
        self._has_warned = False
        self._view: HookView | None = None
        self._marker = InputMarker(inputs)
        self._outputs = KeptOutputs()
        self._graphs = GraphReleaser(trainer)
        self._is_running = self._has_batch_hooks = False
        self._unmarked_loader: int | None = None

    def check_patterns(self) -> None:
        kept_parameters(self.trainer.lightning_module, self._keep_trainable, self.ddp_wrapper())

    def run_frozen(self, proceed: Proceed) -> Any:
        # The batch size finder starts runs from inside a hook of a run.
        is_nested = self._is_running
        self._is_running = True
        with using_view(None):
            if is_nested:
                self.restore()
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
                self.restore()
                self._is_running = is_nested
                if is_nested:
                    self._open(modules)

    def restore(self) -> None:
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
        module = self.trainer.lightning_module
        wrapper = self.ddp_wrapper()
        stack = self._until_end_hooks
        self._is_open = True
        if wrapper is not None:
            # With grad mode on, each forward through the wrapper would be a collective.
            self._bypassed_wrapper = wrapper
            self.trainer.strategy.model = module
        if self.loop.inference_mode:
            stack.enter_context(replaced(self.loop, "inference_mode", False))
        for writer in self._writers():
            stack.enter_context(patched(writer, "write_on_batch_end", _write_without_graph))
        checks_ambiguity = self._enable_grad is None
        self._tracker = enter_input_gradients(stack, module, modules, self._keep_trainable, wrapper, checks_ambiguity)
        self._tracker.freeze.readings.on_reading = self._warn_of_reading
        self._view = HookView(self._tracker.freeze)
        self._marker = InputMarker(self._inputs)
        self._graphs = GraphReleaser(self.trainer)

    def enable_grad(self) -> None:
        """Lightning's ``no_grad`` is around this call, and puts grad mode back when the run ends."""
        if self._is_running and self._enable_grad is not False:
            torch.set_grad_enabled(True)

    def request_loaders(self, proceed: Proceed) -> None:
        if lightning_private.keeps_loaders(self.loop):
            proceed()
        else:
            self.run_hooks(proceed)

    def run_start_hooks(self, proceed: Proceed) -> None:
        self.run_hooks(proceed)
        # The view has a cost for each operation, so batches skip it unless the user has a batch hook.
        names = f"on_{self._prefix}_batch_start", f"on_{self._prefix}_batch_end", *_TRANSFER_HOOKS
        self._has_batch_hooks = bool(self._writers()) or lightning_private.has_user_hook(self.trainer, *names)

    def run_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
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
            run = partial(self.with_users_flags, proceed) if self._has_batch_hooks else proceed
            run(apart_from_data_set(batch), index, loader, iterator)
        except RuntimeError as error:
            if self._marker.complaint and lacks_graph(error):
                raise ValueError(self._marker.complaint) from error
            raise
        self._refreeze()

    def mark_inputs(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        # Users call this method too, on data that is not the batch.
        loader = self._unmarked_loader
        self._unmarked_loader = None
        batch = proceed(*args, **kwargs)
        if loader is None:
            return batch
        return self._marker.mark(batch, loader, lightning_private.combined(self.loop).in_sequence)

    def run_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        if not self._has_batch_hooks:
            output = proceed(*args, **kwargs)
            # Lightning deep-copies a dataclass to move it, which fails on a tensor with a graph beside its fields.
            return without_graph(output) if self.stage == "predict" else output
        with using_view(None):
            self._refreeze()
            output = proceed(*args, **kwargs)
            self._refreeze()
            self._outputs.watch(output)
        return output

    def restore_then(self, proceed: Proceed) -> None:
        with using_view(None):
            self._graphs.after_epoch(lightning_private.has_user_hook(self.trainer, f"on_{self._prefix}_epoch_end"))
            self._outputs.detach()
            if self._tracker is not None and self._tracker.stock_mode.has_outside_nodes():
                self._detach_kept(self._tracker.is_constant_on_stock)
            self._unfreeze()
            torch.set_grad_enabled(False)
            proceed()

    def _writers(self) -> list[Any]:
        """Lightning's own hooks lead to the user's code in these."""
        return lightning_private.prediction_writers(self.trainer) if self.stage == "predict" else []

    def run_hooks(self, proceed: Proceed) -> Any:
        self._begin()
        result = self.with_users_flags(proceed)
        self._refreeze()
        return result

    def with_users_flags(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        with using_view(self._view):
            return proceed(*args, **kwargs)

    def _begin(self) -> None:
        if self._tracker is not None:
            self._tracker.begin()

    def _refreeze(self) -> None:
        if self._tracker is not None:
            self._tracker.freeze.refreeze()

    def _explain(self, error: BaseException) -> None:
        if self._tracker is not None and not lightning_private.is_tuner_exit(error):
            has_read_flag = bool(self._tracker.freeze.readings.ever_misread)
            explain(error, self._enable_grad, self._tracker.stock_mode.has_block, has_read_flag)

    def _warn_of_reading(self, frame: FrameType) -> None:
        if not self._has_warned:
            self._has_warned = True
            module = frame.f_globals.get("__name__")
            warnings.warn_explicit(_FLAG_WARNING, UserWarning, frame.f_code.co_filename, frame.f_lineno, module)

    def _detach_kept(self, should_detach: Callable[[Tensor], bool]) -> None:
        step = getattr(self.trainer.lightning_module, f"{self._prefix}_step")
        detach_kept_tensors(self.trainer, step, should_detach)

    def release_graphs(self, loader: int) -> None:
        tracker = self._tracker
        if tracker is not None and tracker.activations.has_acted and tracker.stock_mode.has_outside_nodes():
            # What a step keeps of such activations would hold their graphs, and need more memory than on stock.
            self._detach_kept(lambda tensor: tracker.is_constant_on_stock(tensor) and has_only_our_graph(tensor))
        # A prediction has kept its graph for the batch hooks.
        has_graph = self.stage == "predict" and self._has_batch_hooks
        if has_graph and (stored := lightning_private.stored_predictions(self.loop)[loader]):
            stored[-1] = without_graph(stored[-1])
        self._graphs.after_batch()


def _write_without_graph(write: Proceed, trainer: Any, module: Any, prediction: Any, *args: Any, **kwargs: Any) -> Any:
    return write(trainer, module, without_graph(prediction), *args, **kwargs)
