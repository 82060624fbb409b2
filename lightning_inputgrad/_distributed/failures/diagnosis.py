"""Tells from the ranks' heartbeats what is wrong with a job. A slow rank is never taken for a dead one."""

import pickle
import traceback
from collections.abc import Callable, Iterable
from typing import NamedTuple

from lightning_inputgrad._distributed.failures import store
from lightning_inputgrad._distributed.failures.store import EMPTY, Clock, Store, heartbeat_key, log

# How long ranks must stand still before that counts as waiting for each other.
STANDSTILL_TICKS = 8
RAW_CALL = (
    "A likely cause is a raw `torch.distributed` call that not every rank makes, such as one in a step on shards of "
    "unequal length: use `exact_sharding=False` for those."
)
# The store refuses values of more than 8 MB.
_LONGEST_TEXT = 50_000


class Failure(NamedTuple):
    message: str
    trace: str = ""
    is_sigterm: bool = False
    is_stall: bool = False

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        message = f"Rank {rank} failed with {type(error).__name__}: {error}"
        return cls(_shortened(message), _shortened("\n" + "".join(traceback.format_exception(error))))


class Heartbeat(NamedTuple):
    """What a rank answers to a heartbeat request. All numbers only grow."""

    beats: int = 0
    progress: int = 0
    training_batches: int = 0
    backward_passes: int = 0
    calls: int = 0
    meetings: int = 0
    # The collective or the meeting that it is in.
    call: str | None = None
    # Only looked for once a rank is leaving.
    in_raw_collective: bool = False


def read_heartbeats(keys: Store) -> list[Heartbeat]:
    stored = keys.read(*map(heartbeat_key, range(keys.world_size)))
    return [Heartbeat() if raw == EMPTY else Heartbeat(*pickle.loads(raw)) for raw in stored]


class Diagnosis:
    """Follows all ranks from one that waits, and tells slow ones from stalled, dead and departed ones."""

    def __init__(self, rank: int, tick: float, is_gone: Callable[[int], bool]) -> None:
        self._rank = rank
        self._is_gone = is_gone
        self.clock = Clock(tick)
        self._standstill = STANDSTILL_TICKS * tick
        self._logged: set[int] = set()

    def of_meeting(self, heartbeats: list[Heartbeat], waiting: Heartbeat, limit: float, lag: float) -> Failure | None:
        """Why ranks are missing from the meeting. Progress may have been made ``lag`` seconds before it shows."""
        stalled = []
        for rank, heartbeat in enumerate(heartbeats):
            if rank == self._rank or heartbeat.meetings >= waiting.meetings:
                continue
            silence = self.clock.unchanged_for(("beats", rank), heartbeat.beats)
            # Silence is no evidence of death: a rank may be suspended, or hold the GIL. It is only worth a look.
            if silence > self._standstill and self._is_gone(rank):
                return Failure(
                    f"No progress on rank {rank}, and its connections are closed. The process was probably killed, "
                    "for example for lack of memory: see its log."
                )
            if silence > store.SILENCE_SECONDS and rank not in self._logged:
                self._logged.add(rank)
                message = "[rank: %d] Rank %d has been silent for %g s. Still waiting."
                log.warning(message, self._rank, rank, store.SILENCE_SECONDS)
            if self.clock.unchanged_for(("progress", rank), heartbeat.progress) > limit + lag:
                stalled.append(rank)
        if not stalled:
            return None
        return Failure(
            f"No progress on {named(stalled)} for {limit:g} s, while the others wait at {waiting.call}. {RAW_CALL} The "
            "process may also be frozen or killed. If a single batch or hook really takes this long, raise "
            "`sync_timeout`.",
            is_stall=True,
        )

    def of_exit(self, heartbeats: list[Heartbeat], rank: int) -> Failure | None:
        """``rank`` has called ``sys.exit()``. That is fine unless another one goes on past that point, and needs it."""
        leaving = heartbeats[rank]
        needy = []
        for peer, heartbeat in enumerate(heartbeats):
            has_gone_on = (
                heartbeat.training_batches > leaving.training_batches
                or heartbeat.backward_passes > leaving.backward_passes
            )
            waited = self.clock.unchanged_for(("raw", peer), (heartbeat.in_raw_collective, heartbeat.progress))
            if has_gone_on or (heartbeat.in_raw_collective and waited > self._standstill and peer != rank):
                needy.append(peer)
        if not needy:
            return None
        return Failure(
            f"Rank {rank} called `sys.exit()`, but {named(needy)} went on. Exit on every rank, or set "
            "`trainer.should_stop = True` on every rank."
        )

    def of_deadlock(self, heartbeats: list[Heartbeat], waiting: Heartbeat) -> Failure | None:
        """A rank that has begun a training batch instead of our call waits for us, as we wait for it."""
        ahead = []
        for peer, heartbeat in enumerate(heartbeats):
            stands_still = self.clock.unchanged_for(("still", peer), heartbeat.progress) > self._standstill
            has_gone_on = heartbeat.training_batches > waiting.training_batches and heartbeat.calls < waiting.calls
            if stands_still and has_gone_on:
                ahead.append(peer)
        if not ahead:
            return None
        return Failure(
            f"Rank {self._rank} waits at {waiting.call}, but {named(ahead)} went on to another training batch. If the "
            "ranks have different numbers of training batches, pass `stop_at_shortest=True` to the callback. "
            "Otherwise make that call on every rank."
        )


def mismatch(purposes: list[str | None]) -> str:
    places = "; ".join(
        f"{named(rank for rank, reached in enumerate(purposes) if reached == purpose)} reached {purpose}"
        for purpose in dict.fromkeys(purposes)
    )
    return f"The ranks did not reach the same collective: {places}. {UNEVEN_SHARDS}"


UNEVEN_SHARDS = (
    "Every rank must make the same calls, and exact shards can differ in length. Reduce with `self.log` or a "
    "torchmetrics metric, or collect locally and call `self.all_gather` or `lightning_inputgrad.gather` on every rank "
    "at epoch end, or pass `exact_sharding=False` to the callback to pad the shards."
)


def named(ranks: Iterable[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in sorted(ranks))


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} [...] {text[-half:]}"
