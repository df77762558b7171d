"""What happened during a soak, printed as it happens."""

import time
from collections import Counter
from dataclasses import dataclass, field
from math import inf


@dataclass
class Outage:
    """A time in which a gateway or the database did not work, on the monotonic clock."""

    start: float = field(default_factory=time.monotonic)
    end: float = inf

    def overlaps(self, start: float, end: float, after_seconds: float = 0) -> bool:
        """`after_seconds` is how long the others may take to notice its end."""
        return self.start <= end and start <= self.end + after_seconds


class Journal:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.violations: list[str] = []
        self._started = time.monotonic()

    def say(self, text: str) -> None:
        """With the time of day, by which the processes' logs can be searched."""
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        print(f"{time.strftime('%H:%M:%S')} +{minutes:02}:{seconds:02} {text}", flush=True)

    def violation(self, text: str) -> None:
        self.violations.append(text)
        self.say(f"VIOLATION: {text}")

    def progress(self) -> None:
        counts = ", ".join(f"{name}: {count}" for name, count in sorted(self.counts.items()))
        self.say(f"{len(self.violations)} violations; {counts}")
