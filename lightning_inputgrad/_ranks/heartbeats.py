"""What each rank tells the others about itself, several times a second."""

import pickle
import time
from collections.abc import Iterable
from typing import NamedTuple

from lightning_inputgrad._ranks.board import EMPTY, Board


class Position:
    """Where the main thread is. Only that thread writes this, without any I/O, and the watchdog passes it on."""

    def __init__(self) -> None:
        self.progress = self.training_batches = self.calls = 0
        self.in_training_batch = self.in_evaluation = False
        self.last_call = ""


class Heartbeat(NamedTuple):
    beats: int = 0
    progress: int = 0
    training_batches: int = 0
    calls: int = 0


def send_heartbeat(board: Board, position: Position, beats: int) -> Heartbeat:
    heartbeat = Heartbeat(beats, position.progress, position.training_batches, position.calls)
    board.write("heartbeat", pickle.dumps(tuple(heartbeat)))
    return heartbeat


def read_heartbeats(board: Board, ranks: Iterable[int]) -> dict[int, Heartbeat]:
    stored = board.read("heartbeat", ranks)
    return {rank: Heartbeat() if raw == EMPTY else Heartbeat(*pickle.loads(raw)) for rank, raw in stored.items()}


class Clock:
    """Tells for how long values have stayed the same, on this rank's own clock."""

    def __init__(self) -> None:
        self._since: dict[object, tuple[object, float]] = {}

    def unchanged_for(self, key: object, value: object) -> float:
        now = time.monotonic()
        if key not in self._since or self._since[key][0] != value:
            self._since[key] = value, now
        return now - self._since[key][1]
