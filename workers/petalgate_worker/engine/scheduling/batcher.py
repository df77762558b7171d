"""Packs the next step of one route: decode rows first, then chunked prefill. No I/O."""

from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from petalgate_worker.engine.route import Hop, Route
from petalgate_worker.engine.scheduling.cost_model import StepCostModel
from petalgate_worker.engine.scheduling.prefix_cache import CacheEntry, PrefixCache
from petalgate_worker.model.rows import Row

# A prefill chunk may make a step this many times longer for the sequences that decode.
_PREFILL_SLOWDOWN = 2.9
_MIN_CHUNK_TOKENS = 16
# Such prompts are not chunked: that would delay their own first token by more than it spares the others.
_SHORT_PROMPT_TOKENS = 64
# A longer prefix is worth a snapshot, a wait or another try if it saves this many tokens.
_MIN_GAIN_TOKENS = 32
# After this many misses, a sequence tries no other parent.
_MAX_FORK_MISSES = 3


class ForkMiss(NamedTuple):
    """A node had no snapshot where a sequence was to fork `parent`."""

    parent: CacheEntry
    # The length of the prefix that the two share, and the position before it at which the node can fork.
    shared: int
    nearest: int
    # Since the sequence last ran a row.
    misses: int


@dataclass(eq=False)
class SequenceState:
    """The part of a sequence that scheduling needs."""

    tokens: list[int]
    # The prompt's length plus max_tokens.
    limit: int
    arrived: float
    # Only sequences with the same salt share cached prefixes.
    salt: str = ""
    # While the prompt's hidden states are wanted, for logprobs or an embedding: the first that is missing.
    next_prompt_output: int | None = field(default=None, init=False)
    # Speculative tokens, which are sent after the last sampled one.
    draft: list[int] = field(default_factory=list, init=False)
    # How much of the prompt was in the prefix cache when the sequence started.
    cached_tokens: int = field(default=0, init=False)
    # Hops on which its hidden states became NaN.
    excluded: set[Hop] = field(default_factory=set, init=False)
    started: bool = field(default=False, init=False)
    fork_miss: ForkMiss | None = field(default=None, init=False)
    # False once a rewind has missed, since a node had no room for the states of the draft tokens.
    speculates: bool = field(default=True, init=False)
    # Routes lost since its last token.
    route_failures: int = field(default=0, init=False)
    unroutable_since: float | None = field(default=None, init=False)

    @property
    def first_output(self) -> int:
        """The first position whose hidden state must come back from the route."""
        return len(self.tokens) - 1 if self.next_prompt_output is None else self.next_prompt_output

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.draft, self.route_failures = [], 0


S = TypeVar("S", bound=SequenceState)


@dataclass(eq=False)
class KVAllocation(Generic[S]):
    """A sequence's KV cache on one route. The nodes hold the pages; this tracks what was sent to them."""

    entry: CacheEntry
    sequence: S
    batcher: "RouteBatcher[S]"
    # False if the sequence has been preempted before.
    first: bool
    parent: CacheEntry | None = None
    # The number of tokens sent to the hops.
    sent: int = 0
    # The number of its rows in steps that are not complete.
    in_flight: int = 0
    # The last token has been sent, and its step is not complete.
    awaiting: bool = False
    # False once freed, which voids the results of the rows that are in flight.
    held: bool = True
    # Freed with sound KV, which can serve as a prefix.
    reusable: bool = False
    # The length of the prefix that it shares with a cached sequence, and where it wants a snapshot for the next one.
    shared: int = 0
    branch: int = 0
    # Its next row starts before the end of the last, whose draft was rejected.
    rewound: bool = False

    @property
    def unsent(self) -> int:
        return 0 if self.awaiting else len(self.sequence.tokens) - self.sent


@dataclass(frozen=True, eq=False)
class Step(Generic[S]):
    """One forward pass down a route. `allocations` goes with `rows`, and `token_ids` joins the rows' tokens."""

    route: Route
    cost_model: StepCostModel
    rows: list[Row] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    allocations: list[KVAllocation[S]] = field(default_factory=list)
    # By the index of a row that missed: the nearest position from which the hop could have run it.
    nearest: dict[int, int] = field(default_factory=dict)

    def sequence(self, index: int) -> S | None:
        """The sequence of a row, unless its allocation has been freed."""
        return self.allocations[index].sequence if self.allocations[index].held else None

    def end(self) -> None:
        self.allocations[0].batcher.in_flight -= 1
        for allocation in self.allocations:
            allocation.in_flight -= 1


class RouteBatcher(Generic[S]):
    """The running batch of one route, with its cost model. Only the scheduler calls it."""

    def __init__(self, route: Route, prefix_cache: PrefixCache) -> None:
        self.route = route
        # Oldest first.
        self.allocations: list[KVAllocation[S]] = []
        self.in_flight = 0
        self._rewinds = all(hop.rewinds for hop in route)
        self._prefix_cache = prefix_cache
        self._cost_model = StepCostModel()

    def pack(self, depth: int, max_tokens: int) -> Step[S] | None:
        """One of `depth` steps in flight. Decode goes first, so a long prompt delays it by a chunk at most."""
        budget = min(max_tokens, *(hop.max_step_tokens for hop in self.route))
        prefilling = [each for each in self.allocations if each.unsent > 1]
        # Micro-batches of equal size keep every hop of the pipeline busy.
        batch_size = -(-(len(self.allocations) - len(prefilling)) // depth)
        decoding = [each for each in self.allocations if each.unsent == 1][: min(batch_size, budget)]
        step: Step[S] = Step(self.route, self._cost_model)
        for index, allocation in enumerate(decoding, 1):
            # A row's draft must leave one token for each row that follows.
            self._add_row(step, allocation, budget - len(step.token_ids) - (len(decoding) - index))
        chunk = budget
        if batch_size:
            spare_seconds = (_PREFILL_SLOWDOWN - 1) * self._cost_model.seconds(batch_size)
            chunk = max(int(spare_seconds / self._cost_model.token_seconds), _MIN_CHUNK_TOKENS)
        for allocation in prefilling:
            long = len(allocation.sequence.tokens) > _SHORT_PROMPT_TOKENS
            room = min(budget, len(decoding) + chunk if long else budget) - len(step.token_ids)
            if room > 0 and (allocation.sent or self._fork_prefix(step, allocation)):
                self._add_row(step, allocation, room)
        if not step.rows:
            return None
        self.in_flight += 1
        return step

    def _fork_prefix(self, step: Step[S], allocation: KVAllocation[S]) -> bool:
        """Starts the allocation from the longest cached prefix. False if that is not yet on the hops."""
        sequence, cache = allocation.sequence, self._prefix_cache
        query = sequence.tokens, sequence.first_output, self.route, sequence.salt
        parent, length = cache.match(*query)
        if parent and parent.pending:
            longest, (parent, length) = length, cache.match(*query, skip_pending=True)
            if longest - length >= _MIN_GAIN_TOKENS:
                return False
        shared, miss = length, sequence.fork_miss
        # Each miss on one parent gives a lower position, and other parents get a few tries, so this ends.
        if miss and (
            parent is miss.parent
            or miss.misses >= _MAX_FORK_MISSES
            or length - miss.nearest < _MIN_GAIN_TOKENS
        ):
            shared, length = miss.shared, miss.nearest if miss.parent.route == self.route else 0
            parent = miss.parent if length else None
        if parent and any(row.start < length for row in step.rows if row.sequence == parent.id):
            return False
        same_side = not any(shared <= reset < len(sequence.tokens) for reset in cache.kv_reset_lengths)
        allocation.branch = shared if same_side and shared - length >= _MIN_GAIN_TOKENS else 0
        allocation.parent, allocation.shared, allocation.sent = parent, shared, length
        allocation.entry.pending = parent is not None
        if allocation.first:
            sequence.cached_tokens = length
        return True

    def _add_row(self, step: Step[S], allocation: KVAllocation[S], room: int) -> None:
        sequence, entry, start = allocation.sequence, allocation.entry, allocation.sent
        length = len(sequence.tokens)
        # A node takes a snapshot near the end of a prompt, so a shared prefix is first sent as a prompt of its own.
        reserve = allocation.branch if start < allocation.branch else length
        room = min(room, reserve - start) if reserve < length else room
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
        row = Row(entry.id, start, len(chunk), outputs, parent, reserve, sequence.arrived, sequence.limit)
        step.rows.append(row)
        step.token_ids.extend(chunk)
        step.allocations.append(allocation)
        # Hops that cannot fork get no entries in the prefix cache.
        if self._rewinds:
            self._prefix_cache.grow(entry, min(allocation.sent, length))
