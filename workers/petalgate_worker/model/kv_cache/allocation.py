"""What one sequence holds in each pool, and at which positions it can be continued.

Full attention can continue anywhere. A window layer needs the pages of the window before that position, and a
recurrent layer a state at exactly that position. So a sequence keeps those for a few positions, its *snapshots*.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from petalgate_worker.model.kv_cache.spec import PAGE_TOKENS, CacheLayout
from petalgate_worker.model.rows import Row

# A chat template often ends a prompt with a few tokens that the next turn's prompt lacks.
PROMPT_END_MARGIN = 8
# A prompt gets a snapshot of its recurrent state this often.
SNAPSHOT_INTERVAL = 2048
# A sequence's snapshots. One of a window is far larger than one of a state.
MAX_SNAPSHOTS, MAX_WINDOW_SNAPSHOTS = 4, 2
# The most that --speculate allows.
_MAX_DRAFT_TOKENS = 15


class WindowPages(NamedTuple):
    """A row's page table for the window layers. It leaves out the sequence's `first` pages."""

    first: int
    pages: list[int]


class StateSlots(NamedTuple):
    """Where a row's recurrent state is updated in place, and by position, where copies of it go on the way."""

    slot: int
    saved: dict[int, int]


@dataclass(slots=True)
class Allocation:
    """A `KVCacheManager` owns it, and keeps the reference counts of what it holds."""

    layout: CacheLayout
    span: range
    arrived: float
    length: int = 0
    # The earliest position from which its next row may start, unless that is a snapshot.
    floor: int = 0
    # Its caller gave no `reserve`, and may rewind anywhere. So it keeps all its window pages, as if snapshots.
    keeps_all: bool = False
    # That of its last row.
    reserve: int = 0
    snapshots: list[int] = field(default_factory=list)
    # Once a step has been admitted, a change makes a new list. `PageArrays` relies on that.
    pages: list[int] = field(default_factory=list)
    # By the page's index in the sequence.
    window_pages: dict[int, int] = field(default_factory=dict)
    # By the number of tokens that the state has read.
    states: dict[int, int] = field(default_factory=dict)

    @property
    def units(self) -> tuple[Collection[int], Collection[int], Collection[int]]:
        """What it holds in each pool."""
        return self.pages, self.window_pages.values(), self.states.values()

    def nearest(self, position: int) -> int:
        """The last position up to this one from which a row can start."""
        if self._can_start(position):
            return position
        candidates = (*self.snapshots, *self.states, self.floor)
        return max((each for each in candidates if each < position and self._can_start(each)), default=0)

    def continued(self, row: Row) -> "Allocation":
        """The allocation after that row. It holds only the units that it shares with this one."""
        layout, start = self.layout, row.start
        # A row may be followed by one that rewinds over its draft tokens, which lie past `reserve`.
        floor = max(min(start, row.reserve or start), start - _MAX_DRAFT_TOKENS)
        after = Allocation(layout, self.span, row.arrived, start + row.length, floor, not row.reserve)
        whole = start // PAGE_TOKENS
        after.reserve, after.pages = row.reserve, self.pages[:whole]
        if layout.needs_snapshots:
            inherited = [position for position in self.snapshots if position <= start]
            after.snapshots = _thin_out([*inherited, *new_snapshots(row, layout)], layout)
            kept = after.kept_window_pages()
            after.window_pages = {i: page for i, page in self.window_pages.items() if i < whole and i in kept}
            kept = after.kept_states(row)
            after.states = {at: slot for at, slot in self.states.items() if at <= start and at in kept}
        return after

    def kept_window_pages(self) -> set[int]:
        # A prompt's first chunk takes as many as any later one will need.
        ahead = min(self.reserve, max(self.floor, self.layout.window) + self.layout.step_tokens)
        ranges = [self._window_before(0 if self.keeps_all else self.floor, max(self.length, ahead))]
        ranges += [self._window_before(at, min(at + PROMPT_END_MARGIN, self.length)) for at in self.snapshots]
        return set(itertools.chain.from_iterable(ranges))

    def kept_states(self, row: Row) -> set[int]:
        """Beside the snapshots and the row's end, each position from which a draft token was read."""
        if not self.layout.state_bytes:
            return set()
        first_draft = max(row.reserve or self.length, self.length - _MAX_DRAFT_TOKENS)
        return {*self.snapshots, *range(first_draft, self.length), self.length}

    def drop_snapshots(self) -> tuple[Collection[int], ...]:
        """Gives the units that it no longer holds."""
        dropped, self.snapshots, self.keeps_all = self.snapshots, [], False
        pages = self.window_pages.keys() - self.kept_window_pages()
        states = self.states.keys() & set(dropped) - {self.length}
        return (), [self.window_pages.pop(i) for i in pages], [self.states.pop(at) for at in states]

    def cut(self, length: int) -> tuple[Collection[int], ...]:
        """Ends it at a position from which a row can start. Gives the units that it no longer holds."""
        count = -(-length // PAGE_TOKENS)
        self.length, self.floor = length, min(self.floor, length)
        self.snapshots = [position for position in self.snapshots if position <= length]
        self.pages, pages = self.pages[:count], self.pages[count:]
        window_pages = [self.window_pages.pop(i) for i in list(self.window_pages) if i >= count]
        return pages, window_pages, [self.states.pop(at) for at in list(self.states) if at > length]

    def renumber(self, pages: dict[int, int], window_pages: dict[int, int], states: dict[int, int]) -> None:
        self.pages = [pages.get(page, page) for page in self.pages]
        self.window_pages = {i: window_pages.get(page, page) for i, page in self.window_pages.items()}
        self.states = {at: states.get(slot, slot) for at, slot in self.states.items()}

    def window_table(self, row: Row) -> WindowPages:
        indexes = self._window_before(row.start, self.length)
        return WindowPages(indexes.start, [self.window_pages[index] for index in indexes])

    def state_slots(self, row: Row) -> StateSlots:
        saved = {at: slot for at, slot in self.states.items() if row.start < at < self.length}
        return StateSlots(self.states[self.length], saved)

    def _can_start(self, position: int) -> bool:
        if position and self.layout.state_bytes and position not in self.states:
            return False
        return all(index in self.window_pages for index in self._window_before(position, position))

    def _window_before(self, start: int, end: int) -> range:
        """The indexes of the pages that the tokens from `start` to `end` see."""
        if not self.layout.window:
            return range(0)
        return range(max(start + 1 - self.layout.window, 0) // PAGE_TOKENS, -(-end // PAGE_TOKENS))


def new_snapshots(row: Row, layout: CacheLayout) -> list[int]:
    """The positions in a row of a prompt that are worth a snapshot."""
    prompt_end = row.reserve - PROMPT_END_MARGIN
    last = min(row.start + row.length, prompt_end)
    if last <= row.start:
        return []
    first = (row.start // SNAPSHOT_INTERVAL + 1) * SNAPSHOT_INTERVAL
    positions = set() if layout.window else set(range(first, last + 1, SNAPSHOT_INTERVAL))
    return sorted(positions | {prompt_end} if last == prompt_end else positions)


def _thin_out(positions: list[int], layout: CacheLayout) -> list[int]:
    """Drops the snapshots that save the fewest tokens over the one before. The last always stays."""
    while len(positions) > (MAX_WINDOW_SNAPSHOTS if layout.window else MAX_SNAPSHOTS):
        gaps = [after - before for before, after in itertools.pairwise([0, *positions[:-1]])]
        del positions[gaps.index(min(gaps))]
    return positions
