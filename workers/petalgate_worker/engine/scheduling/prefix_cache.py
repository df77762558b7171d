"""Prefix caching. The nodes hold the KV but know no token ids, so the worker keeps the index."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from petalgate_worker.engine.route import Route

# A prefix is indexed by one hash for each page of this many tokens.
_PAGE_TOKENS = 16
# To make room for another, an entry is shortened if this much of it can stay.
_MIN_KEPT_TOKENS = 128
_COMPARED_TOKENS = 256


@dataclass(eq=False)
class CacheEntry:
    """A sequence on a route's nodes, running or finished, that another can fork."""

    id: int
    route: Route
    tokens: Sequence[int]
    salt: str = ""
    # How many of the tokens have been sent to the nodes.
    length: int = 0
    _hashes: list[int] = field(default_factory=list)
    # Its first row forks another entry and is in flight, so it may yet miss.
    pending: bool = field(default=False, init=False)
    # How many of the tokens have passed every hop.
    confirmed: int = field(default=0, init=False)
    # Orders the finished entries by when the nodes last used them.
    _used: int = field(default=0, init=False)


class PrefixCache:
    """Finds entries by chained page hashes, and keeps finished ones up to a budget. The scheduler owns it."""

    def __init__(self, max_evictable_tokens: int, kv_reset_lengths: tuple[int, ...] = ()) -> None:
        self.kv_reset_lengths = kv_reset_lengths
        self._max_evictable_tokens = max_evictable_tokens
        self._entries: dict[int, dict[CacheEntry, None]] = {}
        # Finished sequences by their route and last hash, least recently used first.
        self._evictable = OrderedDict[tuple[Route, int], CacheEntry]()
        self._evictable_tokens = 0
        self._routes = Counter[Route]()
        self._uses = itertools.count(1)
        # Entries that were cut to fit the budget, of which the caller must tell the hops.
        self.shortened: set[CacheEntry] = set()

    @property
    def enabled(self) -> bool:
        return bool(self._max_evictable_tokens)

    @property
    def routes(self) -> list[Route]:
        """Those with finished sequences."""
        return list(self._routes)

    def grow(self, entry: CacheEntry, length: int) -> None:
        entry.length = length
        if self._max_evictable_tokens:
            for page_hash in _page_hashes(entry.tokens, entry.salt, length, entry._hashes):
                entry._hashes.append(page_hash)
                self._entries.setdefault(page_hash, {})[entry] = None

    def match(
        self,
        tokens: Sequence[int],
        limit: int,
        route: Route | None = None,
        salt: str = "",
        *,
        skip_pending: bool = False,
    ) -> tuple[CacheEntry | None, int]:
        """The entry with the longest prefix, of `limit` tokens at most, and that prefix's length."""
        best, length = None, 0
        for page_hash in _page_hashes(tokens, salt, limit, []):
            newest_first = reversed(self._entries.get(page_hash, {}))
            candidates = (each for each in newest_first if not (skip_pending and each.pending))
            if not (entry := next((e for e in candidates if self.can_fork(e, len(tokens), route)), None)):
                break
            best, length = entry, length + _PAGE_TOKENS
        # Hashes can collide.
        if best is None or best.salt != salt or best.tokens[:length] != tokens[:length]:
            return None, 0
        while length < min(limit, best.length) and best.tokens[length] == tokens[length]:
            length += 1
        if self._is_evictable(best):
            self._evictable.move_to_end(_lru_key(best))
        return best, length

    def mark_evictable(self, entry: CacheEntry) -> list[CacheEntry]:
        """Keeps a finished sequence, or its start. Returns the entries that this evicts, which may include itself."""
        if entry.length > self._max_evictable_tokens:
            self._cut(entry, self._max_evictable_tokens)
            self.shortened.add(entry)
        if not entry._hashes:
            self.remove(entry)
            return [entry]
        # The new entry contains these.
        evicted = [shorter for each in entry._hashes if (shorter := self._evictable.get((entry.route, each)))]
        for shorter in evicted:
            self.remove(shorter)
        self._add_evictable(entry)
        self.touch(entry)
        while (excess := self._evictable_tokens - self._max_evictable_tokens) > 0:
            oldest = next(iter(self._evictable.values()))
            kept = oldest.length - excess
            if self.shorten(oldest, kept if kept >= _MIN_KEPT_TOKENS else 0):
                self.shortened.add(oldest)
            else:
                evicted.append(oldest)
        return evicted

    def touch(self, entry: CacheEntry) -> None:
        entry._used = next(self._uses)

    def shorten(self, entry: CacheEntry, length: int) -> bool:
        """Keeps only a finished entry's start, as the next to be evicted. False if that leaves nothing of use."""
        self._remove_evictable(entry)
        self._cut(entry, length)
        if not entry._hashes or _lru_key(entry) in self._evictable:
            self.remove(entry)
            return False
        self._add_evictable(entry)
        self._evictable.move_to_end(_lru_key(entry), last=False)
        return True

    def note_miss(self, entry: CacheEntry, held: int) -> list[CacheEntry]:
        """A node holds only this much of the entry. Returns those that the caller must now release on the hops."""
        if not self._is_evictable(entry):
            self.remove(entry)
            return []
        # It evicts the least recently used first, and each of those would cost another miss.
        gone = [
            each
            for each in self._evictable.values()
            if each.route == entry.route and each._used < entry._used
        ]
        for each in gone:
            self.remove(each)
        return gone if self.shorten(entry, min(held, entry.length - 1)) else [*gone, entry]

    def remove_route(self, route: Route) -> list[CacheEntry]:
        """Returns its finished entries, which the caller must release on the hops."""
        gone = [entry for entry in self._evictable.values() if entry.route == route]
        for entry in gone:
            self.remove(entry)
        return gone

    def remove(self, entry: CacheEntry) -> bool:
        """Returns whether the entry was evictable, in which case the caller must release it on the hops."""
        if evictable := self._is_evictable(entry):
            self._remove_evictable(entry)
        self._unindex(entry, 0)
        self.shortened.discard(entry)
        return evictable

    def can_fork(self, entry: CacheEntry, length: int, route: Route | None = None) -> bool:
        same_side = all((len(entry.tokens) > reset) == (length > reset) for reset in self.kv_reset_lengths)
        return same_side and route in (None, entry.route)

    def _add_evictable(self, entry: CacheEntry) -> None:
        self._evictable[_lru_key(entry)] = entry
        self._evictable_tokens += entry.length
        self._routes[entry.route] += 1

    def _remove_evictable(self, entry: CacheEntry) -> None:
        del self._evictable[_lru_key(entry)]
        self._evictable_tokens -= entry.length
        self._routes -= Counter([entry.route])

    def _cut(self, entry: CacheEntry, length: int) -> None:
        entry.length = length
        self._unindex(entry, length // _PAGE_TOKENS)

    def _unindex(self, entry: CacheEntry, kept_pages: int) -> None:
        for page_hash in entry._hashes[kept_pages:]:
            del self._entries[page_hash][entry]
            if not self._entries[page_hash]:
                del self._entries[page_hash]
        del entry._hashes[kept_pages:]

    def _is_evictable(self, entry: CacheEntry) -> bool:
        return bool(entry._hashes) and self._evictable.get(_lru_key(entry)) is entry


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    limit, length = min(len(first), len(second)), 0
    while (
        length < limit
        and first[length : length + _COMPARED_TOKENS] == second[length : length + _COMPARED_TOKENS]
    ):
        length += _COMPARED_TOKENS
    while length < limit and first[length] == second[length]:
        length += 1
    return min(length, limit)


def _lru_key(entry: CacheEntry) -> tuple[Route, int]:
    return entry.route, entry._hashes[-1]


def _page_hashes(tokens: Sequence[int], salt: str, length: int, known: list[int]) -> Iterator[int]:
    """The hashes of the whole pages that follow the known ones. Each covers all the tokens before it."""
    page_hash = known[-1] if known else hash(salt)
    for end in range((len(known) + 1) * _PAGE_TOKENS, length + 1, _PAGE_TOKENS):
        page_hash = hash((page_hash, *tokens[end - _PAGE_TOKENS : end]))
        yield page_hash
