"""A worker's `Timing` as spans. The worker makes them, or the gateway for a worker that exports none."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from petalgate_proto.v1 import worker_pb2 as pb

if TYPE_CHECKING:
    from petalgate_common.tracing.sdk import Span


def add_worker_spans(parent: "Span", start: float, timing: pb.Timing) -> None:
    """One span for each phase, and in it one for each hop, however many steps there were."""
    if not timing.HasField("admitted_seconds"):
        return
    decoded = timing.HasField("first_token_seconds")
    end = start + timing.seconds
    prefilled = start + timing.first_token_seconds if decoded else end
    _add_phase(parent, "prefill", start + timing.admitted_seconds, prefilled, timing.prefill)
    if timing.decode:
        _add_phase(parent, "decode", prefilled, end, timing.decode)


def _add_phase(parent: "Span", name: str, start: float, end: float, hops: Sequence[pb.HopTime]) -> None:
    phase = parent.child(name, start)
    # Steps that are in flight together can add up to more than the phase. The spans then keep their proportions.
    total = sum(hop.seconds for hop in hops)
    scale = min((end - start) / total, 1) if total else 1
    for hop in hops:
        blocks = f"{hop.blocks.start}:{hop.blocks.end}"
        attributes: dict[str, str | float | None] = {
            "petalgate.hop.peer_id": hop.peer_id or None,
            "petalgate.hop.blocks": blocks,
            "petalgate.hop.steps": hop.steps,
            "petalgate.hop.seconds": hop.seconds,
        }
        span = phase.child(f"hop {blocks}", start)
        start = min(start + hop.seconds * scale, end)
        span.end(start, attributes)
    phase.end(end)
