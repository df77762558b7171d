"""What each key's stored usage must be, from what its clients saw.

- The key of background responses: exactly the sum of those responses.
- The key of one run of a gateway that lived on: exactly the sum of its replies.
- The key of a run that was killed: at most its replies, and in full the requests that broke. At least the replies
  after which the gateway and the database both worked for `SAVE_SECONDS`.
- The key of clients that leave: at most every request in full.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import inf

from benchmarks.soak.journal import Outage
from petalgate.storage.keys import KeyUsage

# A gateway stores usage every second. The rest is for a busy machine.
SAVE_SECONDS = 3
# A gateway may go on waiting this long for an answer that was due during an outage.
RECONNECT_SECONDS = 7


def total(parts: Iterable[KeyUsage]) -> KeyUsage:
    return KeyUsage(*map(sum, zip(KeyUsage(), *parts, strict=True)))


def saved_before(killed_at: float, outages: Sequence[Outage]) -> float:
    """The start of the last `SAVE_SECONDS` before the kill in which nothing kept usage from being stored."""
    end = killed_at
    while starts := [
        o.start for o in outages if o.start < end and o.overlaps(end - SAVE_SECONDS, end, RECONNECT_SECONDS)
    ]:
        end = min(starts)
    return end - SAVE_SECONDS


@dataclass
class Account:
    name: str
    key: str = field(repr=False)
    # Each reply that a client had in full, and when.
    finished: list[tuple[float, KeyUsage]] = field(default_factory=list)
    # The usage that each broken request would have had at its end.
    broken: list[KeyUsage] = field(default_factory=list)
    # Replies that finished after this may have been lost with their gateway.
    certain_until: float = inf

    def bounds(self) -> tuple[KeyUsage, KeyUsage]:
        least = total(usage for at, usage in self.finished if at < self.certain_until)
        return least, total([*(usage for _, usage in self.finished), *self.broken])

    def problem(self, stored: KeyUsage) -> str | None:
        least, most = self.bounds()
        if all(low <= found <= high for low, found, high in zip(least, stored, most, strict=True)):
            return None
        expected = f"{least}" if least == most else f"between {least} and {most}"
        return f"the key {self.name} has {stored}, and should have {expected}"
