"""Spreading a failure to every rank, and seeing to it that none of them then waits for ever.

While a job runs well, each rank only reads a few keys in each tick. Once ranks have waited for a while, one of them
calls the roll: the others answer with a heartbeat, and that one makes the diagnosis for all.
"""

import atexit
import faulthandler
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum, auto
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from lightning_inputgrad._distributed.failures.diagnosis import (
    STANDSTILL_TICKS,
    Diagnosis,
    Failure,
    Heartbeat,
    read_heartbeats,
)
from lightning_inputgrad._distributed.failures.store import (
    BRIEF_TICKS,
    EMPTY,
    Clock,
    Store,
    StoreLost,
    heartbeat_key,
    log,
)
from lightning_inputgrad._upstream import torch_private

# What the key "release" holds once the finished ranks have stopped waiting for the others.
FAREWELL = b"farewell"
# Roll calls begin after the first of these, and the pause between two grows from the second to the third.
_QUIET_TICKS, _SHORTEST_ROLL_TICKS, _LONGEST_ROLL_TICKS = 3, 2, 20
_ABANDONED_TICKS = 16
# What hooks, `finally` blocks and exit handlers get on a rank that would block in them for ever.
_LAST_TICKS = 32
# After SIGTERM, the others first end their batch.
_SIGTERM_SECONDS = 60.0
_UNUSED_TAG = 0x59FFFFFF


@dataclass
class Position:
    """Where the main thread is. Only that thread writes this, without any I/O."""

    progress: int = 0
    training_batches: int = 0
    backward_passes: int = 0
    calls: int = 0
    meetings: int = 0
    # The collective that it is in, and in a meeting the seconds for which a missing rank may make no progress.
    call: str | None = None
    limit: float | None = None
    in_training_batch: bool = False
    in_evaluation: bool = False
    # Training is over, so this rank needs no other any more.
    is_finishing: bool = False
    # It waits for the others only so that they can still report an error.
    in_last_meeting: bool = False


class Phase(Enum):
    RUNNING = auto()
    STOPPED = auto()  # this rank has raised, and keeps telling the others that it is still there
    RETIRED = auto()  # the keys may be gone


class Watchdog:
    """Ticks on the store's thread, so it goes on while the main thread is blocked."""

    def __init__(self, store: Store, position: Position) -> None:
        self._store, self._position, self._main_thread = store, position, threading.get_ident()
        # Written by the main thread only.
        self.phase = Phase.RUNNING
        self._stopped_ranks = 0
        self._at_exit: Callable[[], None] | None = None
        self._stuck_device: Future | None = None
        # Written by the store's thread only.
        self.failure: Failure | None = None
        self.has_closed_connections = self.was_left_behind = False
        self._clock = Clock(store.tick)
        self._beats = self._lingering = 0
        self._answered, self._own_roll_call = EMPTY, EMPTY
        self._diagnosis: Diagnosis | None = None
        store.start(self._tick)

    # --- On the main thread ---

    def report(self, failure: Failure, at_exit: Callable[[], None], drain: Callable[[], Future | None]) -> None:
        """Tell the other ranks that this one has stopped, and give them a moment to do the same."""
        if self.phase is not Phase.RUNNING:
            return
        tick = self._store.tick
        with suppress(StoreLost):  # which must not hide the error itself
            self._store.ask(partial(self._publish, failure))
        self.phase, self._at_exit = Phase.STOPPED, atexit.register(at_exit)
        if (drained := drain()) and wait([drained], STANDSTILL_TICKS * tick).not_done:
            self._stuck_device = drained  # it can join no collective, so it does not count as stopped
            return
        with suppress(StoreLost):
            self._count_stopped(1)
            # The store ends with rank 0, so it stays for the others to read the error.
            deadline = time.monotonic() + (_SIGTERM_SECONDS if failure.is_sigterm else BRIEF_TICKS * tick)
            while self._count_stopped() < self._store.world_size and time.monotonic() < deadline:
                time.sleep(tick / 5)

    def all_stopped(self) -> bool:
        if self._stopped_ranks < self._store.world_size:
            with suppress(StoreLost):  # the last count then holds
                self._count_stopped()
        return self._stopped_ranks == self._store.world_size

    def retire(self) -> None:
        self.phase = Phase.RETIRED
        if self._at_exit is not None:
            atexit.unregister(self._at_exit)

    def limit_exit_handlers(self) -> None:
        """Lightning's exit handler for NCCL waits for peers that may never come."""
        sys.stdout.flush()
        # Its timer is a native thread, so it also works while Python shuts down.
        faulthandler.dump_traceback_later(_LAST_TICKS * self._store.tick, exit=True, file=2)

    def _count_stopped(self, amount: int = 0) -> int:
        self._stopped_ranks = self._store.ask(partial(self._store.count, "stopped", amount))
        return self._stopped_ranks

    # --- On the store's thread ---

    def send_heartbeat(self, in_raw_collective: bool = False) -> None:
        self._beats += 1
        heartbeat = self._heartbeat()._replace(in_raw_collective=in_raw_collective)
        self._store.write({heartbeat_key(self._store.rank): pickle.dumps(tuple(heartbeat))})

    def _heartbeat(self) -> Heartbeat:
        at = self._position
        return Heartbeat(
            self._beats, at.progress, at.training_batches, at.backward_passes, at.calls, at.meetings, at.call
        )

    def _tick(self) -> None:
        if self.phase is Phase.RETIRED or self.was_left_behind or self._stopped_ranks == self._store.world_size:
            return
        try:
            if self.phase is Phase.RUNNING and self.failure is None:
                self._read_news()
            else:
                self._lingering = self._store.count("lingering", 1 if self.phase is Phase.STOPPED else 0)
        except StoreLost as error:
            if not self._position.is_finishing:  # rank 0 may rightly have left by then
                self._learn(Failure(str(error)))
        if self.failure is None:
            return
        if self.phase is Phase.RUNNING:
            self._free_main_thread(self.failure)
        is_stuck = self._stuck_device is not None and not self._stuck_device.done()
        if self._ticks_unchanged("device", is_stuck) > _LAST_TICKS and is_stuck:
            self._end_process(self.failure)

    def _read_news(self) -> None:
        failure, release, roll_call, leaving = self._store.read("failure", "release", "roll call", "leaving")
        if failure != EMPTY:
            self._learn(pickle.loads(failure))
            return
        self.was_left_behind = release == FAREWELL
        if roll_call not in (EMPTY, self._answered):
            self._answered = roll_call
            self.send_heartbeat(leaving != EMPTY and torch_private.may_wait_for_peers(self._main_thread, False))
        position = self._position
        is_waiting = position.call is not None and (position.limit is not None or not position.in_training_batch)
        waited = self._ticks_unchanged("call", (is_waiting, position.progress))
        since_roll_call = self._ticks_unchanged("roll call", roll_call)
        if not is_waiting or waited < _QUIET_TICKS:
            if roll_call == self._own_roll_call != EMPTY:
                self._store.write({"roll call": EMPTY})
            self._diagnosis = None
        elif roll_call == self._own_roll_call != EMPTY and self._diagnosis is not None:
            self._diagnosis.clock.elapsed()
            longest = min(_LONGEST_ROLL_TICKS, (position.limit or float("inf")) / self._store.tick / 8)
            if since_roll_call + 1 >= max(_SHORTEST_ROLL_TICKS, min(waited / 4, longest)):
                self._diagnose(self._diagnosis, leaving, lag=(since_roll_call + 1) * self._store.tick)
                self._call_the_roll()
        elif roll_call == EMPTY or since_roll_call > 2 * _LONGEST_ROLL_TICKS:  # its caller may be dead too
            self._diagnosis = Diagnosis(self._store.rank, self._store.tick, _is_gone)
            self._call_the_roll()

    def _call_the_roll(self) -> None:
        """Of several ranks that do this at once, the last one keeps the job."""
        self._beats += 1
        self._own_roll_call = f"{self._store.rank} {self._beats}".encode()
        self._store.write({"roll call": self._own_roll_call})

    def _diagnose(self, diagnosis: Diagnosis, leaving: bytes, lag: float) -> None:
        waiting, limit, is_last = self._heartbeat(), self._position.limit, self._position.in_last_meeting
        heartbeats = read_heartbeats(self._store)
        if leaving == EMPTY:
            failure = diagnosis.of_deadlock(heartbeats, waiting)
        else:
            failure = diagnosis.of_exit(heartbeats, int(leaving))
        if failure is None and limit is not None:
            failure = diagnosis.of_meeting(heartbeats, waiting, limit, lag)
        if failure is None or waiting.progress != self._position.progress:  # the wait has ended meanwhile
            return
        if failure.is_stall and is_last:
            self._store.write({"release": FAREWELL})
        else:
            self._publish(failure)

    def _publish(self, failure: Failure) -> None:
        # The first failure wins; later ones are usually its consequences.
        (earlier,) = self._store.read("failure")
        if earlier == EMPTY:
            self._store.write({"failure": pickle.dumps(failure)})
        self._learn(failure if earlier == EMPTY else pickle.loads(earlier))

    def _learn(self, failure: Failure) -> None:
        if self.failure is None:
            self.failure = failure
            # Logged as well as raised: this rank may be blocked, or be killed by its launcher before it prints.
            log.error("[rank: %d] %s", self._store.rank, failure.message)

    def _free_main_thread(self, failure: Failure) -> None:
        is_waiting = torch_private.may_wait_for_peers(self._main_thread, self._position.in_training_batch)
        is_stuck = self._ticks_unchanged("waiting", is_waiting) > STANDSTILL_TICKS and is_waiting
        if is_stuck and not self.has_closed_connections and _has_gloo():
            self.has_closed_connections = True
            # Gloo has no abort, but a receive that times out fails all that this rank has in flight.
            # A receive from a peer that has closed its end fails before it can time out, so each peer is tried.
            for peer in range(self._store.world_size):
                if peer != self._store.rank:
                    with suppress(RuntimeError):
                        _receive_nothing(peer).wait(timedelta(milliseconds=1))
        if self._ticks_unchanged("lingering", self._lingering) > _ABANDONED_TICKS:
            # No rank that knows of the failure is left, and no launcher need be watching this one.
            self._end_process(failure)

    def _ticks_unchanged(self, key: str, value: object) -> float:
        return self._clock.unchanged_for(key, value) / self._store.tick

    def _end_process(self, failure: Failure) -> NoReturn:
        log.error("[rank: %d] Ending this process, which cannot go on.%s", self._store.rank, failure.trace)
        os._exit(1)


# Receives that never end. Gloo still points to their buffers.
_probes: list[Any] = []


def _has_gloo() -> bool:
    return dist.is_initialized() and "cpu:gloo" in dist.get_backend_config()


def _is_gone(peer: int) -> bool:
    """Whether gloo has seen the connection to ``peer`` close. NCCL does not tell, and leaves that to the launcher."""
    if not _has_gloo():
        return False
    try:
        _probes.append(_receive_nothing(peer))
    except RuntimeError:
        return True
    return False


def _receive_nothing(peer: int) -> Any:
    return dist.irecv(torch.zeros(1, device="cpu"), peer, tag=_UNUSED_TAG)
