"""Lets the ranks wait for each other in a way that a failure can interrupt.

A rank that waits in a collective can be told nothing. So the ranks first *meet*: they wait in the c10d store, where
they also see failures, until all are on their way into the same collective. This works alike on every backend.

Each rank adds itself and a hash of its *purpose*, such as "the start of the evaluation", to one counter. The last to
arrive releases the others, and tells them whether the hashes agreed.
"""

import pickle
import sys
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

from lightning_inputgrad._distributed.failures import diagnosis
from lightning_inputgrad._distributed.failures.diagnosis import STANDSTILL_TICKS, Failure
from lightning_inputgrad._distributed.failures.store import BRIEF_TICKS, Clock, Store, StoreLost, StoreSilent
from lightning_inputgrad._distributed.failures.watchdog import PEERS_DONE, Phase, Position, Watchdog
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.patching import replaced

T = TypeVar("T")

# The counter holds the number of ranks below this, and the sum of their hashes above it.
_MOST_RANKS = 2**20
_HASHES = 2**22
# Below 1, so that the error that names a rank comes before that of the backend.
_SHARE_OF_GROUP_TIMEOUT = 0.9
# The most device memory that an exchange takes, whatever the size of the pickles.
_DEVICE_BYTES = 2**22
# What its first round sends. Most pickles fit, and then take one collective.
_FIRST_BYTES = 2**14
_HEADER_BYTES = 8


class RankSyncError(RuntimeError):
    """Another rank failed or stalled, or the ranks did not reach the same collective."""


class _RemoteTraceback(Exception):
    """Shows where another rank failed, as the cause of a ``RankSyncError``."""


class SingleRank:
    """Stands in for ``RankSync`` in a process that has no peers."""

    rank = 0
    world_size = 1

    def meet(self, purpose: str) -> None:
        pass

    def gather(self, purpose: str, payload: T) -> list[T]:
        return [payload]

    def exchange(self, payload: T) -> list[T]:
        return [payload]


class RankSync:
    """One for each rank and Trainer call. Every wait in it ends with all ranks present, or with ``RankSyncError``.

    All ranks have made the same number of meetings between two calls of its methods, unless one has failed.
    """

    # That of the Trainer call that is running, and that of the last call if it failed.
    current: ClassVar["RankSync | None"] = None
    _failed: ClassVar["RankSync | None"] = None

    def __init__(self, store: Store, timeout: float | None, device: torch.device) -> None:
        self.store = store
        self.rank = store.rank
        self.world_size = store.world_size
        self.position = Position()
        self.watchdog = Watchdog(store, self.position)
        self._timeout = timeout
        self._device = device
        self._outer: RankSync | None = None
        self._has_unfinished_collective = False
        self._reported: Failure | None = None

    @classmethod
    def open(cls, timeout: float | None, device: torch.device) -> "RankSync":
        """Every rank of the default group must call this."""
        client = torch_private.default_store()
        rank = dist.get_rank()
        world_size = dist.get_world_size()
        prefix = f"inputgrad/{uuid.uuid4().hex}"
        if rank == 0:
            Store.create_keys(client, prefix, world_size)
        prefix = gather_pickles(pickle.dumps(prefix), device)[0]
        if cls._failed is not None:  # all ranks have come this far, so none needs it any more
            cls._failed.forget()
        sync = cls(Store(client, prefix, rank, world_size), timeout, device)
        sync._outer = cls.current  # a hook may run another Trainer
        cls.current = sync
        cls._failed = None
        return sync

    def close(self) -> None:
        RankSync.current = self._outer
        if self.has_stopped:
            RankSync._failed = self  # its watchdog goes on telling the others that this rank is alive
            return
        self.watchdog.retire()
        with suppress(StoreLost):
            self.store.ask(partial(self.store.count, "done", 1))
            if self.rank == 0:
                self._erase_when_done()
        self.store.stop()

    def forget(self) -> None:
        """Free what a failed call has left."""
        self.watchdog.retire()
        with suppress(StoreLost):
            if self.rank == 0:
                self.store.ask(self.store.erase)
        self.store.stop()

    def _erase_when_done(self) -> None:
        """Rank 0 must not leave with the store while another rank still reads it."""
        deadline = time.monotonic() + BRIEF_TICKS * self.store.tick
        for _ in self._polls():
            if self.store.ask(partial(self.store.count, "done")) == self.world_size:
                self.store.ask(self.store.erase)
                return
            if time.monotonic() > deadline:
                return

    # --- Meeting ---

    def advance(self) -> None:
        """Note progress, and raise if another rank has failed. Does no I/O."""
        self.position.progress += 1
        self.raise_if_failed()

    @contextmanager
    def calling(self, purpose: str, is_new: bool = True) -> Iterator[None]:
        """This rank is in a collective, or on its way into one. After a meeting for it, the call is not new."""
        if is_new:
            self.position.calls += 1
            self.advance()
        with replaced(self.position, "call", purpose):
            yield

    def meet(self, purpose: str) -> None:
        """Wait until all ranks are here for the same ``purpose``."""
        limit = self.limit()
        self._await_device(purpose, limit)
        try:
            with self.calling(purpose), replaced(self.position, "limit", limit):
                if not self._arrive(purpose, limit):
                    self.store.ask(self.watchdog.send_heartbeat, limit)
                    self._arrive("the comparison of purposes", limit)
                    heartbeats = self.store.ask(partial(diagnosis.read_heartbeats, self.store), limit)
                    self._arrive("the end of that comparison", limit)
                    raise RankSyncError(diagnosis.mismatch([heartbeat.call for heartbeat in heartbeats]))
        except StoreLost as error:
            self.raise_if_failed()
            may_be_gone = self.position.is_finishing or isinstance(error, StoreSilent)
            if not (self.position.in_last_meeting and may_be_gone):
                raise RankSyncError(str(error)) from None

    def gather(self, purpose: str, payload: T) -> list[T]:
        """Meet, and return the payload of each rank."""
        data = pickle.dumps(payload)  # before the meeting, so that a payload that cannot be sent ends every rank
        self.meet(purpose)
        return self._exchange(purpose, data)

    def exchange(self, payload: T) -> list[T]:
        """Like ``gather``, for ranks that have just met, and have run none of the user's code since."""
        return self._exchange("an exchange between the ranks", pickle.dumps(payload))

    def limit(self) -> float:
        """For how many seconds a rank may make no progress. In training that is at least what the backend allows."""
        group_timeout = torch_private.group_timeout(self._device) if dist.is_initialized() else 0
        timeout = _SHARE_OF_GROUP_TIMEOUT * group_timeout if self._timeout is None else self._timeout
        return timeout if self.position.in_evaluation or self.position.in_last_meeting else max(timeout, group_timeout)

    def _arrive(self, purpose: str, limit: float) -> bool:
        """Returns whether all ranks have come for the same purpose."""
        self.position.meetings += 1
        store = self.store
        number = str(self.position.meetings).encode()
        share = 1 + _MOST_RANKS * (zlib.crc32(purpose.encode()) % _HASHES)
        if self.watchdog.was_left_behind:
            return self._pass_alone(purpose)
        total = store.ask(partial(store.count, "arrivals", share), limit)
        if total % _MOST_RANKS == self.world_size:
            agree = total == share * self.world_size
            release = number + (b" agree" if agree else b" differ")
            store.ask(partial(store.write, {"arrivals": b"0", "release": release}), limit)
            return agree
        for _ in self._polls():
            (release,) = store.ask(partial(store.read, "release"), limit)
            if release.partition(b" ")[0] == number:
                return release.endswith(b"agree")
            if release == PEERS_DONE:
                return self._pass_alone(purpose)
            self.raise_if_failed()
        raise AssertionError("The polls have no end.")

    def _pass_alone(self, purpose: str) -> bool:
        """The others have finished without this rank. That is fine only if it was about to finish too."""
        if not self.position.in_last_meeting:
            raise RankSyncError(f"Rank {self.rank} reached {purpose}, but other ranks have ended their Trainer call.")
        return True

    def _polls(self) -> Iterator[None]:
        """Yields after growing pauses. The more ranks ask the store, the less often each does."""
        pause = 8e-5 * self.world_size
        longest = max(0.02, self.world_size / 1000)
        while True:
            time.sleep(pause)
            yield
            pause = min(1.6 * pause, longest)

    def _drain(self) -> Future | None:
        has_nccl = self._device.type == "cuda" and "cuda:nccl" in dist.get_backend_config()
        return _drained(self._device) if has_nccl else None

    def _await_device(self, purpose: str, limit: float) -> None:
        """NCCL's calls return at once. A rank has arrived only when none is left that our next one could pair with."""
        drained = self._drain()
        clock = Clock(self.store.tick)
        if drained is None:
            return
        while wait([drained], self.store.tick / 10).not_done:
            self.raise_if_failed()
            if clock.elapsed() > limit:
                raise RankSyncError(
                    f"The GPU of rank {self.rank} has not finished its work before {purpose} in {limit:g} s. "
                    f"{diagnosis.RAW_CALL}"
                )
        drained.result()

    def _exchange(self, purpose: str, data: bytes) -> list[Any]:
        with replaced(self.position, "call", purpose):
            return gather_pickles(data, self._device, partial(self._await_work, purpose))

    def _await_work(self, purpose: str, work: Any) -> None:
        """All ranks have met, but an unmatched collective that did not block may lie ahead of ours in the queue."""
        clock = Clock(self.store.tick)
        limit = self.limit()
        pause = 2e-5
        while not work.is_completed():
            time.sleep(pause := min(1.3 * pause, 0.02))
            # A rank that has failed since has probably started this collective too, so it may still end well.
            failure = self.watchdog.failure
            has_failed = clock.unchanged_for("failure", failure) > STANDSTILL_TICKS * self.store.tick and failure
            if has_failed or clock.elapsed() > limit:
                self._has_unfinished_collective = True
                self.raise_if_failed()
                raise RankSyncError(
                    f"All ranks reached {purpose}, but it did not end in {limit:g} s. {diagnosis.RAW_CALL}"
                )
        work.wait()

    # --- Failing ---

    @property
    def has_stopped(self) -> bool:
        return self.watchdog.phase is Phase.STOPPED

    @property
    def _group_is_broken(self) -> bool:
        return self._has_unfinished_collective or self.watchdog.has_closed_connections

    def all_stopped(self) -> bool:
        """Whether every rank has raised, so that they can still run collectives while they handle the error."""
        if not self.watchdog.all_stopped() or self._group_is_broken:
            return False
        with suppress(StoreLost):
            return not self.store.ask(partial(self.store.count, "broken"))
        return True

    def report(self, failure: Failure, kill_children: Callable[[], None]) -> None:
        """Tell the other ranks that this one has raised."""
        self._reported = self._reported or failure
        if self._group_is_broken:  # which the others would learn only from an error in their next collective
            with suppress(StoreLost):
                self.store.ask(partial(self.store.count, "broken", 1))
        self.watchdog.report(self._reported, partial(self._at_exit, kill_children), self._drain)

    def raise_if_failed(self) -> None:
        if (failure := self.watchdog.failure) is not None:
            raise RankSyncError(failure.message) from (_RemoteTraceback(failure.trace) if failure.trace else None)

    def was_cut_short(self, error: BaseException) -> bool:
        """Whether ``error`` comes from a collective that an earlier failure has ended."""
        is_cut_short = type(error) is RuntimeError and (self._group_is_broken or "gloo" in str(error))
        return is_cut_short and self.watchdog.failure != self._reported

    def _at_exit(self, kill_children: Callable[[], None]) -> None:
        all_stopped = self.watchdog.all_stopped()
        self.store.stop()
        if not all_stopped:
            kill_children()
        is_uncaught = hasattr(sys, "last_value")
        if is_uncaught or not all_stopped or self._group_is_broken:
            self.watchdog.limit_exit_handlers()


def gather_pickles(
    data: bytes, device: torch.device | None = None, wait: Callable[[Any], object] = lambda work: work.wait()
) -> list[Any]:
    """What each rank has pickled. It passes through ``device`` only if it must. Small ones take one collective."""
    backends = dist.get_backend_config()
    world_size = dist.get_world_size()
    device = torch.device("cpu") if "cpu:" in backends else device or torch.device(backends.partition(":")[0])
    longest_piece = _DEVICE_BYTES // (world_size + 1)
    received = [bytearray() for _ in range(world_size)]

    def send(piece: bytes, length: int) -> None:
        sent, *parts = torch.empty(world_size + 1, length, dtype=torch.uint8, device=device).unbind()
        sent.copy_(torch.frombuffer(bytearray(piece.ljust(length)), dtype=torch.uint8))
        wait(dist.all_gather(parts, sent, async_op=True))
        for whole, part, size in zip(received, parts, sizes, strict=True):
            whole += part[: max(size - len(whole), 0)].cpu().numpy().data

    # The first piece begins with the size of the pickle.
    length = min(_FIRST_BYTES, longest_piece)
    sizes = [length] * world_size
    start = length - _HEADER_BYTES
    send(len(data).to_bytes(_HEADER_BYTES, "little") + data[:start], length)
    sizes = [int.from_bytes(whole[:_HEADER_BYTES], "little") for whole in received]
    for whole in received:
        del whole[:_HEADER_BYTES]
    while start < max(sizes):
        length = min(max(sizes) - start, longest_piece)
        send(data[start : start + length], length)
        start += length
    return [pickle.loads(received.pop(0)) for _ in sizes]


def _drained(device: torch.device) -> "Future[None]":
    """Done when a GPU has finished all that is queued, which an unmatched NCCL call prevents for ever."""
    done: Future[None] = Future()

    def synchronize() -> None:
        try:
            torch.cuda.set_device(device)  # a new thread would otherwise open a context on the first GPU
            torch.cuda.synchronize(device)
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    threading.Thread(target=synchronize, name="inputgrad-drain", daemon=True).start()
    return done
