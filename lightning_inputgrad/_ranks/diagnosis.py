"""Telling from the heartbeats what is wrong with a job, and putting it in words."""

import traceback
from collections.abc import Iterable
from typing import NamedTuple

from lightning_inputgrad._ranks.board import TICK_SECONDS
from lightning_inputgrad._ranks.heartbeats import Clock, Heartbeat

# Long, because native code that holds the GIL also silences the heartbeat.
PRESUMED_DEAD_SECONDS = 60.0
STANDSTILL_SECONDS = 2.0
RAW_CALL = (
    "A likely cause is a raw `torch.distributed` call that not every rank makes, such as one in a step on shards of "
    "unequal length: use `exact_sharding=False` for those."
)
# The store refuses values of more than 8 MB.
_LONGEST_TEXT = 50_000


class Failure(NamedTuple):
    message: str
    trace: str = ""

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        message = f"Rank {rank} failed with {type(error).__name__}: {error}"
        return cls(_shortened(message), _shortened("\n" + "".join(traceback.format_exception(error))))


def complaint(heartbeats: dict[int, Heartbeat], clock: Clock, purpose: str, timeout: float) -> str | None:
    """Tells slow ranks from stalled and dead ones."""
    dead, stalled = [], []
    for rank, heartbeat in heartbeats.items():
        if clock.unchanged_for(("beats", rank), heartbeat.beats) > PRESUMED_DEAD_SECONDS:
            dead.append(rank)
        # Progress becomes visible only with the next heartbeat.
        if clock.unchanged_for(("progress", rank), heartbeat.progress) > timeout + TICK_SECONDS:
            stalled.append(rank)
    if dead:
        return (
            f"No sign of life from {named(dead)} for {PRESUMED_DEAD_SECONDS:g} s. The process was probably "
            "killed, for example for lack of memory: see its log."
        )
    if stalled:
        return (
            f"No progress on {named(stalled)} for {timeout:g} s, while the others wait at {purpose}. "
            f"{RAW_CALL} The process may also have been killed. If a single batch or hook really takes this "
            "long, raise `sync_timeout`."
        )
    return None


def deadlock(rank: int, call: str, heartbeats: dict[int, Heartbeat], clock: Clock) -> Failure | None:
    """A rank that has begun a training batch instead of ``call`` waits for ``rank``, as that waits for it."""
    waiting, ahead = heartbeats[rank], []
    for peer, heartbeat in heartbeats.items():
        stands_still = clock.unchanged_for(peer, (waiting.progress, heartbeat.progress)) > STANDSTILL_SECONDS
        if stands_still and heartbeat.training_batches > waiting.training_batches and heartbeat.calls < waiting.calls:
            ahead.append(peer)
    if not ahead:
        return None
    return Failure(
        f"Rank {rank} waits at {call}, but {named(ahead)} went on to another training batch. If the ranks have "
        "different numbers of training batches, pass `stop_at_shortest=True` to the strategy. Otherwise make that "
        "call on every rank."
    )


def mismatch(purposes: list[str]) -> str:
    places = "; ".join(
        f"{named(rank for rank, reached in enumerate(purposes) if reached == purpose)} reached {purpose}"
        for purpose in dict.fromkeys(purposes)
    )
    return (
        f"The ranks did not reach the same collective: {places}. Every rank must make the same calls with the same "
        "shapes, and exact shards differ in length. Reduce with `self.log` or a torchmetrics metric, or collect "
        "locally and call `lightning_inputgrad.gather` on every rank at epoch end, or pass `exact_sharding=False` to "
        "the strategy to pad the shards."
    )


def named(ranks: Iterable[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in sorted(ranks))


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} [...] {text[-half:]}"
