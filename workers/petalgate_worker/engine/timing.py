"""Where one request's time goes in the engine: its wait, its prefill and its decoding, hop by hop."""

from collections.abc import Sequence
from dataclasses import dataclass

from petalgate_worker.engine.route import Hop, Route, peer_id_of

# For each phase. Further hops go uncounted.
MAX_HOPS = 256


@dataclass(slots=True)
class HopTotal:
    steps: int = 0
    seconds: float = 0.0


# By the node's peer id and the hop's blocks, in the order of their first steps.
HopTotals = dict[tuple[str, range], HopTotal]


class RequestTiming:
    """The engine adds each step that holds a row of the request, on the event loop. Times are monotonic."""

    def __init__(self) -> None:
        self.admitted_at: float | None = None
        self.first_token_at: float | None = None
        self.prefill: HopTotals = {}
        self.decode: HopTotals = {}
        # The last step's hops with their totals, so that a step on the same route hashes nothing.
        self._hops: Route = ()
        self._totals: list[HopTotal] = []

    def begin_decode(self, now: float) -> None:
        self.first_token_at, self._hops = now, ()

    def add_step(self, hops: Route, hop_seconds: Sequence[float]) -> None:
        """`hop_seconds` is shorter than `hops` if the step did not reach them all."""
        if hops is not self._hops:
            self._hops, self._totals = hops, [self._total_of(hop) for hop in hops]
        for total, seconds in zip(self._totals, hop_seconds, strict=False):
            total.steps += 1
            total.seconds += seconds

    def _total_of(self, hop: Hop) -> HopTotal:
        totals, key = (
            self.prefill if self.first_token_at is None else self.decode,
            (peer_id_of(hop), hop.span),
        )
        if key not in totals and len(totals) >= MAX_HOPS:
            return HopTotal()
        return totals.setdefault(key, HopTotal())
