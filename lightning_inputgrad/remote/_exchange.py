"""``send`` and ``recv``: point-to-point transfer that autograd follows."""

import itertools
import time
import weakref
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.graph import is_recording
from lightning_inputgrad.remote._first_order import first_order_only
from lightning_inputgrad.remote._wire import Header, Mailbox, Peer, Reply, answer, fetch, post

_ONLY_ONCE = (
    "The gradient of this tensor has crossed the process boundary already. `lightning_inputgrad.remote` carries first "
    "derivatives only, in one backward pass: no second derivative or second pass. Add up the losses and call "
    "`backward()` once."
)
# How long a token may hold up a gradient that its own reply may depend on.
_OUT_OF_TURN_SECONDS = 5.0
_POLL_SECONDS = 0.02

_turns = itertools.count()
# The nodes of received tensors whose gradient has not gone home yet, by their turn.
_unanswered: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def send(tensor: Tensor, dst: int, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """Send a tensor with its shape and dtype. Blocks until ``dst`` calls ``recv``.

    Args:
        tensor: Any dense tensor, on any device.
        dst: The global rank of the receiver.
        group: A process group with a CPU backend. Default: all ranks.

    Returns:
        A zero that stands for the receiver's loss: its ``backward()`` waits for the gradient and passes it on. It has
        no graph if ``tensor`` needs no gradient.
    """
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        kind = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"Expected a dense tensor, but got {kind}. Send each dense part in a call of its own.")
    peer = Peer(dst, group).check()
    mailbox = post(tensor, peer, wants_reply=tensor.requires_grad and is_recording())
    return torch.zeros((), device=tensor.device) if mailbox is None else _Send.apply(tensor, mailbox, peer)


def recv(src: int, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """Receive the next tensor that ``src`` sent, on the CPU. A backward pass through it sends its gradient home.

    Args:
        src: The global rank of the sender.
        group: The group that the sender used.
    """
    peer = Peer(src, group).check()
    header, tensor = fetch(peer)
    if header.reply_tag is None:
        return tensor
    if not is_recording():
        answer(peer, header, Reply.GRAD_MODE_OFF)
        return tensor
    # Autograd records a function only if one of its arguments requires grad.
    return _Recv.apply(torch.empty(0, requires_grad=True), [tensor], peer, header)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mailbox: Mailbox, peer: Peer) -> Tensor:
        ctx.pending = [(tensor, mailbox, peer)]
        ctx.turn = next(_turns)
        return tensor.real.new_zeros(())

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, None, None]:
        if not ctx.pending:
            raise RuntimeError(_ONLY_ONCE)
        _refuse_deadlock(ctx.turn, ctx.pending[0][1])
        tensor, mailbox, peer = ctx.pending.pop()
        reply, gradient = mailbox.collect()
        if reply is Reply.GRAD_MODE_OFF:
            raise RuntimeError(
                f"Rank {peer.rank} received this tensor with grad mode off, so no gradient will come. Evaluate under "
                "`input_grad_mode` there, or skip `backward()` here."
            )
        if reply is Reply.UNUSED:
            return None, None, None
        return first_order_only(gradient.to(tensor.device) * weight.detach(), tensor, weight), None, None


class _Recv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed: list[Tensor], peer: Peer, header: Header) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.peer = peer
        ctx.header = header
        ctx.turn = next(_turns)
        _unanswered[ctx.turn] = ctx
        # Once the graph is gone no gradient can come, and the sender must not wait for one.
        ctx.unanswered = weakref.finalize(ctx, _answer_unused, peer, header)
        ctx.unanswered.atexit = False
        return boxed[0]  # returning an argument would make a view, which refuses in-place operations

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if not ctx.unanswered.detach():
            raise RuntimeError(_ONLY_ONCE)
        del _unanswered[ctx.turn]
        answer(ctx.peer, ctx.header, Reply.UNUSED if gradient is None else Reply.GRADIENT, gradient)
        return None, None, None, None


def _refuse_deadlock(turn: int, mailbox: Mailbox) -> None:
    """Later tensors answer first only within one of autograd's queues, and each device has its own.

    Out of turn, a token would block its queue, and with it the gradient that the other rank may be waiting for.
    """

    def holds_up_a_gradient() -> bool:
        return any(later > turn and torch_private.is_still_to_run(node) for later, node in list(_unanswered.items()))

    idle_seconds = 0.0
    while not mailbox.has_reply and holds_up_a_gradient():
        start = time.monotonic()
        used = time.process_time()
        time.sleep(_POLL_SECONDS)
        # Another queue that is still at work may yet send that gradient.
        if time.process_time() - used < (time.monotonic() - start) / 2:
            idle_seconds += _POLL_SECONDS
        if idle_seconds > _OUT_OF_TURN_SECONDS:
            raise RuntimeError(
                "A token waits for its gradient, and holds up the gradient of a tensor that was received after it. "
                "That happens when the sent tensor and the loss are on different devices. Keep both on one device, or "
                "call `backward()` under `torch.autograd.set_multithreading_enabled(False)`."
            )


def _answer_unused(peer: Peer, header: Header) -> None:
    with suppress(RuntimeError, ValueError):  # the sender or the group may be gone, and then nobody waits
        answer(peer, header, Reply.UNUSED)
