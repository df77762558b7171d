"""Which token prefixes the nodes hold, and under which sequence. The nodes themselves know no token ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from petalgate_worker.engine.route import Route

_BLOCK_TOKENS = 16


@dataclass(eq=False)
class Holder:
    """A sequence on a route's nodes, running or finished, that another can fork."""

    id: int
    route: Route
    tokens: Sequence[int]
    salt: str = ""
    # How many of the tokens have been sent to the nodes.
    length: int = 0
    _keys: list[int] = field(default_factory=list)


class PrefixIndex:
    def __init__(self, max_parked_tokens: int, table_switch: int | None = None) -> None:
        self.table_switch = table_switch
        self._max_parked_tokens = max_parked_tokens
        self._holders: dict[int, dict[Holder, None]] = {}
        # Finished sequences by their route and last key, least recently used first.
        self._parked: dict[tuple[Route, int], Holder] = {}
        self._parked_tokens = 0

    def grow(self, holder: Holder, length: int) -> None:
        holder.length = length
        if self._max_parked_tokens:
            for key in _keys(holder.tokens, holder.salt, length, holder._keys):
                holder._keys.append(key)
                self._holders.setdefault(key, {})[holder] = None

    def match(
        self, tokens: Sequence[int], limit: int, route: Route | None = None, salt: str = ""
    ) -> tuple[Holder | None, int]:
        """The holder of the longest prefix, of `limit` tokens at most, and that prefix's length."""
        best, length = None, 0
        for key in _keys(tokens, salt, limit, []):
            holders = (h for h in reversed(self._holders.get(key, {})) if self._same_table(h.tokens, tokens))
            if (holder := next((h for h in holders if route is None or h.route == route), None)) is None:
                break
            best, length = holder, length + _BLOCK_TOKENS
        # Keys are only hashes.
        if best is None or best.salt != salt or best.tokens[:length] != tokens[:length]:
            return None, 0
        while length < min(limit, best.length) and best.tokens[length] == tokens[length]:
            length += 1
        if self._is_parked(best):
            self._parked[_end(best)] = self._parked.pop(_end(best))
        return best, length

    def park(self, holder: Holder) -> list[Holder]:
        """Keeps a finished sequence. Returns those that are now of no use, which may include this one."""
        if not holder._keys or holder.length > self._max_parked_tokens:
            self.forget(holder)
            return [holder]
        dropped = [earlier for key in holder._keys if (earlier := self._parked.get((holder.route, key)))]
        for earlier in dropped:
            self.forget(earlier)
        self._parked[_end(holder)] = holder
        self._parked_tokens += holder.length
        while self._parked_tokens > self._max_parked_tokens:
            dropped.append(next(iter(self._parked.values())))
            self.forget(dropped[-1])
        return dropped

    def forget(self, holder: Holder) -> bool:
        """Whether it was parked, and so is the caller's to release."""
        parked = self._is_parked(holder)
        if parked:
            del self._parked[_end(holder)]
            self._parked_tokens -= holder.length
        for key in holder._keys:
            del self._holders[key][holder]
            if not self._holders[key]:
                del self._holders[key]
        holder._keys = []
        return parked

    def _same_table(self, one: Sequence[int], other: Sequence[int]) -> bool:
        return not self.table_switch or (len(one) > self.table_switch) == (len(other) > self.table_switch)

    def _is_parked(self, holder: Holder) -> bool:
        return bool(holder._keys) and self._parked.get(_end(holder)) is holder


def _end(holder: Holder) -> tuple[Route, int]:
    return holder.route, holder._keys[-1]


def _keys(tokens: Sequence[int], salt: str, length: int, known: list[int]) -> Iterator[int]:
    """The keys of the whole blocks that follow the known ones. Each covers all the tokens before it."""
    key = known[-1] if known else hash(salt)
    for end in range((len(known) + 1) * _BLOCK_TOKENS, length + 1, _BLOCK_TOKENS):
        key = hash((key, *tokens[end - _BLOCK_TOKENS : end]))
        yield key
