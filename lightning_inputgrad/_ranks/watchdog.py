"""Spreading a failure to every rank, and seeing to it that none of them then waits for ever."""

import atexit
import logging
import pickle
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from enum import Enum, auto
from functools import partial

from lightning_inputgrad._ranks import diagnosis, ending
from lightning_inputgrad._ranks.board import EMPTY, TICK_SECONDS, Board, StoreLost
from lightning_inputgrad._ranks.diagnosis import Failure
from lightning_inputgrad._ranks.heartbeats import Clock, Position, read_heartbeats, send_heartbeat
from lightning_inputgrad._upstream import torch_private

_log = logging.getLogger("lightning_inputgrad")

# How long a failing rank stays for the others to read its error: the store ends with rank 0.
_LINGER_SECONDS = 3.0
_ABANDONED_SECONDS = 4.0
# How long hooks and `finally` blocks get on a rank whose device is stuck. Teardown will block on that device.
_STUCK_DEVICE_SECONDS = 8.0


class Phase(Enum):
    RUNNING = auto()
    STOPPED = auto()  # this rank has raised, and keeps telling the others that it is still there
    RETIRED = auto()  # the keys are about to be deleted


class Watchdog:
    """Ticks on the store's thread, so it goes on while the main thread is blocked."""

    def __init__(self, board: Board, position: Position) -> None:
        self._board, self._position, self._main_thread = board, position, threading.get_ident()
        # Written by the main thread only.
        self.phase = Phase.RUNNING
        self._stopped_ranks = 0
        self._at_exit: Callable[[], None] | None = None
        self._stuck_device: Future | None = None
        # Written by the store's thread only.
        self.failure: Failure | None = None
        self.has_closed_connections = False
        self._clock = Clock()
        self._beats = self._lingering = 0
        board.start(self._tick)

    # --- On the main thread ---

    def report(self, failure: Failure, at_exit: Callable[[], None], drain: Callable[[], Future | None]) -> None:
        """Tell the other ranks that this one has stopped, and give them a moment to do the same."""
        if self.phase is not Phase.RUNNING:
            return
        with suppress(StoreLost):  # which must not hide the error itself
            self._board.ask(partial(self._publish, failure))
        self.phase, self._at_exit = Phase.STOPPED, atexit.register(at_exit)
        if (drained := drain()) and wait([drained], diagnosis.STANDSTILL_SECONDS).not_done:
            self._stuck_device = drained  # it can join no collective, so it does not count as stopped
            return
        with suppress(StoreLost):
            self._count_stopped(1)
            deadline = time.monotonic() + _LINGER_SECONDS
            while self._count_stopped() < self._board.world_size and time.monotonic() < deadline:
                time.sleep(TICK_SECONDS / 10)

    def all_stopped(self) -> bool:
        with suppress(StoreLost):  # the last count then holds
            self._count_stopped()
        return self._stopped_ranks == self._board.world_size

    def retire(self) -> None:
        self.phase = Phase.RETIRED
        if self._at_exit is not None:
            atexit.unregister(self._at_exit)

    def _count_stopped(self, amount: int = 0) -> int:
        self._stopped_ranks = self._board.ask(partial(self._board.count, "stopped", amount))
        return self._stopped_ranks

    # --- On the store's thread ---

    def _tick(self) -> None:
        if self.phase is Phase.RETIRED:
            return
        try:
            if self.phase is Phase.RUNNING and self.failure is None:
                self._exchange_news()
            else:
                self._lingering = self._board.count("lingering", 1 if self.phase is Phase.STOPPED else 0)
        except StoreLost as error:
            if not self._position.is_finishing:  # rank 0 may rightly have left by then
                self._learn(Failure(str(error)))
        if self.failure is None:
            return
        if self.phase is Phase.RUNNING:
            self._free_main_thread(self.failure)
        is_stuck = self._stuck_device is not None and not self._stuck_device.done()
        if self._clock.unchanged_for("device", is_stuck) > _STUCK_DEVICE_SECONDS and is_stuck:
            ending.end_process(self._board.rank, self.failure)

    def _exchange_news(self) -> None:
        board, position = self._board, self._position
        self._beats += 1
        heartbeat = send_heartbeat(board, position, self._beats, self._may_wait_for_peers(in_backward=False))
        stands_still = self._clock.unchanged_for("progress", heartbeat.progress) > 2 * TICK_SECONDS
        if (raw := board.read("failure", [0])[0]) != EMPTY:
            self._learn(pickle.loads(raw))
        elif stands_still and not position.in_training_batch:
            heartbeats = read_heartbeats(board, range(board.world_size))
            if position.is_leaving:
                failure = diagnosis.desertion(board.rank, heartbeats, self._clock)
            else:
                failure = diagnosis.deadlock(board.rank, position.last_call, heartbeats, self._clock)
            if failure:
                self._publish(failure)

    def _publish(self, failure: Failure) -> None:
        # The first failure wins; later ones are usually its consequences.
        self._learn(pickle.loads(self._board.claim("failure", pickle.dumps(failure))))

    def _learn(self, failure: Failure) -> None:
        if self.failure is None:
            self.failure = failure
            # Logged as well as raised: this rank may be blocked, or be killed by its launcher before it prints.
            _log.error("[rank: %d] %s", self._board.rank, failure.message)

    def _may_wait_for_peers(self, in_backward: bool) -> bool:
        frame = sys._current_frames().get(self._main_thread)  # noqa: SLF001
        return frame is not None and torch_private.may_wait_for_peers(frame, in_backward)

    def _free_main_thread(self, failure: Failure) -> None:
        is_waiting = self._may_wait_for_peers(in_backward=self._position.in_training_batch)
        is_stuck = self._clock.unchanged_for("waiting", is_waiting) > diagnosis.STANDSTILL_SECONDS and is_waiting
        if is_stuck and not self.has_closed_connections and ending.has_gloo():
            self.has_closed_connections = True
            ending.close_gloo_connections()
        if self._clock.unchanged_for("lingering", self._lingering) > _ABANDONED_SECONDS:
            # No rank that knows of the failure is left, and no launcher need be watching this one.
            ending.end_process(self._board.rank, failure)
