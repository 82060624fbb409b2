"""What a test can observe: launches, waits of the host, collectives, and the devices in use."""

import sys
from collections import Counter
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace


@dataclass
class Counts:
    """``launches`` and ``collectives`` go by name, and ``waits`` by the innermost line outside torch."""

    launches: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)
    collectives: Counter = field(default_factory=Counter)


touched: set[int] = set()  # the devices on which this process would have a context
_counting: list[Counts] = []
# A real host queues kernels behind a collective that never ends, and blocks only where it reads a value. Here it blocks
# at the next kernel, unless that collective is `run_ahead_after` seconds late. Then mismatched calls hang, too.
settings = SimpleNamespace(run_ahead_after=None, sync_debug_mode=0)
awaited: list[Future] = []  # the collectives that the device must finish before its next kernel


@contextmanager
def counting():
    _counting.append(counts := Counts())
    try:
        yield counts
    finally:
        _counting[:] = [active for active in _counting if active is not counts]


def count(kind, name):
    for counts in _counting:
        getattr(counts, kind)[name] += 1


def finish_collectives(for_host=False):
    for future in list(awaited):
        if not for_host and (hasattr(future, "is_overtaken") or wait([future], settings.run_ahead_after).not_done):
            future.is_overtaken = True
            return
        future.result()
        assert not hasattr(future, "is_overtaken"), "A collective was only slow: raise `run_ahead_after`."
        awaited[:] = [other for other in awaited if other is not future]


def host_waits(cause):
    if settings.sync_debug_mode == 2:
        raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", __package__)):
        frame = frame.f_back
    place = f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"
    count(
        "waits",
        f"{cause} in backward"
        if frame.f_back is None and __package__ in frame.f_globals["__name__"]
        else f"{cause} at {place}",
    )
    finish_collectives(for_host=True)
