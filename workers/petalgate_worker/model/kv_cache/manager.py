"""Accounting for the KV cache: which pages each sequence holds. No tensors and no I/O."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from petalgate_worker.model.rows import Answer, Outcome, Row

PAGE_TOKENS = 16

# An owner is one worker's stream; sequence numbers mean nothing across owners.
_Key = tuple[int, int]


@dataclass(slots=True)
class _Entry:
    pages: list[int]
    length: int
    span: range
    arrived: float


@dataclass
class Admission:
    answers: list[Answer]
    # For each done row, by its place in the step.
    pages: dict[int, list[int]] = field(default_factory=dict)
    # (from, to). All are read before any is written, and all come before the step.
    copies: list[tuple[int, int]] = field(default_factory=list)


class KVCacheManager:
    def __init__(self, capacity_pages: int) -> None:
        self.capacity_pages = capacity_pages
        self._entries: dict[_Key, _Entry] = {}
        # Least recently used first.
        self._parked: dict[_Key, _Entry] = {}
        self._references: dict[int, int] = {}
        # Lowest first, so that the pages in use stay near the start and the store can shrink.
        self._free: list[int] = []
        self._next_page = 0
        # For the sequences of the step being admitted: how much of them holds data before it runs.
        self._settled: dict[_Key, int] = {}

    @property
    def used_pages(self) -> int:
        """Those of running sequences; the others can be had at once."""
        if not self._parked:
            return len(self._references)
        return len({page for entry in self._entries.values() for page in entry.pages})

    @property
    def extent_pages(self) -> int:
        return max(self._references, default=-1) + 1

    def active(self) -> Counter[int]:
        """The number of sequences of each owner."""
        return Counter(owner for owner, _ in self._entries)

    def admit(self, rows: Sequence[tuple[int, Row]], span: range) -> Admission:
        """Finds pages for the (owner, row) pairs of one step. A sequence has at most one row in it."""
        admission = Admission([Answer(Outcome.FULL, 0)] * len(rows))
        for index in sorted(range(len(rows)), key=lambda i: rows[i][1].arrived):
            owner, row = rows[index]
            answer = admission.answers[index] = self._admit(owner, row, span, admission.copies)
            if answer.outcome is Outcome.DONE:
                admission.pages[index] = self._entries[owner, row.sequence].pages
        self._settled.clear()
        return admission

    def release(self, owner: int, sequences: Iterable[int] | None = None) -> None:
        """Frees these sequences, or all of the owner's. Unknown ones are already free."""
        if sequences is None:
            sequences = [sequence for holder, sequence in (*self._entries, *self._parked) if holder == owner]
        for sequence in sequences:
            self._drop((owner, sequence))

    def park(self, owner: int, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            if entry := self._entries.pop((owner, sequence), None):
                self._parked[owner, sequence] = entry

    def _admit(self, owner: int, row: Row, span: range, copies: list[tuple[int, int]]) -> Answer:
        key = (owner, row.sequence)
        source_key = key if row.parent is None else (owner, row.parent)
        if source := self._parked.pop(source_key, None):
            (self._entries if source_key == key else self._parked)[source_key] = source
        source = source or self._entries.get(source_key)
        if source is None or source.span != span:
            source = _Entry([], 0, span, row.arrived)
        cached = self._settled.get(source_key, source.length)
        if row.start > cached:
            return Answer(Outcome.MISS, cached)

        whole, partial = divmod(row.start, PAGE_TOKENS)
        end = row.start + row.length
        wanted = -(-max(end, row.reserve) // PAGE_TOKENS)
        tail = source.pages[whole:wanted]
        in_place = source_key == key and all(self._references[page] == 1 for page in tail)
        if in_place and len(source.pages) == wanted:
            source.length = end
            self._settled[key] = row.start
            return Answer(Outcome.DONE, end)

        pages = source.pages[: wanted if in_place else whole]
        for page in pages:
            self._references[page] += 1
        self._drop(key)
        if not self._make_room(wanted - len(pages), row.arrived):
            self._unreference(pages)
            return Answer(Outcome.FULL, 0)
        pages += [self._allocate() for _ in range(wanted - len(pages))]
        if partial and not in_place:
            copies.append((tail[0], pages[whole]))
        self._entries[key] = _Entry(pages, end, span, row.arrived)
        self._settled[key] = row.start if in_place else whole * PAGE_TOKENS if source_key == key else 0
        return Answer(Outcome.DONE, end)

    def _make_room(self, pages: int, arrived: float) -> bool:
        """Drops parked sequences, then the latest arrivals of any owner, so that the oldest can always finish."""
        while self._parked and pages > self.capacity_pages - len(self._references):
            self._drop(next(iter(self._parked)))
        lacking = pages - (self.capacity_pages - len(self._references))
        if lacking <= 0:
            return True
        younger = [
            key
            for key, entry in self._entries.items()
            if entry.arrived > arrived and key not in self._settled
        ]
        younger.sort(key=lambda key: -self._entries[key].arrived)
        dropped: Counter[int] = Counter()
        for count, key in enumerate(younger, 1):
            for page in self._entries[key].pages:
                dropped[page] += 1
                lacking -= dropped[page] == self._references[page]
            if lacking <= 0:
                for victim in younger[:count]:
                    self._drop(victim)
                return True
        return False

    def _allocate(self) -> int:
        if self._free:
            page = heapq.heappop(self._free)
        else:
            page, self._next_page = self._next_page, self._next_page + 1
        self._references[page] = 1
        return page

    def _drop(self, key: _Key) -> None:
        if entry := self._entries.pop(key, None) or self._parked.pop(key, None):
            self._unreference(entry.pages)

    def _unreference(self, pages: list[int]) -> None:
        for page in pages:
            self._references[page] -= 1
            if not self._references[page]:
                del self._references[page]
                heapq.heappush(self._free, page)
