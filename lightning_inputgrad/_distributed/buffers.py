"""Evaluates every rank with rank 0's buffers, which are the ones that a checkpoint holds.

DDP sends them in each forward pass, but an evaluation bypasses DDP. Without this, each rank would score its own batch
norm statistics. Each rank gets its own buffers back afterwards, so training is unchanged.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._distributed.failures.rank_sync import RankSync
from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._upstream import torch_private


class SharedBuffers(Participant):
    """Lends rank 0's buffers twice: for the hooks, and again for the batches, as a hook may swap in other weights."""

    def __init__(self, trainer: Trainer, sync: RankSync) -> None:
        super().__init__(trainer)
        self._sync = sync
        self._for_batches = ExitStack()
        self._wrapper: DistributedDataParallel | None = None

    def around_run(self, proceed: Proceed) -> Any:
        self._wrapper = self.ddp_wrapper() or self._wrapper  # a nested run finds it hidden
        with ExitStack() as for_hooks, self._for_batches:
            # Outside `fit`, Lightning has just copied rank 0's state to the others.
            if self._wrapper is not None:
                self._lend(for_hooks)
            return proceed()

    def around_validation_start(self, proceed: Proceed) -> None:
        proceed()
        self._lend(self._for_batches)

    def around_validation_epoch_end(self, proceed: Proceed) -> Any:
        self._for_batches.close()  # before the hook that swaps back
        return proceed()

    @torch.no_grad()
    def _lend(self, stack: ExitStack) -> None:
        """The ranks have just met, at the start of the run or after its start hooks."""
        buffers = _shared_buffers(self.trainer.lightning_module, self._wrapper)
        group: Any = getattr(self._wrapper, "process_group", dist.group.WORLD)
        forms = self._sync.exchange({name: (buffer.shape, buffer.dtype) for name, buffer in buffers.items()})
        first, *others = (forms[rank] for rank in dist.get_process_group_ranks(group))
        alike = [buffers[name] for name, form in first.items() if all(other.get(name) == form for other in others)]
        stack.enter_context(_holding(alike, _broadcast(alike, group)))


def _shared_buffers(module: nn.Module, wrapper: DistributedDataParallel | None) -> dict[str, Tensor]:
    """Those that DDP itself keeps equal. Of the others only running statistics, as the rest may differ on purpose."""
    is_all = wrapper is not None and wrapper.broadcast_buffers
    buffers = dict(module.named_buffers()) if is_all else torch_private.running_statistics(module)
    ignored = () if wrapper is None else wrapper.parameters_to_ignore
    return {
        name: buffer
        for name, buffer in buffers.items()
        if name not in ignored and not nn.parameter.is_lazy(buffer) and buffer.layout == torch.strided
    }


@contextmanager
def _holding(buffers: list[Tensor], values: list[Tensor]) -> Iterator[None]:
    """Give the buffers these values, and then their own again so that training is unchanged."""
    lent = [
        (buffer.detach(), buffer.detach().clone(), value)
        for buffer, value in zip(buffers, values, strict=True)
        if not torch.equal(buffer, value)
    ]
    del values
    try:
        for buffer, _, value in lent:
            buffer.copy_(value)
        yield
    finally:
        for buffer, original, value in lent:
            if torch.equal(buffer, value):  # what evaluation wrote on purpose stays
                buffer.copy_(original)


def _broadcast(tensors: list[Tensor], group: "dist.ProcessGroup") -> list[Tensor]:
    """The tensors of the group's first rank, in one collective for each dtype and device."""
    by_kind: dict[tuple, list[int]] = {}
    for position, tensor in enumerate(tensors):
        by_kind.setdefault((tensor.dtype, tensor.device), []).append(position)
    received = list(tensors)
    for positions in by_kind.values():
        flat = torch.cat([tensors[position].detach().flatten() for position in positions])
        dist.broadcast(flat, dist.get_process_group_ranks(group)[0], group)
        for position, part in zip(positions, flat.split([tensors[at].numel() for at in positions]), strict=True):
            received[position] = part.view(tensors[position].shape)
    return received
