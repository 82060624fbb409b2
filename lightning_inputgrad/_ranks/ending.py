"""Freeing a rank that waits for a failed one, and ending a process that cannot be freed."""

import faulthandler
import logging
import os
import sys
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from lightning_inputgrad._ranks.diagnosis import Failure

_log = logging.getLogger("lightning_inputgrad")

EXIT_SECONDS = 8.0
_UNUSED_TAG = 0x59FFFFFF
# Receives that never end. Gloo still points to their buffers.
_probes: list[Any] = []


def has_gloo() -> bool:
    return "cpu:gloo" in dist.get_backend_config()


def close_gloo_connections() -> None:
    """Gloo has no abort, but a receive that times out fails all that this rank has in flight."""
    with suppress(RuntimeError):
        _receive_nothing((dist.get_rank() + 1) % dist.get_world_size()).wait(timedelta(milliseconds=1))


def is_gone(peer: int) -> bool:
    """Whether gloo has seen the connection to ``peer`` close. NCCL does not tell, and leaves that to the launcher."""
    if not has_gloo():
        return False
    try:
        _probes.append(_receive_nothing(peer))
    except RuntimeError:
        return True
    return False


def _receive_nothing(peer: int) -> Any:
    return dist.irecv(torch.zeros(1, device="cpu"), peer, tag=_UNUSED_TAG)


def end_process(rank: int, failure: Failure) -> NoReturn:
    _log.error("[rank: %d] Ending this process, which cannot go on.%s", rank, failure.trace)
    os._exit(1)


def limit_exit_handlers() -> None:
    """Lightning's exit handler for NCCL waits for peers that may never come."""
    sys.stdout.flush()
    # Its timer is a native thread, so it also works while Python shuts down.
    faulthandler.dump_traceback_later(EXIT_SECONDS, exit=True, file=2)
