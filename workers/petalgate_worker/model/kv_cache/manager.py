"""Accounting for the cache: which pages and states each sequence holds. No tensors and no I/O."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from petalgate_worker.model.kv_cache.allocation import Allocation, StateSlots, WindowPages, new_snapshots
from petalgate_worker.model.kv_cache.pool import UnitPool
from petalgate_worker.model.kv_cache.spec import PAGE_TOKENS, CacheLayout
from petalgate_worker.model.rows import Answer, Outcome, Row

__all__ = ["PAGE_TOKENS", "Admission", "KVCacheManager"]

# Free units between those in use may take this share of the budget, beyond it.
FRAGMENTATION = 0.1

# An owner is one worker's stream; sequence ids mean nothing across owners.
_Key = tuple[int, int]


@dataclass
class Admission:
    """What `KVCacheManager.admit` decided for the rows of one step."""

    answers: list[Answer]
    # The page table of each admitted row, by the row's index in the step.
    pages: dict[int, list[int]] = field(default_factory=dict)
    # Copy-on-write and compaction, as (from, to). All sources are read before a target is written, and the step run.
    copies: list[tuple[int, int]] = field(default_factory=list)
    # The same two, where the span has window layers or recurrent layers.
    window_pages: dict[int, WindowPages] = field(default_factory=dict)
    window_copies: list[tuple[int, int]] = field(default_factory=list)
    states: dict[int, StateSlots] = field(default_factory=dict)
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    # Whether the copies also move units of sequences that are not in the step.
    compacted: bool = False

    @property
    def copies_by_pool(self) -> tuple[list[tuple[int, int]], ...]:
        return self.copies, self.window_copies, self.state_copies


class KVCacheManager:
    """Allocates a span's cache, within `capacity` bytes. Its `SpanCache` calls it, on the compute thread.

    A fork shares its parent's units by reference count. A finished sequence may stay as *evictable*, to be forked
    until its units are needed. With the default layout a page takes one byte, so `capacity` counts pages.
    """

    def __init__(self, capacity: int, layout: CacheLayout | None = None) -> None:
        self.capacity = capacity
        self._layout = layout or CacheLayout()
        self._pools = [UnitPool(size) for size in self._layout.unit_bytes]
        self._running: dict[_Key, Allocation] = {}
        # Least recently used first.
        self._evictable: dict[_Key, Allocation] = {}
        # For the sequences of the step being admitted: the tokens that a fork can read before that step has run.
        self._written_tokens: dict[_Key, int] = {}

    @property
    def used_bytes(self) -> int:
        """What running sequences hold. That of evictable ones counts as free."""
        return sum(len(pool.running_counts) * pool.unit_bytes for pool in self._pools)

    @property
    def extents(self) -> list[int]:
        """How many units the tensors of each pool must have."""
        return [pool.extent for pool in self._pools]

    def active(self) -> Counter[int]:
        """The number of sequences of each owner."""
        return Counter(owner for owner, _ in self._running)

    def admit(self, rows: Sequence[tuple[int, Row]], span: range) -> Admission:
        """Finds room for the (owner, row) pairs of one step. A sequence has at most one row in it."""
        admission = Admission([Answer(Outcome.FULL, 0)] * len(rows))
        for index in sorted(range(len(rows)), key=lambda i: rows[i][1].arrived):
            admission.answers[index] = self._admit(*rows[index], span, admission)
        self._written_tokens.clear()
        if self._layout.needs_snapshots:
            self._compact(admission)
        for index, (owner, row) in enumerate(rows):
            if admission.answers[index].outcome is Outcome.DONE:
                entry = self._running[owner, row.sequence]
                admission.pages[index] = entry.pages
                if self._layout.window:
                    admission.window_pages[index] = entry.window_table(row)
                if self._layout.state_bytes:
                    admission.states[index] = entry.state_slots(row)
        return admission

    def release(self, owner: int, sequences: Iterable[int] | None = None) -> None:
        """Frees these sequences, or all of the owner's. Unknown ones are already free."""
        if sequences is None:
            sequences = [key[1] for key in (*self._running, *self._evictable) if key[0] == owner]
        for sequence in sequences:
            self._free_sequence((owner, sequence))

    def clear(self) -> None:
        for key in (*self._running, *self._evictable):
            self._free_sequence(key)

    def mark_evictable(self, owner: int, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            if entry := self._running.pop((owner, sequence), None):
                self._evictable[owner, sequence] = entry
                self._count_running(entry, -1)

    def shorten(self, owner: int, sequence: int, length: int) -> None:
        """Keeps of an evictable sequence only what a fork within this length can use."""
        if (entry := self._evictable.get((owner, sequence))) is None or length >= entry.length:
            return
        if kept := entry.nearest(length):
            self._release_units(entry.cut(kept), running=False)
        else:
            self._free_sequence((owner, sequence))

    def _compact(self, admission: Admission) -> None:
        """Closes the pools' gaps, if they take too much of the shared budget."""
        if sum(pool.extent * pool.unit_bytes for pool in self._pools) <= (1 + FRAGMENTATION) * self.capacity:
            return
        moves, admission.compacted = [pool.compact() for pool in self._pools], True
        for entry in (*self._running.values(), *self._evictable.values()):
            entry.renumber(*moves)
        for copies, moved in zip(admission.copies_by_pool, moves, strict=True):
            sources = {new: old for old, new in moved.items()}
            sources |= {moved.get(target, target): source for source, target in copies}
            copies[:] = [(source, target) for target, source in sources.items()]

    @property
    def _free_bytes(self) -> int:
        return self.capacity - sum(len(pool.ref_counts) * pool.unit_bytes for pool in self._pools)

    def _admit(self, owner: int, row: Row, span: range, admission: Admission) -> Answer:
        key = (owner, row.sequence)
        source_key = key if row.parent is None else (owner, row.parent)
        # An evictable sequence runs again with a row of its own, and becomes the most recently used if forked.
        if source := self._evictable.pop(source_key, None):
            (self._running if source_key == key else self._evictable)[source_key] = source
            if source_key == key:
                self._count_running(source, 1)
        source = source or self._running.get(source_key)
        if source is None or source.span != span:
            source = Allocation(self._layout, span, row.arrived)
        nearest = source.nearest(min(row.start, self._written_tokens.get(source_key, source.length)))
        if nearest < row.start:
            # A rewind has failed. No later row or fork may continue the tokens that its caller has taken back.
            if source_key == key and row.start < source.length:
                self._free_sequence(key)
                nearest = 0
            return Answer(Outcome.MISS, nearest)
        if source_key == key and self._extend(source, row):
            self._written_tokens[key] = row.start
        elif not self._reallocate(key, source, row, admission):
            return Answer(Outcome.FULL, 0)
        return Answer(Outcome.DONE, row.start + row.length)

    def _extend(self, entry: Allocation, row: Row) -> bool:
        """Most rows of decoding: they write to units that the sequence already holds alone, or to one free page."""
        end, whole = row.start + row.length, row.start // PAGE_TOKENS
        pages, window_pages, states = (pool.ref_counts for pool in self._pools)
        lacking = _page_count(row) - len(entry.pages)
        may_grow = (
            bool(entry.pages)
            and not self._layout.needs_snapshots
            and self._free_bytes >= self._layout.page_bytes
        )
        if not 0 <= lacking <= may_grow or any(pages[page] > 1 for page in entry.pages[whole:]):
            return False
        if lacking:
            entry.pages = [*entry.pages, self._pools[0].allocate()]
        if self._layout.needs_snapshots:
            plain = row.start == entry.length and row.reserve == end and not new_snapshots(row, self._layout)
            if not plain or whole != (end - 1) // PAGE_TOKENS or not row.start % PAGE_TOKENS:
                return False
            if self._layout.window and window_pages[entry.window_pages[whole]] > 1:
                return False
            if self._layout.state_bytes:
                if (
                    entry.states.keys() - entry.snapshots != {row.start}
                    or states[entry.states[row.start]] > 1
                ):
                    return False
                entry.states[end] = entry.states.pop(row.start)
        entry.length = end
        return True

    def _reallocate(self, key: _Key, source: Allocation, row: Row, admission: Admission) -> bool:
        """Gives the sequence a new allocation, which continues `source`. Without room, it is left with none."""
        own, (whole, partial) = self._running.get(key) is source, divmod(row.start, PAGE_TOKENS)
        entry = source.continued(row)
        for pool, units in zip(self._pools, entry.units, strict=True):
            pool.retain(units)
        # The row continues these three units. Each is taken over if no other sequence or snapshot holds it.
        page = source.pages[whole] if partial else None
        window_page = source.window_pages.get(whole) if partial else None
        state = source.states.get(row.start)
        taken = [
            own and unit is not None and pool.ref_counts[unit] == 1
            for pool, unit in zip(self._pools, (page, window_page, state), strict=True)
        ]
        for pool, unit, take in zip(self._pools, (page, window_page, state), taken, strict=True):
            pool.retain([unit] if take and unit is not None else [])
        if taken[0] and page is not None:
            entry.pages.append(page)
        if taken[1] and window_page is not None:
            entry.window_pages[whole] = window_page
        if taken[2] and state is not None:
            entry.states[entry.length] = state
        self._free_sequence(key)

        undrafted = row._replace(reserve=0)
        if not self._make_room(entry, row, undrafted):
            self._release_units(entry.units)
            return False
        # Without room for its draft's states, a sequence runs on and misses if the draft is rejected.
        drafted = self._layout.state_bytes and self._evict(entry, row, row)
        pages, window_pages, states = _lacking(entry, row, row if drafted else undrafted)
        entry.pages += [self._pools[0].allocate() for _ in pages]
        entry.window_pages.update({index: self._pools[1].allocate() for index in window_pages})
        entry.states.update({position: self._pools[2].allocate() for position in states})
        if page is not None and not taken[0]:
            admission.copies.append((page, entry.pages[whole]))
        if window_page is not None and not taken[1]:
            admission.window_copies.append((window_page, entry.window_pages[whole]))
        if state is not None and not taken[2]:
            admission.state_copies.append((state, entry.states[entry.length]))
        self._running[key] = entry
        # A later row of this step may fork the old tokens if they stay in place, only their whole pages after a
        # copy-on-write, and nothing of a new fork.
        in_place = taken[0] and (taken[1] or window_page is None)
        self._written_tokens[key] = 0 if not own else row.start if in_place else whole * PAGE_TOKENS
        return True

    def _make_room(self, entry: Allocation, row: Row, draft_row: Row) -> bool:
        """Evicts finished sequences, drops snapshots, then preempts later arrivals of any owner.

        So the oldest sequence can always finish.
        """
        if self._evict(entry, row, draft_row):
            return True
        idle = [key for key in self._running if key not in self._written_tokens]
        idle.sort(key=lambda key: -self._running[key].arrived)
        for holder in (*(self._running[key] for key in idle), entry):
            if (holder.snapshots or holder.keeps_all) and self._shortfall(entry, row, draft_row) > 0:
                self._release_units(holder.drop_snapshots())
        later = [key for key in idle if self._running[key].arrived > row.arrived]
        return self._preempt(later, self._shortfall(entry, row, draft_row))

    def _evict(self, entry: Allocation, row: Row, draft_row: Row) -> bool:
        """From the end of the least recently used sequence, since its start is of use without its end."""
        while (short := self._shortfall(entry, row, draft_row)) > 0 and self._evictable:
            key, oldest = next(iter(self._evictable.items()))
            page_bytes = self._layout.page_bytes
            kept = -(-oldest.length // PAGE_TOKENS) - -(-short // page_bytes) if page_bytes else 0
            # Where its pages are shared, another sequence has its start.
            if kept > 0 and self._pools[0].ref_counts[oldest.pages[kept - 1]] == 1:
                self.shorten(*key, kept * PAGE_TOKENS)
            else:
                self._free_sequence(key)
        return short <= 0

    def _shortfall(self, entry: Allocation, row: Row, draft_row: Row) -> int:
        lacking = zip(self._pools, _lacking(entry, row, draft_row), strict=True)
        return sum(pool.unit_bytes * len(units) for pool, units in lacking) - self._free_bytes

    def _preempt(self, candidates: list[_Key], needed_bytes: int) -> bool:
        """Frees the fewest of the first candidates that give this much, or none."""
        dropped: Counter[tuple[int, int]] = Counter()
        count = 0
        while needed_bytes > 0 and count < len(candidates):
            for i, (pool, units) in enumerate(
                zip(self._pools, self._running[candidates[count]].units, strict=True)
            ):
                for unit in units:
                    dropped[i, unit] += 1
                    needed_bytes -= pool.unit_bytes * (dropped[i, unit] == pool.ref_counts[unit])
            count += 1
        if needed_bytes > 0:
            return False
        for victim in candidates[:count]:
            self._free_sequence(victim)
        return True

    def _free_sequence(self, key: _Key) -> None:
        if entry := self._running.pop(key, None):
            self._release_units(entry.units)
        elif entry := self._evictable.pop(key, None):
            self._release_units(entry.units, running=False)

    def _release_units(self, units: Iterable[Collection[int]], *, running: bool = True) -> None:
        for pool, each in zip(self._pools, units, strict=True):
            pool.release(each, running=running)

    def _count_running(self, entry: Allocation, change: int) -> None:
        for pool, units in zip(self._pools, entry.units, strict=True):
            pool.count_running(units, change)


def _page_count(row: Row) -> int:
    return -(-max(row.start + row.length, row.reserve) // PAGE_TOKENS)


def _lacking(entry: Allocation, row: Row, draft_row: Row) -> tuple[range, list[int], list[int]]:
    """What a row still has to allocate: pages and window pages by their index, and states by their position."""
    whole = row.start // PAGE_TOKENS
    return (
        range(len(entry.pages), _page_count(row)),
        sorted(index for index in entry.kept_window_pages() - entry.window_pages.keys() if index >= whole),
        sorted(at for at in entry.kept_states(draft_row) - entry.states.keys() if at > row.start),
    )
