"""Lending rank 0's buffers to the other ranks for one evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._ranks.gathering import gather_objects
from lightning_inputgrad._upstream import torch_private


def shared_buffers(module: nn.Module, wrapper: DistributedDataParallel | None) -> dict[str, Tensor]:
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
def buffers_of_rank_zero(buffers: dict[str, Tensor], group: "dist.ProcessGroup") -> Iterator[None]:
    """Give every rank the buffers that a checkpoint would hold, then return its own so that training is unchanged."""
    forms = gather_objects(
        "the sharing of buffers", {name: (buffer.shape, buffer.dtype) for name, buffer in buffers.items()}
    )
    first, *others = (forms[rank] for rank in dist.get_process_group_ranks(group))
    alike = [buffers[name] for name, form in first.items() if all(other.get(name) == form for other in others)]
    received = _broadcast(alike, group)
    lent = [
        (buffer.detach(), buffer.detach().clone(), theirs)
        for buffer, theirs in zip(alike, received, strict=True)
        if not torch.equal(buffer, theirs)
    ]
    del received
    try:
        for buffer, _, theirs in lent:
            buffer.copy_(theirs)
        yield
    finally:
        for buffer, original, theirs in lent:
            if torch.equal(buffer, theirs):  # what evaluation wrote on purpose stays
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
