"""Keeping the ranks in step through one Trainer call."""

import atexit
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lightning_inputgrad._adapters.loaders import setup_shards
from lightning_inputgrad._adapters.logged_values import LoggedValues
from lightning_inputgrad._adapters.scope import EvaluationScope
from lightning_inputgrad._ranks.metric_sync import MetricSync
from lightning_inputgrad._ranks.rendezvous import Rendezvous
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.patching import patched


class Coordinator:
    """Puts a meeting before each collective of an evaluation, and passes a failure on to every rank."""

    def __init__(self, scope: EvaluationScope, exact_sharding: bool, timeout: timedelta) -> None:
        self._scope, self._exact_sharding = scope, exact_sharding
        self._rendezvous = Rendezvous(timeout)
        self._is_guarding = False
        self._place = ""

    def attach(self, stack: ExitStack) -> None:
        stack.callback(self._rendezvous.close)
        stack.enter_context(patched(self._scope.loop, "run", self._run))
        # `fit` may also set the loaders up before the first run.
        stack.enter_context(patched(self._scope.loop, "setup_data", self._setup_data))

    def fail(self, error: BaseException) -> None:
        launcher = self._scope.trainer.strategy.launcher
        if not self._rendezvous.report(error) and launcher is not None:
            # Lightning's subprocess launcher would leave a blocked child behind when its parent ends.
            atexit.register(launcher.kill, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _setup_data(self, setup_data: Callable[[], None]) -> None:
        with self._guarded():
            setup_shards(self._scope, self._rendezvous, self._exact_sharding, setup_data)

    def _run(self, run: Callable[[], Any]) -> Any:
        scope, rendezvous = self._scope, self._rendezvous
        metrics = MetricSync(rendezvous)

        def end_batches(on_run_end: Callable[[], Any]) -> Any:
            metrics.adopt(scope.metrics())
            metrics.forget_results()
            rendezvous.meet("the end of the batches")
            return on_run_end()

        with self._guarded(), ExitStack() as stack:
            rendezvous.meet("the start of the evaluation")
            stack.callback(metrics.close)
            metrics.adopt(scope.metrics(), new=False)
            stack.enter_context(patched(scope.loop, lightning_private.step_method(scope.stage), self._batch))
            stack.enter_context(patched(scope.loop, "on_run_end", end_batches))
            if scope.stage != "predict":
                LoggedValues(scope, rendezvous, metrics).attach(stack)
            result = run()
            # A collective, so that rank 0 cannot leave with the store while another rank still reads it.
            unfinished = rendezvous.gather("the end of the evaluation", metrics.unfinished())
        metrics.keep_exact(name for names in unfinished for name in names)
        return result

    def _batch(self, run: Callable[..., None], batch: Any, index: int, loader: int, iterator: Any) -> None:
        self._rendezvous.advance()
        self._place = f" in batch {index} of loader {loader}"
        run(batch, index, loader, iterator)
        self._place = ""
        self._rendezvous.advance()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        if self._is_guarding:
            yield
            return
        self._is_guarding = True
        try:
            with ExitStack() as stack:
                strategy = self._scope.trainer.strategy
                for name in ("barrier", "broadcast"):
                    stack.enter_context(patched(strategy, name, partial(self._plain_collective, name)))
                for name in ("all_gather", "reduce"):
                    stack.enter_context(patched(strategy, name, partial(self._tensor_collective, name)))
                yield
        except BaseException as error:
            # Now, because callbacks may run collectives in `on_exception`, which comes before the strategy's.
            self._rendezvous.report(error)
            raise
        finally:
            self._is_guarding = False

    def _plain_collective(self, kind: str, collective: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._rendezvous.meet(f"`{kind}`{self._place}")
        return collective(*args, **kwargs)

    def _tensor_collective(
        self, kind: str, collective: Callable[..., Any], tensor: Any, group: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(tensor, Tensor) and dist.get_world_size(group) == self._rendezvous.world_size:
            self._rendezvous.meet(f"`{kind}` of a {tensor.dtype} tensor of shape {tuple(tensor.shape)}{self._place}")
        return collective(tensor, group, *args, **kwargs)
