"""One route's batch, and which of its sequences' tokens go into the next step. No I/O."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from petalgate_worker.engine.pace import Pace
from petalgate_worker.engine.prefixes import Holder, PrefixIndex
from petalgate_worker.engine.route import Hop, Route
from petalgate_worker.model.rows import Row

# A long prompt's chunk may make a step this many times longer for those that decode.
_PREFILL_SLOWDOWN = 2.9
_MIN_CHUNK_TOKENS = 16
# Such prompts go whole: cutting them would delay their own first token by more than it spares the others.
_SHORT_PROMPT_TOKENS = 64


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    # The most tokens that it can come to hold.
    limit: int
    arrived: float
    # It shares cached prefixes only with sequences of the same salt.
    salt: str = ""
    # Set while the states of the prompt are wanted too: the first position that has not been read.
    unread: int | None = field(default=None, init=False)
    # Guessed tokens, which go out behind the last real one.
    draft: list[int] = field(default_factory=list, init=False)
    # How much of the prompt its first seat found cached.
    cached: int = field(default=0, init=False)
    # Hops on which it comes to NaN.
    shunned: set[Hop] = field(default_factory=set, init=False)
    seated_before: bool = field(default=False, init=False)
    # Routes lost since its last token.
    losses: int = field(default=0, init=False)
    stranded_at: float | None = field(default=None, init=False)

    @property
    def first_wanted(self) -> int:
        """The first position whose state must come back."""
        return len(self.tokens) - 1 if self.unread is None else self.unread


S = TypeVar("S", bound=Sequence)


@dataclass(eq=False)
class Seat(Generic[S]):
    """A sequence's cache on one route."""

    holder: Holder
    sequence: S
    lane: "Lane[S]"
    first: bool
    parent: Holder | None = None
    sent: int = 0
    in_flight: int = 0
    # It has sent its last token, and waits for that step to be completed.
    awaiting: bool = False
    held: bool = True
    worth_keeping: bool = False

    @property
    def unsent(self) -> int:
        return 0 if self.awaiting else len(self.sequence.tokens) - self.sent


@dataclass(frozen=True, eq=False)
class Step(Generic[S]):
    route: Route
    pace: Pace
    rows: list[Row] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    seats: list[Seat[S]] = field(default_factory=list)

    def sequence(self, index: int) -> S | None:
        """The sequence of a row, unless it has left its seat, which voids the row's result."""
        seat = self.seats[index]
        return seat.sequence if seat.held else None


class Lane(Generic[S]):
    def __init__(self, route: Route, prefixes: PrefixIndex) -> None:
        self.route = route
        # Oldest first.
        self.seats: list[Seat[S]] = []
        self.in_flight = 0
        self._rewinds = all(hop.rewinds for hop in route)
        self._prefixes = prefixes
        self._pace = Pace()

    def pack(self, depth: int, max_tokens: int) -> Step[S] | None:
        """Decoding rows first, so that a long prompt delays nobody by more than a chunk."""
        budget = min(max_tokens, *(hop.max_step_tokens for hop in self.route))
        prefilling = [seat for seat in self.seats if seat.unsent > 1]
        # Equal shares keep every hop busy when several steps are in flight.
        share = -(-(len(self.seats) - len(prefilling)) // depth)
        decoding = [seat for seat in self.seats if seat.unsent == 1][: min(share, budget)]
        step: Step[S] = Step(self.route, self._pace)
        for index, seat in enumerate(decoding, 1):
            # Its guesses leave a token for each row that follows.
            self._add_row(step, seat, budget - len(step.token_ids) - (len(decoding) - index))
        chunk = budget
        if share:
            spare_seconds = (_PREFILL_SLOWDOWN - 1) * self._pace.seconds(share)
            chunk = max(int(spare_seconds / self._pace.token_seconds), _MIN_CHUNK_TOKENS)
        for seat in prefilling:
            long = len(seat.sequence.tokens) > _SHORT_PROMPT_TOKENS
            room = min(budget, len(decoding) + chunk if long else budget) - len(step.token_ids)
            if room > 0 and (seat.sent or self._fork(seat, step)):
                self._add_row(step, seat, room)
        if not step.rows:
            return None
        self.in_flight += 1
        return step

    def _fork(self, seat: Seat[S], step: Step[S]) -> bool:
        """Starts the seat from the longest cached prefix. False if that is still being written in this step."""
        sequence = seat.sequence
        parent, length = self._prefixes.match(
            sequence.tokens, sequence.first_wanted, self.route, sequence.salt
        )
        if parent and any(
            row.sequence == parent.id and (row.start < length or row.parent) for row in step.rows
        ):
            return False
        seat.parent, seat.sent = parent, length
        if seat.first:
            sequence.cached = length
        return True

    def _add_row(self, step: Step[S], seat: Seat[S], room: int) -> None:
        sequence, start = seat.sequence, seat.sent
        length = len(sequence.tokens)
        if (switch := self._prefixes.table_switch) and length <= switch:
            # A guess beyond it would make the row miss.
            room = min(room, switch - start)
        chunk = (sequence.tokens[start : start + room] + sequence.draft * self._rewinds)[:room]
        sequence.draft = chunk[length - start :]
        parent = seat.parent.id if seat.parent and not seat.holder.length else None
        seat.sent += len(chunk)
        seat.in_flight += 1
        seat.awaiting = seat.sent >= length
        outputs = max(seat.sent - max(start, sequence.first_wanted), 0)
        step.rows.append(
            Row(seat.holder.id, start, len(chunk), outputs, parent, length, sequence.arrived, sequence.limit)
        )
        step.token_ids.extend(chunk)
        step.seats.append(seat)
        # What is not in the index is neither forked nor parked.
        if self._rewinds:
            self._prefixes.grow(seat.holder, min(seat.sent, length))
