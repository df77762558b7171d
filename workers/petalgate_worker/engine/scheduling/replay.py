"""Plans the replay of a lost span: which hops to replace, and which hops each position has yet to pass."""

from collections.abc import Collection
from typing import NamedTuple

from petalgate_worker.engine.hop_inputs import HopInputCache
from petalgate_worker.engine.route import Hop, Route, Router
from petalgate_worker.engine.scheduling.prefix_cache import CacheEntry


class PartialKV(NamedTuple):
    """What the other hops still hold of a sequence whose route has lost some. No row of it is in flight."""

    entry: CacheEntry
    # The hops before the lost ones hold this many positions, and those after them `entry.confirmed`.
    sent: int


class SpanReplay(NamedTuple):
    """Brings the new hops of a repaired route level with the others, which never compute a position twice.

    They could not: a recurrent state cannot be rewound, nor can a stock server's session.
    """

    route: Route
    new_hops: range
    # The positions that the hops after the new ones hold, and those that the hops before them hold.
    held_after: int
    held_before: int

    def hops_for(self, position: int) -> range:
        if position < self.held_after:
            return self.new_hops
        return range(self.new_hops.start if position < self.held_before else 0, len(self.route))

    def stop_of(self, position: int) -> int | None:
        """The next position that takes other hops than this one."""
        return next((stop for stop in (self.held_after, self.held_before) if position < stop), None)


def lost_hops(route: Route) -> range:
    """From the first to the last hop that is dead or draining."""
    lost = [index for index, hop in enumerate(route) if not hop.alive or hop.draining]
    return range(lost[0], lost[-1] + 1) if lost else range(0)


def can_replay(kv: PartialKV, inputs: HopInputCache) -> bool:
    route = kv.entry.route
    lost = lost_hops(route)
    if not kv.entry.confirmed or len(lost) in (0, len(route)):
        return False
    # The first hop's inputs are the embeddings of the token ids.
    return not lost.start or inputs.length(kv.entry.id, route[lost.start].span.start) >= kv.sent


def plan_replay(
    kv: PartialKV, router: Router, load: dict[Route, int], excluded: Collection[Hop]
) -> SpanReplay | None:
    """None while no healthy hops serve the lost blocks."""
    old, confirmed = kv.entry.route, kv.entry.confirmed
    lost = lost_hops(old)
    before, after = old[: lost.start], old[lost.stop :]
    blocks = range(old[lost.start].span.start, old[lost.stop - 1].span.stop)
    # A node knows one span of a sequence, so the hops that stay cannot take the lost blocks too.
    new = router.choose_span(blocks, len(kv.entry.tokens), load, (*excluded, *before, *after))
    if new is None:
        return None
    new_hops = range(len(before), len(before) + len(new))
    return SpanReplay((*before, *new, *after), new_hops, confirmed, kv.sent if before else confirmed)
