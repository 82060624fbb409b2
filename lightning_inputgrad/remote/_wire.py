"""The messages behind ``send`` and ``recv``: a header, a tensor, and at most one reply on a tag of its own."""

import itertools
import json
import math
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

# Far from the small tags that the user's own `dist.send` calls take.
_TENSOR_TAG = 0x5A000000
_reply_numbers = itertools.count()
_HEADER_BYTES = 512


class Reply(IntEnum):
    PENDING = 0
    GRADIENT = 1
    UNUSED = 2
    GRAD_MODE_OFF = 3


class Peer(NamedTuple):
    rank: int
    group: Any

    def check(self) -> "Peer":
        if not dist.is_initialized():
            raise RuntimeError("There is no process group. Call `torch.distributed.init_process_group('gloo')` first.")
        if dist.get_rank(self.group) < 0:
            raise ValueError(f"Rank {dist.get_rank()} is not in `group`. Pass a group that holds both ranks.")
        members = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        others = [rank for rank in members if rank != dist.get_rank()]
        if self.rank not in others:
            raise ValueError(f"Expected the global rank of another process, one of {others}, but got {self.rank!r}.")
        if "cpu:" not in dist.get_backend_config(self.group):
            raise ValueError(
                f"The {dist.get_backend(self.group)} backend has no message tags, which keep gradients apart. "
                "Pass `group=torch.distributed.new_group(backend='gloo')` on both ranks."
            )
        return self


class Header(NamedTuple):
    dtype: str
    shape: list[int]
    reply_tag: int | None

    def buffer(self) -> Tensor:
        """Room for the tensor's bytes, which any backend can carry, and a ``Reply`` after them."""
        return torch.zeros(
            math.prod(self.shape) * getattr(torch, self.dtype).itemsize + 1, dtype=torch.uint8, device="cpu"
        )

    def tensor_in(self, buffer: Tensor) -> Tensor:
        return buffer[:-1].view(getattr(torch, self.dtype)).view(self.shape)


class Mailbox:
    """Listens for a reply from before the tensor leaves, so that the receiver never waits to deliver it."""

    def __init__(self, peer: Peer, header: Header) -> None:
        self._header = header
        self._buffer = header.buffer()
        self._work: Any = dist.irecv(self._buffer, peer.rank, peer.group, header.reply_tag or 0)
        _listening.add(self)

    @property
    def has_reply(self) -> bool:
        return bool(self._buffer[-1] != Reply.PENDING)

    def collect(self) -> tuple[Reply, Tensor]:
        work = self._work
        self._work = None
        if work is not None:  # a second wait would be for a second message
            work.wait()
        _listening.discard(self)
        return Reply(int(self._buffer[-1])), self._header.tensor_in(self._buffer)


class _Listening(set[Mailbox]):
    """The backend writes to these even if their sender has lost interest."""

    _sends_until_sweep = 0

    def add(self, mailbox: Mailbox) -> None:
        # Each sweep is paid for by as many sends as it leaves mailboxes, so the time stays linear.
        self._sends_until_sweep -= 1
        if self._sends_until_sweep < 0:
            for answered in [other for other in self if other.has_reply]:
                answered.collect()
            self._sends_until_sweep = len(self)
        super().add(mailbox)


_listening = _Listening()


def post(tensor: Tensor, peer: Peer, wants_reply: bool) -> Mailbox | None:
    reply_tag = _TENSOR_TAG + 1 + next(_reply_numbers) % 2**24 if wants_reply else None
    header = Header(str(tensor.dtype).removeprefix("torch."), list(tensor.shape), reply_tag)
    buffer = header.buffer()
    header.tensor_in(buffer).copy_(tensor.detach())
    mailbox = Mailbox(peer, header) if wants_reply else None
    text = bytearray(json.dumps(header).encode().ljust(_HEADER_BYTES))
    for message in (torch.frombuffer(text, dtype=torch.uint8), buffer):
        dist.send(message, peer.rank, peer.group, _TENSOR_TAG)
    return mailbox


def fetch(peer: Peer) -> tuple[Header, Tensor]:
    text = bytearray(_HEADER_BYTES)
    dist.recv(torch.frombuffer(text, dtype=torch.uint8), peer.rank, peer.group, _TENSOR_TAG)
    header = Header(*json.loads(text))
    buffer = header.buffer()
    dist.recv(buffer, peer.rank, peer.group, _TENSOR_TAG)
    return header, header.tensor_in(buffer).clone()


def answer(peer: Peer, header: Header, reply: Reply, gradient: Tensor | None = None) -> None:
    buffer = header.buffer()
    buffer[-1] = reply
    if gradient is not None:
        header.tensor_in(buffer).copy_(gradient.detach())
    dist.send(buffer, peer.rank, peer.group, header.reply_tag or 0)
