"""Moving pickles between all ranks, and waiting for a device without being stuck with it."""

import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

# The most device memory that a gather takes, whatever the size of the pickles.
_DEVICE_BYTES = 2**22


def gather_pickles(
    data: bytes,
    sizes: Sequence[int],
    device: torch.device | None = None,
    wait: Callable[[Any], object] = lambda work: work.wait(),
) -> list[Any]:
    """What each rank has pickled, given the ``sizes`` of all. It passes through ``device`` only if it must."""
    backends = dist.get_backend_config()
    device = torch.device("cpu") if "cpu:" in backends else device or torch.device(backends.partition(":")[0])
    length = min(max(sizes), _DEVICE_BYTES // (len(sizes) + 1))
    received = [bytearray() for _ in sizes]
    sent, *parts = torch.empty(len(sizes) + 1, length, dtype=torch.uint8, device=device).unbind()
    for start in range(0, max(sizes), length):
        piece = bytearray(data[start : start + length].ljust(length))
        sent.copy_(torch.frombuffer(piece, dtype=torch.uint8))
        wait(dist.all_gather(parts, sent, async_op=True))
        for whole, part, size in zip(received, parts, sizes, strict=True):
            whole += part[: max(size - start, 0)].cpu().numpy().data
    return [pickle.loads(received.pop(0)) for _ in sizes]


def drained(device: torch.device) -> "Future[None]":
    """Done when a GPU has finished all that is queued, which an unmatched NCCL call prevents for ever."""
    done: Future[None] = Future()

    def wait() -> None:
        try:
            torch.cuda.set_device(device)  # a new thread would otherwise open a context on the first GPU
            torch.cuda.synchronize(device)
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    threading.Thread(target=wait, name="inputgrad-drain", daemon=True).start()
    return done
