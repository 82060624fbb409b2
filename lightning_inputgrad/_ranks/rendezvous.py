"""Meeting points for ranks, on the c10d store.

A rank that waits in a collective can be told nothing, so ranks first meet in the store and enter a collective only once
all of them are known to be on their way into the same one. This works alike on every backend.
"""

import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

from lightning_inputgrad._ranks import diagnosis, ending
from lightning_inputgrad._ranks.board import EMPTY, Board, StoreLost
from lightning_inputgrad._ranks.diagnosis import Failure
from lightning_inputgrad._ranks.heartbeats import Clock, Position, read_heartbeats
from lightning_inputgrad._ranks.watchdog import Phase, Watchdog

T = TypeVar("T")

_LONGEST_POLL_SECONDS = 0.02
_FAREWELL_SECONDS = 3.0


class RankSyncError(RuntimeError):
    """Another rank failed or stalled, or the ranks did not reach the same collective."""


class _RemoteTraceback(Exception):
    """Shows where another rank failed, as the cause of a ``RankSyncError``."""


class Rendezvous:
    """Lets the ranks of the default group wait for each other without ever waiting in vain."""

    # The one of the Trainer call that is running, and that of the last call if it failed.
    current: ClassVar["Rendezvous | None"] = None
    _failed: ClassVar["Rendezvous | None"] = None

    def __init__(self, timeout: timedelta, device: torch.device) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.position = Position()
        self._timeout = timeout.total_seconds()
        self._device = torch.device("cpu") if "cpu:" in dist.get_backend_config() else device
        self._meetings = 0
        self._has_unfinished_collective = False
        self._reported: Failure | None = None
        self._board = Board(patience=min(self._timeout, diagnosis.PRESUMED_DEAD_SECONDS))
        self._watchdog = Watchdog(self._board, self.position)
        if Rendezvous._failed is not None:  # all ranks have come this far, so none needs it any more
            Rendezvous._failed.forget()
        self._outer = Rendezvous.current  # a hook may run another Trainer
        Rendezvous.current, Rendezvous._failed = self, None

    @property
    def has_stopped(self) -> bool:
        return self._watchdog.phase is Phase.STOPPED

    @property
    def _group_is_broken(self) -> bool:
        return self._has_unfinished_collective or self._watchdog.has_closed_connections

    def all_stopped(self) -> bool:
        """Whether every rank has raised, so that they can still run collectives while they handle the error."""
        return self._watchdog.all_stopped() and not self._group_is_broken

    def close(self) -> None:
        Rendezvous.current = self._outer
        if self.has_stopped:
            Rendezvous._failed = self  # its watchdog goes on telling the others that this rank is alive
            return
        self._watchdog.retire()
        with suppress(StoreLost):
            self._board.ask(partial(self._board.count, "done", 1))
            # Rank 0 must not leave with the store while another rank still reads it.
            deadline = time.monotonic() + _FAREWELL_SECONDS
            for _ in _polls() if self.rank == 0 else ():
                if self._board.ask(self._erase_if_done) or time.monotonic() > deadline:
                    break
        self._board.stop()

    def advance(self) -> None:
        """Note progress, and raise if another rank has failed. Does no I/O."""
        self.position.progress += 1
        self.raise_if_failed()

    def note_call(self, purpose: str) -> None:
        """Note a collective that this rank enters now."""
        self.position.calls += 1
        self.position.last_call = purpose
        self.advance()

    def meet(self, purpose: str, note: Any = None, patient: bool = False) -> list[Any]:
        """Wait until all ranks are here for the same ``purpose``, and return the small ``note`` of each.

        A ``patient`` meeting never calls a rank stalled. It returns nothing instead, and leaves it to the backend.
        """
        self.note_call(purpose)
        self._meetings += 1
        try:
            arrivals = self._await_arrivals(purpose, note, patient)
        except StoreLost as error:
            self.raise_if_failed()
            raise RankSyncError(str(error)) from None
        purposes = [purpose for purpose, _ in arrivals]
        if len(set(purposes)) > 1:
            raise RankSyncError(diagnosis.mismatch(purposes))
        return [note for _, note in arrivals]

    def gather(self, purpose: str, payload: T, patient: bool = False) -> list[T]:
        """Like ``meet``, for a payload of any size, through a collective."""
        # Before the meeting, so that a payload that cannot be sent ends every rank.
        data = bytearray(pickle.dumps(payload))
        while not (sizes := self.meet(purpose, len(data), patient)):
            self._meetings -= 1  # the sizes are needed, so wait on at the same meeting
            self.position.calls -= 1
        data.extend(bytes(max(sizes) - len(data)))
        sent = torch.frombuffer(data, dtype=torch.uint8).to(self._device)
        parts = [torch.empty_like(sent) for _ in sizes]
        self._await_work(dist.all_gather(parts, sent, async_op=True), purpose)
        del data, sent
        return [pickle.loads(parts.pop(0)[:size].cpu().numpy().data) for size in sizes]

    def report(self, error: BaseException, kill_children: Callable[[], None]) -> None:
        """Tell the other ranks about ``error``."""
        known = isinstance(error, RankSyncError)
        self._reported = self._reported or (Failure(str(error)) if known else Failure.of(error, self.rank))
        self._watchdog.report(self._reported, partial(self._at_exit, kill_children))

    def raise_if_failed(self) -> None:
        if (failure := self._watchdog.failure) is not None:
            raise RankSyncError(failure.message) from (_RemoteTraceback(failure.trace) if failure.trace else None)

    def raise_cause_of(self, error: BaseException) -> None:
        """If a collective was cut short because of an earlier failure, raise that one."""
        is_cut_short = type(error) is RuntimeError and (self._group_is_broken or "gloo" in str(error))
        if is_cut_short and self._watchdog.failure != self._reported:
            self.raise_if_failed()

    def forget(self) -> None:
        """Free what a failed call has left."""
        self._watchdog.retire()
        with suppress(StoreLost):
            self._board.ask(partial(self._board.erase, [self.rank]))
        self._board.stop()

    def _at_exit(self, kill_children: Callable[[], None]) -> None:
        all_stopped = self._watchdog.all_stopped()
        self._board.stop()
        if not all_stopped:
            kill_children()
        is_uncaught = hasattr(sys, "last_value")
        if is_uncaught or not all_stopped or self._group_is_broken:
            ending.limit_exit_handlers()

    def _erase_if_done(self) -> bool:
        if is_done := self._board.count("done") == self.world_size:
            self._board.erase(range(self.world_size))
        return is_done

    def _await_arrivals(self, purpose: str, note: Any, patient: bool) -> list[tuple[str, Any]]:
        # Two slots are enough: no rank can get more than one meeting ahead.
        board, slot = self._board, f"meeting{self._meetings % 2}"
        board.ask(partial(board.write, slot, pickle.dumps((self._meetings, purpose, note))))
        arrivals = {self.rank: (purpose, note)}
        missing, clock = set(range(self.world_size)) - {self.rank}, Clock()
        polls = _polls()
        while missing:
            is_slow = next(polls)
            for rank, raw in board.ask(partial(board.read, slot, missing)).items():
                if raw != EMPTY and (arrival := pickle.loads(raw))[0] == self._meetings:
                    arrivals[rank] = arrival[1:]
            if missing := missing - arrivals.keys():
                self.raise_if_failed()
                if is_slow and (complaint := self._complaint(missing, clock, purpose)):
                    if patient:
                        return []
                    raise RankSyncError(complaint)
        return [arrivals[rank] for rank in range(self.world_size)]

    def _complaint(self, ranks: set[int], clock: Clock, purpose: str) -> str | None:
        heartbeats = self._board.ask(partial(read_heartbeats, self._board, ranks))
        return diagnosis.complaint(heartbeats, clock, purpose, self._timeout)

    def _await_work(self, work: Any, purpose: str) -> None:
        """All ranks have met, but an unmatched collective that did not block may lie ahead of ours in the queue."""
        deadline, polls = time.monotonic() + self._timeout, _polls()
        while not work.is_completed():
            next(polls)
            # A rank that has failed since has started this collective too, so it can still end well.
            if time.monotonic() > deadline:
                self._has_unfinished_collective = True
                raise RankSyncError(
                    f"All ranks reached {purpose}, but it did not end in {self._timeout:g} s. {diagnosis.RAW_CALL}"
                )
        work.wait()


def _polls() -> Iterator[bool]:
    """Yields at once and then after growing pauses, and tells whether those have reached their full length."""
    pause = 1e-4
    while True:
        yield pause == _LONGEST_POLL_SECONDS
        time.sleep(pause)
        pause = min(1.3 * pause, _LONGEST_POLL_SECONDS)
