"""What each rank tells the others about itself, several times a second."""

import pickle
import time
from collections.abc import Iterable
from typing import NamedTuple

from lightning_inputgrad._ranks.board import EMPTY, TICK_SECONDS, Board

_LONGEST_GAP_SECONDS = 2 * TICK_SECONDS


class Position:
    """Where the main thread is. Only that thread writes this, without any I/O, and the watchdog passes it on."""

    def __init__(self) -> None:
        self.progress = self.training_batches = self.backward_passes = self.calls = 0
        self.in_training_batch = self.in_evaluation = False
        # Training is over, so this rank needs no other any more.
        self.is_finishing = False
        # It has called `sys.exit()` before that.
        self.is_leaving = False
        self.last_call = ""


class Heartbeat(NamedTuple):
    beats: int = 0
    progress: int = 0
    training_batches: int = 0
    calls: int = 0
    backward_passes: int = 0
    in_collective: bool = False


def send_heartbeat(board: Board, position: Position, beats: int, in_collective: bool) -> Heartbeat:
    heartbeat = Heartbeat(
        beats, position.progress, position.training_batches, position.calls, position.backward_passes, in_collective
    )
    board.write("heartbeat", pickle.dumps(tuple(heartbeat)))
    return heartbeat


def read_heartbeats(board: Board, ranks: Iterable[int]) -> dict[int, Heartbeat]:
    stored = board.read("heartbeat", ranks)
    return {rank: Heartbeat() if raw == EMPTY else Heartbeat(*pickle.loads(raw)) for rank, raw in stored.items()}


class Clock:
    """Tells for how long values have stayed the same, counting only time in which this rank ran.

    It must be asked several times a second. A longer gap means that this process was suspended or held the GIL.
    """

    def __init__(self) -> None:
        self._since: dict[object, tuple[object, float]] = {}
        self._elapsed, self._last_asked = 0.0, time.monotonic()

    def elapsed(self) -> float:
        previous, self._last_asked = self._last_asked, time.monotonic()
        self._elapsed += min(self._last_asked - previous, _LONGEST_GAP_SECONDS)
        return self._elapsed

    def unchanged_for(self, key: object, value: object) -> float:
        now = self.elapsed()
        if key not in self._since or self._since[key][0] != value:
            self._since[key] = value, now
        return now - self._since[key][1]
