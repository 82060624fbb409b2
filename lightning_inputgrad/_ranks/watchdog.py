"""Spreading a failure to every rank, and seeing to it that none of them then waits for ever."""

import atexit
import faulthandler
import logging
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from lightning_inputgrad._ranks.board import EMPTY, TICK_SECONDS, Board, StoreLost
from lightning_inputgrad._upstream import torch_private

_log = logging.getLogger("lightning_inputgrad")

# How long a failing rank stays for the others to read its error: the store ends with rank 0.
_LINGER_SECONDS = 3.0
_STANDSTILL_SECONDS = 2.0
_ABANDONED_SECONDS = 4.0
_EXIT_SECONDS = 8.0
# The store refuses values of more than 8 MB.
_LONGEST_TEXT = 50_000
_UNUSED_TAG = 0x59FFFFFF


class Failure(NamedTuple):
    message: str
    trace: str = ""

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        message = f"Rank {rank} failed with {type(error).__name__}: {error}"
        return cls(_shortened(message), _shortened("\n" + "".join(traceback.format_exception(error))))


class Heartbeat(NamedTuple):
    beats: int = 0
    progress: int = 0
    training_batches: int = 0
    calls: int = 0

    @classmethod
    def parse(cls, raw: bytes) -> "Heartbeat":
        return cls() if raw == EMPTY else cls(*pickle.loads(raw))


class Position:
    """Where the main thread is. It writes this without any I/O, and the watchdog passes it on."""

    def __init__(self) -> None:
        self.progress = self.training_batches = self.calls = 0
        self.in_training_batch = self.in_evaluation = False
        self.last_call = ""


class Clock:
    """Tells for how long values have stayed the same, on this rank's own clock."""

    def __init__(self) -> None:
        self._since: dict[object, tuple[object, float]] = {}

    def unchanged_for(self, key: object, value: object) -> float:
        now = time.monotonic()
        if key not in self._since or self._since[key][0] != value:
            self._since[key] = value, now
        return now - self._since[key][1]


class Watchdog:
    """Runs on the store's thread, so it goes on while the main thread is blocked."""

    def __init__(self, board: Board, position: Position) -> None:
        self.failure: Failure | None = None
        self.has_stopped = self.group_is_broken = self._is_retired = False
        self._board, self._position, self._clock = board, position, Clock()
        self._main_thread = threading.get_ident()
        self._beats = self._lingering = self._stopped = 0
        self._at_exit: Callable[[], None] | None = None
        board.start(self._tick)

    def report(self, failure: Failure, kill_children: Callable[[], None]) -> None:
        """Tell the other ranks that this one has stopped, and give them a moment to do the same."""
        if self.has_stopped:
            return
        with suppress(StoreLost):  # which must not hide the error itself
            self._board.ask(lambda: self._publish(failure))
        if torch.cuda.is_initialized():
            # A rank with an unmatched NCCL call in its queue would block in teardown. Here it still counts as stuck.
            with suppress(RuntimeError):
                torch.cuda.synchronize()
        self.has_stopped = True
        self._at_exit = atexit.register(lambda: self._leave(kill_children))
        with suppress(StoreLost):
            self._board.ask(lambda: self._board.count("stopped", 1))
        deadline = time.monotonic() + _LINGER_SECONDS
        while self.all_stopped() is False and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS / 10)

    def all_stopped(self) -> bool | None:
        """``None`` if the store is gone."""
        with suppress(StoreLost):
            self._stopped = self._board.ask(lambda: self._board.count("stopped"))
            return self._stopped == self._board.world_size
        return self._stopped == self._board.world_size or None

    def retire(self) -> None:
        """Stop using the keys, which are about to be deleted."""
        self._is_retired = True

    def dismiss(self) -> None:
        if self._at_exit is not None:
            atexit.unregister(self._at_exit)
        self._board.stop()

    def _publish(self, failure: Failure) -> None:
        # The first failure wins; later ones are usually its consequences.
        self._learn(pickle.loads(self._board.claim("failure", pickle.dumps(failure))))

    def _learn(self, failure: Failure) -> None:
        if self.failure is None:
            self.failure = failure
            # Logged as well as raised: this rank may be blocked, or be killed by its launcher before it prints.
            _log.error("[rank: %d] %s", self._board.rank, failure.message)

    def _tick(self) -> None:
        if self._is_retired:
            return
        try:
            self._exchange_news()
        except StoreLost as error:
            self._learn(Failure(str(error)))
        if self.failure is not None and not self.has_stopped:
            self._free_main_thread(self.failure)

    def _exchange_news(self) -> None:
        board, position = self._board, self._position
        if self.failure is not None or self.has_stopped:
            self._lingering = board.count("lingering", int(self.has_stopped))
            return
        self._beats += 1
        own = Heartbeat(self._beats, position.progress, position.training_batches, position.calls)
        board.write("heartbeat", pickle.dumps(tuple(own)))
        if (raw := board.read("failure", [0])[0]) != EMPTY:
            self._learn(pickle.loads(raw))
        elif self._clock.unchanged_for("own", own.progress) > 2 * TICK_SECONDS and not position.in_training_batch:
            self._look_for_ranks_ahead(own)

    def _look_for_ranks_ahead(self, own: Heartbeat) -> None:
        """A rank that has begun a training batch instead of our collective waits for us, as we wait for it."""
        ahead = []
        for rank, raw in self._board.read("heartbeat", range(self._board.world_size)).items():
            theirs = Heartbeat.parse(raw)
            stands_still = self._clock.unchanged_for(rank, (own.progress, theirs.progress)) > _STANDSTILL_SECONDS
            if stands_still and theirs.training_batches > own.training_batches and theirs.calls < own.calls:
                ahead.append(rank)
        if ahead:
            message = (
                f"Rank {self._board.rank} waits at {self._position.last_call}, but {named(ahead)} went on to another "
                "training batch. If the ranks have different numbers of training batches, pass "
                "`stop_at_shortest=True` to the strategy. Otherwise make that call on every rank."
            )
            self._publish(Failure(message))

    def _free_main_thread(self, failure: Failure) -> None:
        frame = sys._current_frames().get(self._main_thread)  # noqa: SLF001
        is_waiting = frame is not None and torch_private.may_wait_for_peers(frame, self._position.in_training_batch)
        if self._clock.unchanged_for("waiting", is_waiting) > _STANDSTILL_SECONDS and is_waiting:
            self._close_gloo_connections()
        if self._clock.unchanged_for("lingering", self._lingering) > _ABANDONED_SECONDS:
            # No rank that knows of the failure is left, and no launcher need be watching this one.
            _log.error("[rank: %d] Ending this process, which cannot go on.%s", self._board.rank, failure.trace)
            os._exit(1)

    def _close_gloo_connections(self) -> None:
        """Gloo has no abort, but a receive that times out fails all that this rank has in flight."""
        if not self.group_is_broken and "cpu:gloo" in dist.get_backend_config():
            self.group_is_broken = True
            peer = (self._board.rank + 1) % self._board.world_size
            with suppress(RuntimeError):
                dist.irecv(torch.zeros(1, device="cpu"), peer, tag=_UNUSED_TAG).wait(timedelta(milliseconds=1))  # type: ignore[union-attr]

    def _leave(self, kill_children: Callable[[], None]) -> None:
        """Runs before Lightning's exit handler, which on NCCL waits for peers that may never come."""
        all_stopped = self.all_stopped()
        self._board.stop()
        if not all_stopped:
            kill_children()
        is_uncaught = hasattr(sys, "last_value")
        if is_uncaught or not all_stopped or self.group_is_broken:
            sys.stdout.flush()
            # Its timer is a native thread, so it also works while Python shuts down.
            faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True, file=2)


def named(ranks: Iterable[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in sorted(ranks))


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} [...] {text[-half:]}"
