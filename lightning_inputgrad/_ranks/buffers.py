"""Lending rank 0's buffers to the other ranks for one evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._upstream import torch_private


@contextmanager
def buffers_of_rank_zero(wrapper: DistributedDataParallel) -> Iterator[None]:
    """Give every rank the buffers that a checkpoint would hold, then return its own so that training is unchanged."""
    buffers = _shared_buffers(wrapper)
    received = [buffer.detach().clone(memory_format=torch.contiguous_format) for buffer in buffers]
    if received:
        torch_private.broadcast_coalesced(received, wrapper.process_group)
    lent = [
        (buffer.detach(), buffer.detach().clone(), theirs)
        for buffer, theirs in zip(buffers, received, strict=True)
        if not torch.equal(buffer, theirs)
    ]
    del received
    try:
        for buffer, _, theirs in lent:
            buffer.copy_(theirs)
        yield
    finally:
        for buffer, own, theirs in lent:
            if torch.equal(buffer, theirs):  # what evaluation wrote on purpose stays
                buffer.copy_(own)


def _shared_buffers(wrapper: DistributedDataParallel) -> list[Tensor]:
    shared = []
    for name, buffer in wrapper.module.named_buffers():
        owner, _, local_name = name.rpartition(".")
        is_saved = local_name not in torch_private.unsaved_buffer_names(wrapper.module.get_submodule(owner))
        if name not in wrapper.parameters_to_ignore and (is_saved or wrapper.broadcast_buffers):
            shared.append(buffer)
    return shared
