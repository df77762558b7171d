"""The latest times of something that happens again and again."""

import time
from collections import deque

_KEPT = 30


class Timings:
    """In seconds, and 0 before the first."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=_KEPT)

    def add_since(self, started: float) -> None:
        self._seconds.append(max(0.0, time.monotonic() - started))

    @property
    def least(self) -> float:
        return min(self._seconds, default=0.0)

    @property
    def mean(self) -> float:
        return sum(self._seconds) / max(len(self._seconds), 1)
