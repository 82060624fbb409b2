"""Meeting points for ranks, on the c10d store.

A rank that waits in a collective can be told nothing, so ranks first meet in the store and enter a collective only once
all of them are known to be on their way into the same one. This works alike on every backend.
"""

import logging
import pickle
import threading
import time
import traceback
import uuid
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from lightning_inputgrad._upstream import torch_private

_log = logging.getLogger("lightning_inputgrad")
T = TypeVar("T")

_HEARTBEAT_SECONDS = 0.25
_LONGEST_POLL_SECONDS = 0.02
# Long, because native code that holds the GIL also silences the heartbeat.
_PRESUMED_DEAD_SECONDS = 60.0
# How long a failing rank stays for the others to read its error: the store ends with rank 0.
_LINGER_SECONDS = 3.0
_NOTHING = pickle.dumps(None)


class RankSyncError(RuntimeError):
    """Another rank failed or stalled, or the ranks did not reach the same collective."""


class _RemoteTraceback(Exception):
    """Shows where another rank failed, as the cause of a ``RankSyncError``."""


class _Failure(NamedTuple):
    message: str
    trace: str = ""


def gather_objects(payload: T) -> list[T]:
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, payload)
    return gathered


class Rendezvous:
    """Lets the ranks of the default group wait for each other without ever waiting in vain."""

    def __init__(self, timeout: timedelta) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._timeout = timeout.total_seconds()
        self._store = torch_private.default_store()
        self._meetings = self._progress = 0
        self._failure: _Failure | None = None
        self._everyone_knows: bool | None = None
        # Reading a missing key blocks, so each rank creates its keys before it tells the others where they are.
        prefix = f"inputgrad/{uuid.uuid4().hex}"
        for key in ("meeting0", "meeting1", "failure"):
            self._store.set(f"{prefix}/{key}", _NOTHING)  # type: ignore[arg-type]
        self._store.set(f"{prefix}/heartbeat", "0 0")
        self._prefixes = gather_objects(prefix)
        self._closed = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="inputgrad-heartbeat", daemon=True)
        self._heart.start()

    def close(self) -> None:
        self._closed.set()
        self._heart.join(_LINGER_SECONDS)

    def advance(self) -> None:
        """Note progress, and raise if another rank has failed. Does no I/O."""
        self._progress += 1
        self._raise_if_failed()

    def meet(self, purpose: str, note: Any = None) -> list[Any]:
        """Wait until all ranks are here for the same ``purpose``, and return the small ``note`` of each."""
        self.advance()
        self._meetings += 1
        try:
            arrivals = self._await_arrivals(purpose, note)
        except RankSyncError:
            raise
        except RuntimeError as error:
            self._raise_if_failed()
            raise RankSyncError(_store_lost(error)) from error
        purposes = [purpose for purpose, _ in arrivals]
        if len(set(purposes)) > 1:
            raise RankSyncError(_mismatch(purposes))
        return [note for _, note in arrivals]

    def gather(self, purpose: str, payload: T) -> list[T]:
        """Like ``meet``, for a payload of any size, through a collective."""
        self.meet(purpose)
        return gather_objects(payload)

    def report(self, error: BaseException) -> bool:
        """Tell the other ranks about ``error``. Returns whether all of them have stopped too."""
        if self._everyone_knows is None:
            self._everyone_knows = False
            with suppress(RuntimeError):  # the store may be gone, and must not hide the error itself
                self._everyone_knows = self._publish(error)
        return self._everyone_knows

    def _key(self, name: str, rank: int = 0) -> str:
        return f"{self._prefixes[rank]}/{name}"

    def _read(self, name: str, ranks: Iterable[int]) -> dict[int, bytes]:
        keys = {rank: self._key(name, rank) for rank in ranks}
        return dict(zip(keys, self._store.multi_get(list(keys.values())), strict=True))

    def _await_arrivals(self, purpose: str, note: Any) -> list[tuple[str, Any]]:
        # Two slots are enough: no rank can get more than one meeting ahead.
        slot = f"meeting{self._meetings % 2}"
        self._store.set(self._key(slot, self.rank), pickle.dumps((self._meetings, purpose, note)))  # type: ignore[arg-type]
        arrivals: dict[int, tuple[str, Any]] = {}
        missing = set(range(self.world_size))
        watch = _Watch(self._timeout, purpose)
        pause = 1e-4
        while True:
            for rank, raw in self._read(slot, missing).items():
                arrival = pickle.loads(raw)
                if arrival is not None and arrival[0] == self._meetings:
                    arrivals[rank] = arrival[1:]
            missing -= arrivals.keys()
            if not missing:
                return [arrivals[rank] for rank in range(self.world_size)]
            self._raise_if_failed()
            if pause == _LONGEST_POLL_SECONDS:
                watch.check(self._read("heartbeat", missing))
            time.sleep(pause)
            pause = min(1.3 * pause, _LONGEST_POLL_SECONDS)

    def _raise_if_failed(self) -> None:
        if (failure := self._failure) is not None:
            raise RankSyncError(failure.message) from (_RemoteTraceback(failure.trace) if failure.trace else None)

    def _beat(self) -> None:
        beats = 0
        try:
            while self._failure is None and not self._closed.wait(_HEARTBEAT_SECONDS):
                beats += 1
                self._store.set(self._key("heartbeat", self.rank), f"{beats} {self._progress}")
                self._learn(self._store.get(self._key("failure")))
        except RuntimeError as error:
            self._failure = self._failure or _Failure(_store_lost(error))

    def _learn(self, raw: bytes) -> None:
        if self._failure is None and (failure := pickle.loads(raw)) is not None:
            self._failure = failure
            # Logged as well as raised: this rank may be blocked, or be killed by its launcher before it prints.
            _log.error("[rank: %d] %s", self.rank, failure.message)

    def _publish(self, error: BaseException) -> bool:
        if isinstance(error, RankSyncError):
            failure = _Failure(str(error))
        else:
            trace = "".join(traceback.format_exception(error))
            failure = _Failure(f"Rank {self.rank} failed with {type(error).__name__}: {error}", f"\n{trace}")
        # The first failure wins; later ones are usually its consequences.
        self._learn(self._store.compare_set(self._key("failure"), _NOTHING, pickle.dumps(failure)))  # type: ignore[arg-type]
        stopped, deadline = self._store.add(self._key("stopped"), 1), time.monotonic() + _LINGER_SECONDS
        while stopped < self.world_size and time.monotonic() < deadline:
            time.sleep(_LONGEST_POLL_SECONDS)
            stopped = self._store.add(self._key("stopped"), 0)
        return stopped == self.world_size


class _Watch:
    """Tells slow ranks from stalled and dead ones by their heartbeats, on this rank's own clock."""

    def __init__(self, timeout: float, purpose: str) -> None:
        self._timeout, self._purpose = timeout, purpose
        self._changed: dict[tuple[str, int], tuple[bytes, float]] = {}

    def check(self, heartbeats: dict[int, bytes]) -> None:
        dead, stalled = [], []
        for rank, heartbeat in heartbeats.items():
            beats, progress = heartbeat.split()
            if self._unchanged_for(("beats", rank), beats) > _PRESUMED_DEAD_SECONDS:
                dead.append(rank)
            # Progress becomes visible only with the next heartbeat.
            if self._unchanged_for(("progress", rank), progress) > self._timeout + _HEARTBEAT_SECONDS:
                stalled.append(rank)
        if dead:
            raise RankSyncError(
                f"No sign of life from {_name(dead)} for {_PRESUMED_DEAD_SECONDS:g} s. The process was probably "
                "killed, for example for lack of memory: see its log."
            )
        if stalled:
            raise RankSyncError(
                f"No progress on {_name(stalled)} for {self._timeout:g} s, while the others wait at {self._purpose}. "
                "A likely cause is a raw `torch.distributed` call that not every rank makes, such as one in a step "
                "on shards of unequal length: use `exact_sharding=False` for those. The process may also have been "
                "killed. If a single batch or hook really takes this long, raise `sync_timeout`."
            )

    def _unchanged_for(self, key: tuple[str, int], value: bytes) -> float:
        now = time.monotonic()
        if key not in self._changed or self._changed[key][0] != value:
            self._changed[key] = value, now
        return now - self._changed[key][1]


def _name(ranks: Iterable[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in sorted(ranks))


def _store_lost(error: BaseException) -> str:
    return f"Lost contact with the store that rank 0 or its launcher hosts. It was probably killed ({error})."


def _mismatch(purposes: list[str]) -> str:
    places = "; ".join(
        f"{_name(rank for rank, own in enumerate(purposes) if own == purpose)} reached {purpose}"
        for purpose in dict.fromkeys(purposes)
    )
    return (
        f"The ranks did not reach the same collective: {places}. Every rank must make the same calls with the same "
        "shapes, and exact shards differ in length. Reduce with `self.log` or a torchmetrics metric, or collect "
        "locally and call `torch.distributed.all_gather_object` once at epoch end, or pass `exact_sharding=False` to "
        "the strategy to pad the shards."
    )
