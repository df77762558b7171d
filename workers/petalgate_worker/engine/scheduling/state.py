"""The scheduler's configuration, and what it and its batchers keep of each sequence and each step."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from petalgate_worker.engine.route import Hop, Route
from petalgate_worker.engine.scheduling.cost_model import StepCostModel
from petalgate_worker.engine.scheduling.prefix_cache import CacheEntry
from petalgate_worker.engine.scheduling.replay import PartialKV, SpanReplay
from petalgate_worker.model.rows import Row


@dataclass(frozen=True)
class SchedulerConfig:
    max_active: int
    max_step_tokens: int
    # For each route. None: one per hop.
    steps_in_flight: int | None
    recovery_seconds: float
    prefix_cache_tokens: int = 0
    # See `Architecture.kv_reset_lengths`.
    kv_reset_lengths: tuple[int, ...] = ()
    # See `CacheLayout.needs_snapshots`.
    needs_snapshots: bool = field(default=False, kw_only=True)
    # For the `HopInputCache`. With none, a lost hop costs a prefill on all of them.
    replay_bytes: int = field(default=0, kw_only=True)


class _Batch(Protocol):
    """What an allocation sees of its `RouteBatcher`."""

    route: Route
    allocations: list[Any]
    in_flight: int
    keeps_prefixes: bool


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
    # How often it has had to leave a route.
    reroutes: int = field(default=0, init=False)
    unroutable_since: float | None = field(default=None, init=False)
    # Equal for the sequences of one request.
    request_key: Hashable = field(default_factory=object, init=False)
    # Nodes preempt later ones for it. It is its arrival, or if it had to wait, about the time when its turn came.
    priority: float = field(default=0.0, init=False)
    # Whether `priority` is set, and whether it has waited before that.
    ranked: bool = field(default=False, init=False)
    waited: bool = field(default=False, init=False)
    # It waits because it gave its place to a sequence that was below its share.
    displaced: bool = field(default=False, init=False)
    # After a node has refused a row of it: when to try again, and whether that node was full.
    retry_at: float = field(default=0.0, init=False)
    found_full: bool = field(default=False, init=False)
    # While it waits: its tokens that no running sequence has, and until when that figure is used.
    new_tokens: tuple[int, float] = field(default=(0, -1.0), init=False)
    partial_kv: PartialKV | None = field(default=None, init=False)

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
    batcher: _Batch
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
    # Whether it has chosen where to start, and that position.
    planned: bool = field(default=False, init=False)
    cached: int = field(default=0, init=False)
    # It waits for this one to compute the `shared` tokens. That one takes a snapshot at each of its `branches`.
    leader: "KVAllocation[S] | None" = field(default=None, init=False)
    branches: set[int] = field(default_factory=set, init=False)
    # Its route is ending, or it is about to be displaced, so it gets no more rows.
    leaving: bool = field(default=False, init=False)
    replay: SpanReplay | None = field(default=None, init=False)

    @property
    def replaying(self) -> bool:
        """Whether its hops may hold different lengths of it."""
        return self.replay is not None and self.entry.confirmed < self.replay.held_before

    @property
    def next_hops(self) -> range:
        """The indexes of the hops that its next row takes."""
        return self.replay.hops_for(self.sent) if self.replay else range(len(self.batcher.route))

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
    # In the replay of a span: the indexes of the only hops that it takes.
    partial: range | None = None

    @property
    def hops(self) -> Route:
        return self.route[self.partial.start : self.partial.stop] if self.partial else self.route

    def sequence(self, index: int) -> S | None:
        """The sequence of a row, unless its allocation has been freed."""
        return self.allocations[index].sequence if self.allocations[index].held else None

    def end(self) -> None:
        self.allocations[0].batcher.in_flight -= 1
        for allocation in self.allocations:
            allocation.in_flight -= 1
