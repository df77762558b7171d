"""Packs the next step of one route: decode rows first, then chunked prefill, then drafts. No I/O."""

from typing import Generic

from petalgate_worker.engine.route import Route
from petalgate_worker.engine.scheduling.cost_model import StepCostModel
from petalgate_worker.engine.scheduling.prefill_budget import share_prefill
from petalgate_worker.engine.scheduling.prefix_cache import CacheEntry, PrefixCache, common_prefix
from petalgate_worker.engine.scheduling.state import KVAllocation, S, SequenceState, Step
from petalgate_worker.model.rows import Row

__all__ = ["KVAllocation", "RouteBatcher", "S", "SequenceState", "Step"]

# A prefill chunk may make a step this many times longer for the sequences that decode.
_PREFILL_SLOWDOWN = 2.9
_MIN_CHUNK_TOKENS = 16
# A longer prefix is worth a snapshot, a wait or another try if it saves this many tokens.
_MIN_GAIN_TOKENS = 32
# After this many misses, a sequence tries no other parent.
_MAX_FORK_MISSES = 3


class RouteBatcher(Generic[S]):
    """The running batch of one route, with its cost model. Only the scheduler calls it."""

    def __init__(self, route: Route, prefix_cache: PrefixCache, *, needs_snapshots: bool = False) -> None:
        self.route = route
        # By priority.
        self.allocations: list[KVAllocation[S]] = []
        self.in_flight = 0
        self._rewinds = all(hop.rewinds for hop in route)
        self.keeps_prefixes = self._rewinds and prefix_cache.enabled
        self._needs_snapshots = needs_snapshots
        self._prefix_cache = prefix_cache
        self._cost_model = StepCostModel()
        # The parts of the route that steps have taken, the latest last.
        self._turns: list[range] = []

    def pack(self, depth: int, max_tokens: int) -> Step[S] | None:
        """One of `depth` steps in flight. Rows that replay a span take turns with those of the whole route."""
        budget = min(max_tokens, *(hop.max_step_tokens for hop in self.route))
        staying = [each for each in self.allocations if not each.leaving]
        for allocation in staying:
            allocation.planned = allocation.planned or self._plan_start(allocation, staying)
        groups: dict[range, list[KVAllocation[S]]] = {}
        for allocation in staying:
            if allocation.planned:
                groups.setdefault(allocation.next_hops, []).append(allocation)
        for hops in sorted(groups, key=lambda each: self._turns.index(each) if each in self._turns else -1):
            step = self._pack(groups[hops], hops, depth, budget)
            if step.rows:
                self._turns = [*(each for each in self._turns if each != hops), hops]
                self.in_flight += 1
                return step
        return None

    def _pack(self, allocations: list[KVAllocation[S]], hops: range, depth: int, budget: int) -> Step[S]:
        """Decode goes first, so a long prompt delays it by a chunk at most."""
        remaining = {each: each.unsent for each in allocations if each.unsent > 1}
        for follower in self.allocations:
            if (leader := follower.leader) in remaining:
                remaining[leader] = min(remaining[leader], len(follower.sequence.tokens) - leader.sent)
        # Micro-batches of equal size keep every hop of the pipeline busy.
        batch_size = -(-(len(allocations) - len(remaining)) // depth)
        decoding = [each for each in allocations if each.unsent == 1][: min(batch_size, budget)]
        shares = {}
        if remaining:
            spare_seconds = (_PREFILL_SLOWDOWN - 1) * self._cost_model.seconds(max(batch_size, 1))
            chunk = max(int(spare_seconds / self._cost_model.token_seconds), _MIN_CHUNK_TOKENS)
            shares = share_prefill(remaining, budget - len(decoding), chunk, decoding=bool(batch_size))
        step: Step[S] = Step(
            self.route, self._cost_model, partial=hops if len(hops) < len(self.route) else None
        )
        for index, allocation in enumerate(decoding, 1):
            # A row's draft must leave room for the rows that follow.
            reserved = len(decoding) - index + sum(shares.values())
            self._add_row(step, allocation, budget - len(step.token_ids) - reserved)
        for allocation, share in shares.items():
            self._add_row(step, allocation, share)
        return step

    def _plan_start(self, allocation: KVAllocation[S], others: list[KVAllocation[S]]) -> bool:
        """Starts the allocation from the longest shared prefix. False while another is still computing that."""
        # A fork that misses would cost the whole route a prefill.
        if not self.keeps_prefixes or (allocation.replay and self._needs_snapshots):
            return True
        leader = allocation.leader
        if (
            leader
            and leader.held
            and not leader.leaving
            and _forkable(leader.entry, allocation) < allocation.shared
        ):
            return False
        sequence, cache = allocation.sequence, self._prefix_cache
        # The hops that hold the sequence already must get no row that forks.
        limit = allocation.replay.held_after - 1 if allocation.replay else sequence.first_output
        query = sequence.tokens, limit, self.route, sequence.salt
        allocation.leader, (parent, length) = None, cache.match(*query)
        if parent and parent.pending:
            longest, (parent, length) = length, cache.match(*query, skip_pending=True)
            if longest - length >= _MIN_GAIN_TOKENS:
                return False
        if parent and allocation.replay:
            length = min(length, _forkable(parent, allocation))
            parent = parent if length else None
        shared, miss = length, sequence.fork_miss
        # Each miss on one parent gives a lower position, and other parents get a few tries, so this ends.
        if miss and (
            parent is miss.parent
            or miss.misses >= _MAX_FORK_MISSES
            or length - miss.nearest < _MIN_GAIN_TOKENS
        ):
            shared, length = miss.shared, miss.nearest if miss.parent.route == self.route else 0
            parent = miss.parent if length else None
        if self._follow_leader(allocation, others, length, limit):
            return False
        same_side = not any(shared <= reset < len(sequence.tokens) for reset in cache.kv_reset_lengths)
        allocation.branch = shared if same_side and shared - length >= _MIN_GAIN_TOKENS else 0
        allocation.parent, allocation.shared = parent, shared
        allocation.sent = allocation.cached = length
        allocation.entry.pending = parent is not None
        if allocation.first:
            sequence.cached_tokens = length
        return True

    def _follow_leader(
        self, allocation: KVAllocation[S], others: list[KVAllocation[S]], cached: int, limit: int
    ) -> bool:
        """Looks for a prompt that is about to compute more of this one than is cached."""
        sequence, longest = allocation.sequence, cached + _MIN_CHUNK_TOKENS - 1
        for other in others:
            progress = _forkable(other.entry, allocation)
            if (
                not other.planned
                or other.sequence.salt != sequence.salt
                or progress >= len(other.sequence.tokens) - 1
            ):
                continue
            shared = min(
                common_prefix(sequence.tokens, other.sequence.tokens), limit, len(other.sequence.tokens) - 1
            )
            if shared > max(longest, progress) and self._prefix_cache.can_fork(
                other.entry, len(sequence.tokens)
            ):
                allocation.leader, allocation.shared, longest = other, shared, shared
        if (leader := allocation.leader) and self._needs_snapshots:
            leader.branches.add(longest)
        return leader is not None

    def _add_row(self, step: Step[S], allocation: KVAllocation[S], room: int) -> None:
        sequence, entry, start = allocation.sequence, allocation.entry, allocation.sent
        length = reserve = len(sequence.tokens)
        # A node takes a snapshot near the end of a prompt, so a shared prefix is first sent as a prompt of its own.
        for branch in (allocation.branch, *(each for each in allocation.branches if each < length - 1)):
            if start < branch < reserve:
                reserve, room = branch, min(room, branch - start)
        if allocation.replay and (stop := allocation.replay.stop_of(start)):
            room = min(room, stop - start)
        for reset_length in self._prefix_cache.kv_reset_lengths:
            if length <= reset_length:
                # A draft token past it would invalidate the row's KV.
                room = min(room, reset_length - start)
        chunk = (sequence.tokens[start : start + room] + (sequence.draft if self._rewinds else []))[:room]
        sequence.draft = chunk[length - start :]
        parent = allocation.parent.id if allocation.parent and not entry.length else None
        allocation.sent += len(chunk)
        allocation.in_flight += 1
        allocation.awaiting = allocation.sent >= length
        outputs = max(allocation.sent - max(start, sequence.first_output), 0)
        row = Row(entry.id, start, len(chunk), outputs, parent, reserve, sequence.priority, sequence.limit)
        step.rows.append(row)
        step.token_ids.extend(chunk)
        step.allocations.append(allocation)
        # Hops that cannot fork get no entries in the prefix cache.
        if self._rewinds:
            self._prefix_cache.grow(entry, min(allocation.sent, length))


def _forkable(parent: CacheEntry, allocation: KVAllocation[S]) -> int:
    # A row that replays a span may overtake the parent's rows, which have more hops before them.
    return parent.confirmed if allocation.replay else parent.length
