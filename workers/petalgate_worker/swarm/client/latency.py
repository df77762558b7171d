"""Statistics of the most recent durations of a step or a ping."""

import time
from collections import deque

_MAX_SAMPLES = 30


class LatencyStats:
    """In seconds, and 0 before the first sample."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=_MAX_SAMPLES)

    def add_since(self, started: float) -> None:
        self._seconds.append(max(0.0, time.monotonic() - started))

    @property
    def minimum(self) -> float:
        return min(self._seconds, default=0.0)

    @property
    def mean(self) -> float:
        return sum(self._seconds) / max(len(self._seconds), 1)
