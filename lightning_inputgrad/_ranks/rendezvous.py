"""Meeting points for ranks, on the c10d store.

A rank that waits in a collective can be told nothing, so ranks first meet in the store and enter a collective only once
all of them are known to be on their way into the same one. This works alike on every backend.
"""

import pickle
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

from lightning_inputgrad._ranks import diagnosis, ending, transport
from lightning_inputgrad._ranks.board import EMPTY, Board, StoreLost
from lightning_inputgrad._ranks.diagnosis import Failure, Stalled
from lightning_inputgrad._ranks.heartbeats import Clock, Position, read_heartbeats
from lightning_inputgrad._ranks.watchdog import Phase, Watchdog

T = TypeVar("T")

_LONGEST_POLL_SECONDS = 0.02
_FAREWELL_SECONDS = 3.0
# Below 1, so that the error that names a rank comes before that of the backend.
_SHARE_OF_GROUP_TIMEOUT = 0.9


class RankSyncError(RuntimeError):
    """Another rank failed or stalled, or the ranks did not reach the same collective."""


class _RemoteTraceback(Exception):
    """Shows where another rank failed, as the cause of a ``RankSyncError``."""


class Rendezvous:
    """Lets the ranks of the default group wait for each other without ever waiting in vain."""

    # The one of the Trainer call that is running, and that of the last call if it failed.
    current: ClassVar["Rendezvous | None"] = None
    _failed: ClassVar["Rendezvous | None"] = None

    def __init__(self, timeout: timedelta | None, device: torch.device) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.position = Position()
        self._board = Board()
        self._timeout = (
            _SHARE_OF_GROUP_TIMEOUT * self._board.group_timeout if timeout is None else timeout.total_seconds()
        )
        self._device = device
        self._meetings = 0
        self._has_unfinished_collective = False
        self._reported: Failure | None = None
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

    def meet(self, purpose: str, note: Any = None, patient: bool = False, unhurried: bool = False) -> list[Any]:
        """Wait until all ranks are here for the same ``purpose``, and return the small ``note`` of each.

        A ``patient`` meeting never calls a rank stalled. It returns nothing instead, and leaves it to the backend.
        An ``unhurried`` one waits for ranks that may still be training, for as long as the backend would.
        """
        try:
            return self._meet(purpose, note, self._limit(unhurried))
        except (Stalled, StoreLost) as error:
            is_gone = type(error) is StoreLost and not self.position.is_finishing
            if patient and not is_gone:
                return []
            raise RankSyncError(str(error)) from None

    def gather(self, purpose: str, payload: T, patient: bool = False) -> list[T]:
        """Like ``meet``, for a payload of any size. A ``patient`` one waits as long as the backend would."""
        # Before the meeting, so that a payload that cannot be sent ends every rank.
        data = pickle.dumps(payload)
        limit = self._limit(patient)
        try:
            sizes = self._meet(purpose, len(data), limit)
        except (Stalled, StoreLost) as error:
            raise RankSyncError(str(error)) from None
        return transport.gather_pickles(data, sizes, self._device, partial(self._await_work, purpose, limit))

    def report(self, error: BaseException, kill_children: Callable[[], None]) -> None:
        """Tell the other ranks about ``error``."""
        known = isinstance(error, RankSyncError)
        self._reported = self._reported or (Failure(str(error)) if known else Failure.of(error, self.rank))
        self._watchdog.report(self._reported, partial(self._at_exit, kill_children), self._drain)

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

    def _limit(self, unhurried: bool) -> float:
        return max(self._timeout, self._board.group_timeout) if unhurried else self._timeout

    def _meet(self, purpose: str, note: Any, limit: float) -> list[Any]:
        try:
            self._await_device(purpose, limit)
        finally:
            self._meetings += 1
        self.note_call(purpose)
        try:
            arrivals = self._await_arrivals(purpose, note, limit)
        except StoreLost:
            self.raise_if_failed()
            raise
        purposes = [purpose for purpose, _ in arrivals]
        if len(set(purposes)) > 1:
            raise RankSyncError(diagnosis.mismatch(purposes))
        return [note for _, note in arrivals]

    def _drain(self) -> Future | None:
        has_nccl = self._device.type == "cuda" and "cuda:nccl" in dist.get_backend_config()
        return transport.drained(self._device) if has_nccl else None

    def _await_device(self, purpose: str, limit: float) -> None:
        """NCCL's calls return at once. A rank has arrived only when none is left that our next one could pair with."""
        drained, clock = self._drain(), Clock()
        if drained is None:
            return
        while wait([drained], _LONGEST_POLL_SECONDS).not_done:
            self.raise_if_failed()
            if clock.elapsed() > limit:
                raise Stalled(
                    f"The GPU of rank {self.rank} has not finished its work before {purpose} in {limit:g} s. "
                    f"{diagnosis.RAW_CALL}"
                )
        drained.result()

    def _await_arrivals(self, purpose: str, note: Any, limit: float) -> list[tuple[str, Any]]:
        # Two slots are enough: a rank gets more than one meeting ahead only by giving up on a patient one.
        board, slot = self._board, f"meeting{self._meetings % 2}"
        board.ask(partial(board.write, slot, pickle.dumps((self._meetings, purpose, note))), limit)
        arrivals = {self.rank: (purpose, note)}
        missing = set(range(self.world_size)) - {self.rank}
        vigil, polls = diagnosis.Vigil(self.rank, purpose, limit, ending.is_gone), _polls()
        while missing:
            is_slow = next(polls)
            for rank, raw in board.ask(partial(board.read, slot, missing), limit).items():
                number, *arrival = (0,) if raw == EMPTY else pickle.loads(raw)
                if number == self._meetings:
                    arrivals[rank] = tuple(arrival)
                elif number > self._meetings:
                    raise Stalled(f"Rank {rank} has stopped waiting at {purpose}.")
            if missing := missing - arrivals.keys():
                self.raise_if_failed()
                if is_slow and (death := vigil.check(board.ask(partial(read_heartbeats, board, missing), limit))):
                    raise RankSyncError(death.message)
        return [arrivals[rank] for rank in range(self.world_size)]

    def _await_work(self, purpose: str, limit: float, work: Any) -> None:
        """All ranks have met, but an unmatched collective that did not block may lie ahead of ours in the queue."""
        clock, polls = Clock(), _polls()
        while not work.is_completed():
            next(polls)
            # A rank that has failed since has started this collective too, so it can still end well.
            if clock.elapsed() > limit:
                self._has_unfinished_collective = True
                raise RankSyncError(
                    f"All ranks reached {purpose}, but it did not end in {limit:g} s. {diagnosis.RAW_CALL}"
                )
        work.wait()


def _polls() -> Iterator[bool]:
    """Yields at once and then after growing pauses, and tells whether those have reached their full length."""
    pause = 1e-4
    while True:
        yield pause == _LONGEST_POLL_SECONDS
        time.sleep(pause)
        pause = min(1.3 * pause, _LONGEST_POLL_SECONDS)
