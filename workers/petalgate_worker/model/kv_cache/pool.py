"""Reference counts for units of one size: pages, or slots for recurrent states."""

import heapq
from collections.abc import Collection


class UnitPool:
    """Hands out the lowest free number, so that the units in use stay near the start and the tensors can shrink."""

    def __init__(self, unit_bytes: int) -> None:
        self.unit_bytes = unit_bytes
        self.ref_counts: dict[int, int] = {}
        # The same without the references of evictable sequences.
        self.running_counts: dict[int, int] = {}
        self._free: list[int] = []
        self._extent = 0

    @property
    def extent(self) -> int:
        """How many units the tensors must have."""
        while self._extent and self._extent - 1 not in self.ref_counts:
            self._extent -= 1
        return self._extent

    def allocate(self) -> int:
        # With no freed unit, those in use are exactly the first ones.
        unit = heapq.heappop(self._free) if self._free else len(self.ref_counts)
        self.ref_counts[unit] = self.running_counts[unit] = 1
        self._extent = max(self._extent, unit + 1)
        return unit

    def retain(self, units: Collection[int]) -> None:
        self.count_running(units, 1)
        for unit in units:
            self.ref_counts[unit] += 1

    def release(self, units: Collection[int], *, running: bool = True) -> None:
        if running:
            self.count_running(units, -1)
        for unit in units:
            self.ref_counts[unit] -= 1
            if not self.ref_counts[unit]:
                del self.ref_counts[unit]
                heapq.heappush(self._free, unit)

    def count_running(self, units: Collection[int], change: int) -> None:
        counts = self.running_counts
        for unit in units:
            if count := counts.pop(unit, 0) + change:
                counts[unit] = count

    def compact(self) -> dict[int, int]:
        """Renumbers the highest units so that no free one lies below them. Gives the new number of each."""
        used = len(self.ref_counts)
        highest = [unit for unit in self.ref_counts if unit >= used]
        moves = dict(zip(highest, sorted(self._free), strict=False))
        for old, new in moves.items():
            self.ref_counts[new] = self.ref_counts.pop(old)
            if old in self.running_counts:
                self.running_counts[new] = self.running_counts.pop(old)
        self._free = []
        return moves
