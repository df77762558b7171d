"""Prefix caching. The nodes hold the KV but know no token ids, so the worker keeps the index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from petalgate_worker.engine.route import Route

# A prefix is indexed by one hash for each page of this many tokens.
_PAGE_TOKENS = 16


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


class PrefixCache:
    """Finds entries by chained page hashes, and keeps finished ones up to a budget. The scheduler owns it."""

    def __init__(self, max_evictable_tokens: int, kv_reset_lengths: tuple[int, ...] = ()) -> None:
        self.kv_reset_lengths = kv_reset_lengths
        self._max_evictable_tokens = max_evictable_tokens
        self._entries: dict[int, dict[CacheEntry, None]] = {}
        # Finished sequences by their route and last hash, least recently used first.
        self._evictable: dict[tuple[Route, int], CacheEntry] = {}
        self._evictable_tokens = 0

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
            if not (entry := next((e for e in candidates if self._can_fork(e, len(tokens), route)), None)):
                break
            best, length = entry, length + _PAGE_TOKENS
        # Hashes can collide.
        if best is None or best.salt != salt or best.tokens[:length] != tokens[:length]:
            return None, 0
        while length < min(limit, best.length) and best.tokens[length] == tokens[length]:
            length += 1
        if self._is_evictable(best):
            self._evictable[_lru_key(best)] = self._evictable.pop(_lru_key(best))
        return best, length

    def mark_evictable(self, entry: CacheEntry) -> list[CacheEntry]:
        """Keeps a finished sequence. Returns the entries that this evicts, which may include itself."""
        if not entry._hashes or entry.length > self._max_evictable_tokens:
            self.remove(entry)
            return [entry]
        # The new entry contains these.
        evicted = [shorter for each in entry._hashes if (shorter := self._evictable.get((entry.route, each)))]
        for shorter in evicted:
            self.remove(shorter)
        self._evictable[_lru_key(entry)] = entry
        self._evictable_tokens += entry.length
        while self._evictable_tokens > self._max_evictable_tokens:
            evicted.append(next(iter(self._evictable.values())))
            self.remove(evicted[-1])
        return evicted

    def remove(self, entry: CacheEntry) -> bool:
        """Returns whether the entry was evictable, in which case the caller must release it on the hops."""
        if evictable := self._is_evictable(entry):
            del self._evictable[_lru_key(entry)]
            self._evictable_tokens -= entry.length
        for page_hash in entry._hashes:
            del self._entries[page_hash][entry]
            if not self._entries[page_hash]:
                del self._entries[page_hash]
        entry._hashes = []
        return evictable

    def _can_fork(self, entry: CacheEntry, length: int, route: Route | None) -> bool:
        same_side = all((len(entry.tokens) > reset) == (length > reset) for reset in self.kv_reset_lengths)
        return same_side and route in (None, entry.route)

    def _is_evictable(self, entry: CacheEntry) -> bool:
        return bool(entry._hashes) and self._evictable.get(_lru_key(entry)) is entry


def _lru_key(entry: CacheEntry) -> tuple[Route, int]:
    return entry.route, entry._hashes[-1]


def _page_hashes(tokens: Sequence[int], salt: str, length: int, known: list[int]) -> Iterator[int]:
    """The hashes of the whole pages that follow the known ones. Each covers all the tokens before it."""
    page_hash = known[-1] if known else hash(salt)
    for end in range((len(known) + 1) * _PAGE_TOKENS, length + 1, _PAGE_TOKENS):
        page_hash = hash((page_hash, *tokens[end - _PAGE_TOKENS : end]))
        yield page_hash
