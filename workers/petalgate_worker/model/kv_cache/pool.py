"""Reference counts for units of one size: pages, or slots for recurrent states."""

import heapq
from collections.abc import Iterable


class UnitPool:
    """Hands out the lowest free number, so that the units in use stay near the start and the tensors can shrink."""

    def __init__(self, unit_bytes: int) -> None:
        self.unit_bytes = unit_bytes
        self.ref_counts: dict[int, int] = {}
        self._free: list[int] = []

    @property
    def extent(self) -> int:
        """How many units the tensors must have."""
        return max(self.ref_counts, default=-1) + 1

    def allocate(self) -> int:
        # With no freed unit, those in use are exactly the first ones.
        unit = heapq.heappop(self._free) if self._free else len(self.ref_counts)
        self.ref_counts[unit] = 1
        return unit

    def retain(self, units: Iterable[int]) -> None:
        for unit in units:
            self.ref_counts[unit] += 1

    def release(self, units: Iterable[int]) -> None:
        for unit in units:
            self.ref_counts[unit] -= 1
            if not self.ref_counts[unit]:
                del self.ref_counts[unit]
                heapq.heappush(self._free, unit)

    def compact(self) -> dict[int, int]:
        """Renumbers the highest units so that no free one lies below them. Gives the new number of each."""
        used = len(self.ref_counts)
        highest = [unit for unit in self.ref_counts if unit >= used]
        moves = dict(zip(highest, sorted(self._free), strict=False))
        for old, new in moves.items():
            self.ref_counts[new] = self.ref_counts.pop(old)
        self._free = []
        return moves
