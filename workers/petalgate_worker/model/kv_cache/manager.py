"""Accounting for the KV cache: which pages each sequence holds. No tensors and no I/O."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from petalgate_worker.model.rows import Answer, Outcome, Row

PAGE_TOKENS = 16

# An owner is one worker's stream; sequence ids mean nothing across owners.
_Key = tuple[int, int]


@dataclass(slots=True)
class _Allocation:
    pages: list[int]
    length: int
    span: range
    arrived: float


@dataclass
class Admission:
    """What `KVCacheManager.admit` decided for the rows of one step."""

    answers: list[Answer]
    # The page table of each admitted row, by the row's index in the step.
    pages: dict[int, list[int]] = field(default_factory=dict)
    # Copy-on-write, as (from, to). The runner reads all sources before it writes a target, and then runs the step.
    copies: list[tuple[int, int]] = field(default_factory=list)


class KVCacheManager:
    """Allocates the pages of a span's KV cache. Its `ModelRunner` calls it, on the compute thread.

    A fork shares its parent's pages by reference count. A finished sequence may stay as *evictable*, to be forked
    until its pages are needed.
    """

    def __init__(self, capacity_pages: int) -> None:
        self.capacity_pages = capacity_pages
        self._running: dict[_Key, _Allocation] = {}
        # Least recently used first.
        self._evictable: dict[_Key, _Allocation] = {}
        self._ref_counts: dict[int, int] = {}
        # Lowest first, so that the pages in use stay near the start and the tensors can shrink.
        self._free_pages: list[int] = []
        # For the sequences of the step being admitted: the tokens that a fork can read before that step has run.
        self._written_tokens: dict[_Key, int] = {}

    @property
    def used_pages(self) -> int:
        """The pages of running sequences. Those of evictable ones count as free."""
        if not self._evictable:
            return len(self._ref_counts)
        return len({page for entry in self._running.values() for page in entry.pages})

    @property
    def extent_pages(self) -> int:
        """How many pages the tensors must have."""
        return max(self._ref_counts, default=-1) + 1

    def active(self) -> Counter[int]:
        """The number of sequences of each owner."""
        return Counter(owner for owner, _ in self._running)

    def admit(self, rows: Sequence[tuple[int, Row]], span: range) -> Admission:
        """Finds pages for the (owner, row) pairs of one step. A sequence has at most one row in it."""
        admission = Admission([Answer(Outcome.FULL, 0)] * len(rows))
        for index in sorted(range(len(rows)), key=lambda i: rows[i][1].arrived):
            owner, row = rows[index]
            answer = admission.answers[index] = self._admit(owner, row, span, admission.copies)
            if answer.outcome is Outcome.DONE:
                admission.pages[index] = self._running[owner, row.sequence].pages
        self._written_tokens.clear()
        return admission

    def release(self, owner: int, sequences: Iterable[int] | None = None) -> None:
        """Frees these sequences, or all of the owner's. Unknown ones are already free."""
        if sequences is None:
            sequences = [key[1] for key in (*self._running, *self._evictable) if key[0] == owner]
        for sequence in sequences:
            self._free_sequence((owner, sequence))

    def mark_evictable(self, owner: int, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            if entry := self._running.pop((owner, sequence), None):
                self._evictable[owner, sequence] = entry

    def _admit(self, owner: int, row: Row, span: range, copies: list[tuple[int, int]]) -> Answer:
        key = (owner, row.sequence)
        source_key = key if row.parent is None else (owner, row.parent)
        # An evictable sequence runs again with a row of its own, and becomes the most recently used if forked.
        if source := self._evictable.pop(source_key, None):
            (self._running if source_key == key else self._evictable)[source_key] = source
        source = source or self._running.get(source_key)
        if source is None or source.span != span:
            source = _Allocation([], 0, span, row.arrived)
        cached = self._written_tokens.get(source_key, source.length)
        if row.start > cached:
            return Answer(Outcome.MISS, cached)

        whole, partial = divmod(row.start, PAGE_TOKENS)
        end = row.start + row.length
        wanted = -(-max(end, row.reserve) // PAGE_TOKENS)
        tail = source.pages[whole:wanted]
        in_place = source_key == key and all(self._ref_counts[page] == 1 for page in tail)
        if in_place and len(source.pages) == wanted:
            source.length = end
            self._written_tokens[key] = row.start
            return Answer(Outcome.DONE, end)

        pages = source.pages[: wanted if in_place else whole]
        for page in pages:
            self._ref_counts[page] += 1
        self._free_sequence(key)
        if not self._make_room(wanted - len(pages), row.arrived):
            self._unreference(pages)
            return Answer(Outcome.FULL, 0)
        pages += [self._allocate() for _ in range(wanted - len(pages))]
        if partial and not in_place:
            copies.append((tail[0], pages[whole]))
        self._running[key] = _Allocation(pages, end, span, row.arrived)
        # A later row of this step may fork the old tokens if they stay in place, only their whole pages after a
        # copy-on-write, and nothing of a new fork.
        self._written_tokens[key] = row.start if in_place else whole * PAGE_TOKENS if source_key == key else 0
        return Answer(Outcome.DONE, end)

    def _make_room(self, pages: int, arrived: float) -> bool:
        """Evicts finished sequences, then preempts later arrivals of any owner, so the oldest can always finish."""
        while self._evictable and pages > self.capacity_pages - len(self._ref_counts):
            self._free_sequence(next(iter(self._evictable)))
        needed = pages - (self.capacity_pages - len(self._ref_counts))
        if needed <= 0:
            return True
        later = [
            key
            for key, entry in self._running.items()
            if entry.arrived > arrived and key not in self._written_tokens
        ]
        later.sort(key=lambda key: -self._running[key].arrived)
        dropped: Counter[int] = Counter()
        for count, key in enumerate(later, 1):
            for page in self._running[key].pages:
                dropped[page] += 1
                needed -= dropped[page] == self._ref_counts[page]
            if needed <= 0:
                for victim in later[:count]:
                    self._free_sequence(victim)
                return True
        return False

    def _allocate(self) -> int:
        # With no freed page, the pages in use are exactly the first ones.
        page = heapq.heappop(self._free_pages) if self._free_pages else len(self._ref_counts)
        self._ref_counts[page] = 1
        return page

    def _free_sequence(self, key: _Key) -> None:
        if entry := self._running.pop(key, None) or self._evictable.pop(key, None):
            self._unreference(entry.pages)

    def _unreference(self, pages: list[int]) -> None:
        for page in pages:
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                del self._ref_counts[page]
                heapq.heappush(self._free_pages, page)
