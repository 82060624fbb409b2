"""The keys in the c10d store through which the ranks of one Trainer call talk."""

import logging
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_inputgrad._upstream import torch_private

T = TypeVar("T")

_log = logging.getLogger("lightning_inputgrad")

TICK_SECONDS = 0.25
# After this long, a silent rank is logged.
SILENCE_SECONDS = 60.0
# How long a rank that is on its way out waits for the store.
_BRIEF_SECONDS = 3.0
EMPTY = b"-"
_PERSONAL = ("meeting0", "meeting1", "heartbeat", "failure")
_COUNTERS = ("stopped", "lingering", "done")


class StoreLost(RuntimeError):
    """The store is gone."""


class StoreSilent(StoreLost):
    """The store has not answered in time. It may still do so."""


class Board:
    """Only one thread touches the store, because a call to a frozen host never returns.

    ``read``, ``write``, ``claim``, ``count`` and ``erase`` belong on that thread: inside ``ask`` or the ``tick``.
    """

    def __init__(self) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._store = torch_private.default_store()
        self.group_timeout: float = self._store.timeout.total_seconds()  # torch gives the store that of the group
        # Reading a missing key blocks, so each rank creates its keys before it tells the others where they are.
        prefix = f"inputgrad/{uuid.uuid4().hex}"
        for name in _PERSONAL:
            self._store.set(f"{prefix}/{name}", EMPTY)
        self._prefixes: list[Any] = [None] * self.world_size
        dist.all_gather_object(self._prefixes, prefix)
        self._requests: queue.SimpleQueue[tuple[Callable[[], Any], Future] | None] = queue.SimpleQueue()
        self._lost: str | None = None
        self._overdue: Future | None = None

    def start(self, tick: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self._serve, args=(tick,), name="inputgrad-store", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._requests.put(None)
        self._thread.join(0 if self._lost or self._is_silent else 4 * TICK_SECONDS)

    @property
    def _is_silent(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    def ask(self, request: Callable[[], T], patience: float | None = None) -> T:
        """Run ``request`` on the store's thread, and wait that many seconds or only briefly. Raises ``StoreLost``."""
        if self._lost is not None:
            raise StoreLost(self._lost)
        if patience is None:
            patience = 0 if self._is_silent else _BRIEF_SECONDS
        answer: Future[T] = Future()
        self._requests.put((request, answer))
        # Counted in ticks, so that the time for which a scheduler suspends the whole job does not count.
        for tick in range(1 + int(patience / TICK_SECONDS)):
            if wait([answer], TICK_SECONDS).done:
                return answer.result()
            if tick == int(SILENCE_SECONDS / TICK_SECONDS):
                _log.warning("[rank: %d] Rank 0 has been silent for %g s. Still waiting.", self.rank, SILENCE_SECONDS)
        self._overdue = answer
        raise StoreSilent(
            f"Rank 0, which hosts the store, has not answered for {patience:g} s. It may be frozen. If it was only "
            "paused, raise `sync_timeout`."
        )

    def read(self, name: str, ranks: Iterable[int]) -> dict[int, bytes]:
        keys = {rank: self._key(name, rank) for rank in ranks}
        return dict(zip(keys, self._use(self._store.multi_get, list(keys.values())), strict=True))

    def write(self, name: str, value: bytes) -> None:
        self._use(self._store.set, self._key(name, self.rank), value)

    def claim(self, name: str, value: bytes) -> bytes:
        """Set a key that all ranks share unless one has done so, and return what it holds."""
        return self._use(self._store.compare_set, self._key(name), EMPTY, value)

    def count(self, name: str, amount: int = 0) -> int:
        return self._use(self._store.add, self._key(name), amount)

    def erase(self, ranks: Iterable[int]) -> None:
        """Delete the keys of ``ranks``, which nobody may read any more."""
        for rank in ranks:
            for name in (*_PERSONAL, *(() if rank else _COUNTERS)):
                self._use(self._store.delete_key, self._key(name, rank))

    def _key(self, name: str, rank: int = 0) -> str:
        return f"{self._prefixes[rank]}/{name}"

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
        due = time.monotonic() + TICK_SECONDS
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
                due = time.monotonic() + TICK_SECONDS
