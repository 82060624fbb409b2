"""The keys in the c10d store through which the ranks of one Trainer call talk.

No request here is made once for each pair of ranks, and the pauses between requests grow with their number. So the load
on the store grows at most linearly.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("lightning_inputgrad")

# All waits for a failure are counted in ticks.
SHORTEST_TICK_SECONDS = 0.25
_TICKS_PER_SECOND_OF_ALL_RANKS = 500
# After this long, a silent rank is logged.
SILENCE_SECONDS = 60.0
# How long a rank that is on its way out waits for the store, or for the others.
BRIEF_TICKS = 12

EMPTY = b"-"
# "release" ends a meeting, "failure" holds the first error, and "leaving" names a rank that has called `sys.exit()`.
_VALUES = ("release", "failure", "heartbeat request", "leaving")
# These count ranks: in the meeting, after raising, with a broken group, still alive after raising, and finished.
_COUNTERS = ("arrivals", "stopped", "broken", "lingering", "done")


class StoreLost(RuntimeError):
    """The store is gone."""


class StoreSilent(StoreLost):
    """The store has not answered in time. It may still do so."""


def heartbeat_key(rank: int) -> str:
    return f"heartbeat {rank}"


class Store:
    """Only one thread touches the client, because a call to a frozen host never returns.

    ``read``, ``write``, ``count`` and ``erase`` belong on that thread: inside ``ask`` or the ``tick``. None uses
    ``compare_set``, which in torch 2.3 builds its result without the GIL, and crashes a process with threads.
    """

    def __init__(self, client: Any, prefix: str, rank: int, world_size: int) -> None:
        self.rank = rank
        self.world_size = world_size
        self.tick = max(SHORTEST_TICK_SECONDS, world_size / _TICKS_PER_SECOND_OF_ALL_RANKS)
        self._client = client
        self._prefix = prefix
        # A client serves one call at a time, and `new_group` waits in that of the process group.
        with suppress(AttributeError, RuntimeError):  # older torch and stores of other packages have no `clone`
            self._client = client.clone()
        if self._client is not client:
            self._client.set_timeout(timedelta(days=7))  # `ask` decides how long is too long
        self._requests: queue.SimpleQueue[tuple[Callable[[], Any], Future] | None] = queue.SimpleQueue()
        self._lost: str | None = None
        self._overdue: Future | None = None

    @staticmethod
    def create_keys(client: Any, prefix: str, world_size: int) -> None:
        """Reading a missing key blocks, so rank 0 does this before it tells the others the prefix."""
        names = [*_VALUES, *map(heartbeat_key, range(world_size))]
        client.multi_set([f"{prefix}/{name}" for name in names], [EMPTY] * len(names))

    def start(self, tick: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self._serve, args=(tick,), name="inputgrad-store", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._requests.put(None)
        self._thread.join(0 if self._lost or self._is_silent else 4 * self.tick)

    @property
    def _is_silent(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    def ask(self, request: Callable[[], T], patience: float | None = None) -> T:
        """Run ``request`` on the store's thread, and wait that many seconds or only briefly. Raises ``StoreLost``."""
        if self._lost is not None:
            raise StoreLost(self._lost)
        if patience is None:
            patience = 0 if self._is_silent else BRIEF_TICKS * self.tick
        answer: Future[T] = Future()
        self._requests.put((request, answer))
        # Counted in ticks, so that the time for which a scheduler suspends the whole job does not count.
        for tick in range(1 + int(patience / self.tick)):
            if wait([answer], self.tick).done:
                return answer.result()
            if tick == int(SILENCE_SECONDS / self.tick):
                log.warning("[rank: %d] Rank 0 has been silent for %g s. Still waiting.", self.rank, SILENCE_SECONDS)
        self._overdue = answer
        raise StoreSilent(
            f"Rank 0, which hosts the store, has not answered for {patience:g} s. It may be frozen. If it was only "
            "paused, raise `sync_timeout`."
        )

    def read(self, *names: str) -> list[bytes]:
        return self._use(self._client.multi_get, list(map(self._key, names)))

    def write(self, values: dict[str, bytes]) -> None:
        self._use(self._client.multi_set, list(map(self._key, values)), list(values.values()))

    def count(self, name: str, amount: int = 0) -> int:
        return self._use(self._client.add, self._key(name), amount)

    def erase(self, *names: str) -> None:
        """Delete these keys, or all. Nobody may read them any more."""
        for name in names or (*_VALUES, *_COUNTERS, *map(heartbeat_key, range(self.world_size))):
            self._use(self._client.delete_key, self._key(name))

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}"

    def _use(self, method: Callable[..., T], *args: Any) -> T:
        if self._lost is None:
            try:
                return method(*args)
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                self._lost = (
                    f"Lost contact with the store that rank 0 or its launcher hosts. It was probably killed ({cause})."
                )
        raise StoreLost(self._lost)

    def _serve(self, tick: Callable[[], None]) -> None:
        due = time.monotonic() + self.tick
        while True:
            with suppress(queue.Empty):
                if (item := self._requests.get(timeout=max(due - time.monotonic(), 0))) is None:
                    return
                request, answer = item
                try:
                    answer.set_result(request())
                except Exception as error:
                    answer.set_exception(error)
            if time.monotonic() >= due:
                tick()
                due = time.monotonic() + self.tick


class Clock:
    """Tells for how long values have stayed the same, counting only time in which this rank ran.

    It must be asked in each tick. A longer gap means that this process was suspended or held the GIL.
    """

    def __init__(self, tick: float) -> None:
        self._longest_gap = 2 * tick
        self._since: dict[object, tuple[object, float]] = {}
        self._elapsed = 0.0
        self._last_asked = time.monotonic()

    def elapsed(self) -> float:
        previous = self._last_asked
        self._last_asked = time.monotonic()
        self._elapsed += min(self._last_asked - previous, self._longest_gap)
        return self._elapsed

    def unchanged_for(self, key: object, value: object) -> float:
        now = self.elapsed()
        if key not in self._since or self._since[key][0] != value:
            self._since[key] = value, now
        return now - self._since[key][1]
