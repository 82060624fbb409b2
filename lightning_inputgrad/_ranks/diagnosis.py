"""Telling from the heartbeats what is wrong with a job, and putting it in words."""

import logging
import traceback
from collections.abc import Callable, Iterable
from typing import NamedTuple

from lightning_inputgrad._ranks.board import SILENCE_SECONDS, TICK_SECONDS
from lightning_inputgrad._ranks.heartbeats import Clock, Heartbeat

_log = logging.getLogger("lightning_inputgrad")

# Silence is no evidence of death: a rank may be suspended, or hold the GIL in native code. It is only worth a look.
_PROBE_SECONDS = 3.0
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


class Stalled(Exception):
    """A wait has reached its limit. That is an error only in an evaluation."""


class Vigil:
    """Follows the ranks that one meeting waits for, and tells slow ones from stalled and dead ones."""

    def __init__(self, rank: int, purpose: str, limit: float, is_gone: Callable[[int], bool]) -> None:
        self._rank, self._purpose, self._limit, self._is_gone = rank, purpose, limit, is_gone
        self._clock = Clock()
        self._logged: set[int] = set()

    def check(self, heartbeats: dict[int, Heartbeat]) -> Failure | None:
        """Returns the failure if a rank is dead. Raises ``Stalled``."""
        clock, stalled = self._clock, []
        for rank, heartbeat in heartbeats.items():
            silence = clock.unchanged_for(("beats", rank), heartbeat.beats)
            # Once in each period of silence.
            is_probe_due = clock.unchanged_for(("probe", rank), silence // _PROBE_SECONDS) == 0
            if silence >= _PROBE_SECONDS and is_probe_due and self._is_gone(rank):
                return Failure(
                    f"No progress on rank {rank}, and its connections are closed. The process was probably killed, "
                    "for example for lack of memory: see its log."
                )
            if silence > SILENCE_SECONDS and rank not in self._logged:
                self._logged.add(rank)
                _log.warning(
                    "[rank: %d] Rank %d has been silent for %g s. Still waiting.", self._rank, rank, SILENCE_SECONDS
                )
            # Progress becomes visible only with the next heartbeat.
            if clock.unchanged_for(("progress", rank), heartbeat.progress) > self._limit + TICK_SECONDS:
                stalled.append(rank)
        if stalled:
            raise Stalled(
                f"No progress on {named(stalled)} for {self._limit:g} s, while the others wait at {self._purpose}. "
                f"{RAW_CALL} The process may also be frozen or killed. If a single batch or hook really takes this "
                "long, raise `sync_timeout`."
            )
        return None


def desertion(rank: int, heartbeats: dict[int, Heartbeat], clock: Clock) -> Failure | None:
    """``rank`` has called ``sys.exit()``. That is fine unless another one goes on past that point, and needs it."""
    leaving, needy = heartbeats[rank], []
    for peer, heartbeat in heartbeats.items():
        has_gone_on = (
            heartbeat.training_batches > leaving.training_batches or heartbeat.backward_passes > leaving.backward_passes
        )
        waited = clock.unchanged_for(("in collective", peer), (heartbeat.in_collective, heartbeat.progress))
        if has_gone_on or (heartbeat.in_collective and waited > STANDSTILL_SECONDS and peer != rank):
            needy.append(peer)
    if not needy:
        return None
    return Failure(
        f"Rank {rank} called `sys.exit()`, but {named(needy)} went on. Exit on every rank, or set "
        "`trainer.should_stop = True` on every rank."
    )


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
