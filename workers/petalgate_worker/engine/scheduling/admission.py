"""The rules of admission: the order of the waiting sequences, who gives up a place, and where there is KV room."""

import bisect
import itertools
import math
import random
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from typing import Generic

from petalgate_worker.engine.route import Hop, PagedHop, Route, is_healthy
from petalgate_worker.engine.scheduling.prefix_cache import PrefixCache, common_prefix
from petalgate_worker.engine.scheduling.state import KVAllocation, S, SequenceState

# A cached prefix of this many tokens makes up for one more sequence on its route.
_PREFIX_TOKENS_PER_SEQUENCE = 128

# Comparing long prompts takes a millisecond each, so the result is used for one to two times this.
_RECOUNT_SECONDS = 2

_Text = tuple[str, list[int]]


class FairShares(Generic[S]):
    """Shares a worker's places evenly among salts, of which each API key has one.

    Within a salt, requests go by arrival, but one that holds over half the places yields to the others.
    It follows the scheduler's running sequences.
    """

    def __init__(self, max_active: int) -> None:
        self._half = max(max_active // 2, 1)
        self._salts = Counter[str]()
        self._requests = Counter[Hashable]()
        self._last_priority = -math.inf

    def count(self, sequence: S, change: int) -> None:
        self._salts += Counter({sequence.salt: change})
        self._requests += Counter({sequence.request_key: change})

    def in_order(self, waiting: Iterable[S]) -> list[S]:
        """Takes them by arrival. Those that lost their place to a fault come first."""
        salts, requests = self._salts.copy(), self._requests.copy()

        def is_over_half(sequence: S) -> bool:
            requests[sequence.request_key] += 1
            return requests[sequence.request_key] > self._half

        def rank(sequence: S) -> int:
            salts[sequence.salt] += 1
            return 0 if sequence.started and not sequence.displaced else salts[sequence.salt]

        return sorted(sorted(waiting, key=is_over_half), key=rank)

    def give_priority(self, sequence: S) -> None:
        if not sequence.ranked:
            earliest = math.nextafter(self._last_priority, math.inf) if sequence.waited else -math.inf
            sequence.priority, sequence.ranked = max(sequence.arrived, earliest), True
            self._last_priority = max(self._last_priority, sequence.priority)

    def victim_for(self, sequence: S, running: Collection[KVAllocation[S]]) -> KVAllocation[S] | None:
        """A sequence that is above its share, while this one is below. Its KV stays as a cached prefix."""
        salt, most = max(self._salts.items(), key=lambda item: item[1])
        if most >= self._salts[sequence.salt] + 2:
            above = [each for each in running if each.sequence.salt == salt]
        elif not self._requests[sequence.request_key] and max(self._requests.values()) > self._half:
            own = (each for each in running if each.sequence.salt == sequence.salt)
            above = [each for each in own if self._requests[each.sequence.request_key] > self._half]
        else:
            return None
        cheap = (
            each for each in above if each.batcher.keeps_prefixes and not each.leaving and not each.replaying
        )
        return max(cheap, key=lambda each: each.sequence.priority, default=None)


class KVBudget(Generic[S]):
    """Counts the KV tokens of the running sequences, as they are when it is first asked about a hop.

    It leaves out what it cannot know, such as other workers' sequences, so a node may still answer FULL.
    """

    def __init__(self, running: Collection[KVAllocation[S]]) -> None:
        self._running = running
        # By hop and number of sequences: their sorted texts, and the tokens of those with each prefix counted once.
        self._distinct: dict[tuple[Hop | None, int], tuple[list[_Text], int]] = {}
        self._capacities: dict[Hop, int | None] = {}

    def fits(self, sequence: SequenceState, route: Route) -> bool:
        """Beside the sequences that outrank it. A node preempts the others for it, so none of those starves it."""
        ahead = [
            each
            for each in self._running
            if not sequence.ranked or each.sequence.priority < sequence.priority
        ]
        for hop in route:
            if hop not in self._capacities:
                self._capacities[hop] = hop.capacity_tokens if isinstance(hop, PagedHop) else None
            others = [each for each in ahead if hop in each.batcher.route]
            if (capacity := self._capacities[hop]) is None or not others:
                continue
            if sum(len(each.sequence.tokens) for each in others) + len(sequence.tokens) <= capacity:
                continue
            if not others[0].batcher.keeps_prefixes or sum(self._count(sequence, hop, others)) > capacity:
                return False
        return True

    def new_tokens(self, sequence: SequenceState, now: float) -> int:
        """About how much KV room the sequence needs, on any route."""
        if now > sequence.new_tokens[1]:
            _, tokens = self._count(
                sequence, None, [each for each in self._running if each.batcher.keeps_prefixes]
            )
            sequence.new_tokens = tokens, now + _RECOUNT_SECONDS * random.uniform(1, 2)
        return sequence.new_tokens[0]

    def _count(
        self, sequence: SequenceState, hop: Hop | None, others: list[KVAllocation[S]]
    ) -> tuple[int, int]:
        """The tokens that the others hold, and those that the sequence adds."""
        if (hop, len(others)) not in self._distinct:
            texts = sorted((each.sequence.salt, each.sequence.tokens) for each in others)
            repeated = sum(itertools.starmap(_shared, itertools.pairwise(texts)))
            self._distinct[hop, len(others)] = texts, sum(len(tokens) for _, tokens in texts) - repeated
        texts, used = self._distinct[hop, len(others)]
        index = bisect.bisect(texts, text := (sequence.salt, sequence.tokens))
        shared = max((_shared(text, each) for each in texts[max(index - 1, 0) : index + 1]), default=0)
        return used, len(sequence.tokens) - shared

    def forget(self) -> None:
        """For when a sequence has begun or ceased to run."""
        self._distinct.clear()


def prefer_cached(
    sequence: S, route: Route, load: dict[Route, int], cache: PrefixCache, running: Iterable[KVAllocation[S]]
) -> Route:
    """The route that has or is computing the sequence's prefix instead of `route`, if that is worth its load."""
    if sequence.started and not sequence.displaced:
        return route
    tokens = sequence.tokens
    entry, length = cache.match(tokens, len(tokens) - 1, salt=sequence.salt)
    for other in running:
        prefilling = (
            other.batcher.keeps_prefixes and other.unsent > 1 and other.sequence.salt == sequence.salt
        )
        if prefilling and (shared := common_prefix(tokens, other.sequence.tokens)) > length:
            entry, length = other.entry, shared
    if entry is None or not is_healthy(entry.route) or not sequence.excluded.isdisjoint(entry.route):
        return route
    busier_by = load.get(entry.route, 0) - load.get(route, 0)
    return entry.route if busier_by < length // _PREFIX_TOKENS_PER_SEQUENCE else route


def _shared(first: _Text, second: _Text) -> int:
    return common_prefix(first[1], second[1]) if first[0] == second[0] else 0
