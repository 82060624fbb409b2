"""Scoring the buffers that a checkpoint would hold, on every rank."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from typing_extensions import override

from lightning_inputgrad._adapters.participant import Participant, Proceed
from lightning_inputgrad._ranks.buffers import buffers_of_rank_zero, shared_buffers


class SharedBuffers(Participant):
    """Lends rank 0's buffers twice: for the hooks, and again for the batches, as a hook may swap in other weights."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._for_batches = ExitStack()
        self._wrapper: Any = None
        self._is_due = False

    @override
    def around_run(self, proceed: Proceed) -> Any:
        self._wrapper = self.ddp_wrapper() or self._wrapper  # a nested run finds it hidden
        with ExitStack() as for_hooks, self._for_batches:
            # Outside `fit`, Lightning has just copied rank 0's state to the others.
            if self._wrapper is not None:
                self._lend(for_hooks)
            self._is_due = True
            result = proceed()
            if self._is_due:  # Lightning has skipped the loop on this rank
                self._lend(self._for_batches)
            return result

    @override
    def around_start_hooks(self, proceed: Proceed) -> None:
        proceed()
        self._is_due = False
        self._lend(self._for_batches)

    @override
    def around_epoch_end(self, proceed: Proceed) -> Any:
        self._for_batches.close()  # before the hook that swaps back
        return proceed()

    def _lend(self, stack: ExitStack) -> None:
        buffers = shared_buffers(self.trainer.lightning_module, self._wrapper)
        if dist.is_initialized() and (buffers or self._wrapper is not None):
            with torch.no_grad():
                group: Any = getattr(self._wrapper, "process_group", dist.group.WORLD)
                stack.enter_context(buffers_of_rank_zero(buffers, group))
