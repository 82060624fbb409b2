"""The keys in the c10d store through which the ranks of one Trainer call talk."""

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

TICK_SECONDS = 0.25
EMPTY = b"-"
_PERSONAL = ("meeting0", "meeting1", "heartbeat", "failure")
_COUNTERS = ("stopped", "lingering", "done")


class StoreLost(RuntimeError):
    """The store is gone or does not answer."""


class Board:
    """Only one thread touches the store, because a call to a frozen host never returns.

    ``read``, ``write``, ``claim``, ``count`` and ``erase`` belong on that thread: inside ``ask`` or the ``tick``.
    """

    def __init__(self, patience: float) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._store = torch_private.default_store()
        self._patience = patience
        # Reading a missing key blocks, so each rank creates its keys before it tells the others where they are.
        prefix = f"inputgrad/{uuid.uuid4().hex}"
        for name in _PERSONAL:
            self._store.set(f"{prefix}/{name}", EMPTY)
        self._prefixes: list[Any] = [None] * self.world_size
        dist.all_gather_object(self._prefixes, prefix)
        self._requests: queue.SimpleQueue[tuple[Callable[[], Any], Future] | None] = queue.SimpleQueue()
        self._lost: str | None = None

    def start(self, tick: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self._serve, args=(tick,), name="inputgrad-store", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._requests.put(None)
        self._thread.join(0 if self._lost else 4 * TICK_SECONDS)

    def ask(self, request: Callable[[], T]) -> T:
        """Run ``request`` on the store's thread. Raises ``StoreLost``."""
        if self._lost is None:
            answer: Future[T] = Future()
            self._requests.put((request, answer))
            # Counted in ticks, so that the time for which a scheduler suspends the whole job does not count.
            if any(wait([answer], TICK_SECONDS).done for _ in range(1 + int(self._patience / TICK_SECONDS))):
                return answer.result()
            self._lost = f"Rank 0, which hosts the store, has not answered for {self._patience:g} s. It may be frozen."
        raise StoreLost(self._lost)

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
