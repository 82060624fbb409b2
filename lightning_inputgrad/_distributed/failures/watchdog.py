"""A thread on each rank that spreads a failure to all ranks, and frees a main thread that is blocked.

Say that rank 1 raises in its validation step, while rank 0 is still in a batch:

1. ``Coordinator`` on rank 1 catches the error, and ``report`` writes it to the store's key "failure".
2. Each watchdog reads that key in every tick, four times a second. That of rank 0 sets its ``failure``.
3. Rank 0's main thread looks at ``failure`` after each batch and while it waits in ``RankSync.meet``. It raises
   ``RankSyncError`` with rank 1's message and traceback.
4. If it is blocked in a raw collective instead, ``_free_main_thread`` makes that collective fail. NCCL allows no such
   thing, so there the watchdog ends the process once the other ranks have left.

A rank that is killed or frozen reports nothing. So when ranks have waited for a while, one of them becomes the leader
and requests heartbeats. The others answer with their ``Position``, and ``Diagnosis`` tells who is missing and why.
While a job runs well, no heartbeat is sent.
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
PEERS_DONE = b"peers done"
# A rank that has waited this long begins to request heartbeats.
_QUIET_TICKS = 3
# The pause between two requests grows with the wait, within these bounds.
_SHORTEST_PAUSE_TICKS = 2
_LONGEST_PAUSE_TICKS = 20
# After this long without a sign of the ranks that have raised, they have left.
_ABANDONED_TICKS = 16
# How long hooks, `finally` blocks and exit handlers may take on a rank that could block in them for ever.
_LAST_TICKS = 32
# After SIGTERM, the other ranks first end their batch, which may take this long.
_SIGTERM_SECONDS = 60.0
# No rank ever sends with this tag, so a receive with it can only fail.
_UNUSED_TAG = 0x59FFFFFF


@dataclass
class Position:
    """Where the main thread is. Only that thread writes this, without any I/O."""

    progress: int = 0
    training_batches: int = 0
    backward_passes: int = 0
    calls: int = 0
    meetings: int = 0
    # The collective or the meeting that it is in.
    call: str | None = None
    # In a meeting, the seconds for which a missing rank may make no progress.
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
    """Ticks on the store's thread, so it goes on while the main thread is blocked.

    Each attribute is written by one thread only, so there are no locks. Once ``failure`` is set, it never changes.
    """

    def __init__(self, store: Store, position: Position) -> None:
        self._store = store
        self._position = position
        self._main_thread = threading.get_ident()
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
        self._answered = EMPTY
        self._own_request = EMPTY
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
        self.phase = Phase.STOPPED
        self._at_exit = atexit.register(at_exit)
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
                # Ranks that have raised keep counting this key up, which shows the others that they are still there.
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
        """Learn of a failure, and answer a request for a heartbeat. It takes one request to the store."""
        failure, release, request, leaving = self._store.read("failure", "release", "heartbeat request", "leaving")
        if failure != EMPTY:
            self._learn(pickle.loads(failure))
            return
        self.was_left_behind = release == PEERS_DONE
        if request not in (EMPTY, self._answered):
            self._answered = request
            self.send_heartbeat(leaving != EMPTY and torch_private.may_wait_for_peers(self._main_thread, False))
        self._watch_wait(request, leaving)

    def _watch_wait(self, request: bytes, leaving: bytes) -> None:
        """If the main thread has waited for long, find out why. One rank does that for all."""
        position = self._position
        is_waiting = position.call is not None and (position.limit is not None or not position.in_training_batch)
        waited = self._ticks_unchanged("call", (is_waiting, position.progress))
        since_request = self._ticks_unchanged("heartbeat request", request)
        is_leader = request != EMPTY and request == self._own_request
        has_no_leader = request == EMPTY or since_request > 2 * _LONGEST_PAUSE_TICKS  # it may have died too
        if not is_waiting or waited < _QUIET_TICKS:
            if is_leader:
                self._store.write({"heartbeat request": EMPTY})
            self._diagnosis = None
        elif is_leader and self._diagnosis is not None:
            self._check_heartbeats(self._diagnosis, leaving, waited, since_request + 1)
        elif has_no_leader:
            self._diagnosis = Diagnosis(self._store.rank, self._store.tick, _is_gone)
            self._request_heartbeats()

    def _check_heartbeats(self, diagnosis: Diagnosis, leaving: bytes, waited: float, since_request: float) -> None:
        diagnosis.clock.elapsed()  # it counts only the ticks in which it is asked
        limit_in_ticks = (self._position.limit or float("inf")) / self._store.tick
        pause = max(_SHORTEST_PAUSE_TICKS, min(waited / 4, limit_in_ticks / 8, _LONGEST_PAUSE_TICKS))
        if since_request >= pause:
            self._diagnose(diagnosis, leaving, lag=since_request * self._store.tick)
            self._request_heartbeats()

    def _request_heartbeats(self) -> None:
        """Of several ranks that do this at once, the last one becomes the leader."""
        self._beats += 1
        self._own_request = f"{self._store.rank} {self._beats}".encode()
        self._store.write({"heartbeat request": self._own_request})

    def _diagnose(self, diagnosis: Diagnosis, leaving: bytes, lag: float) -> None:
        waiting = self._heartbeat()
        limit = self._position.limit
        is_last = self._position.in_last_meeting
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
            self._store.write({"release": PEERS_DONE})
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
        """Another rank has failed, and this one has not raised yet. It may be blocked in a collective."""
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
