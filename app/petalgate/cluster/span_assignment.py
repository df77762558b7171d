"""Which blocks a joining machine takes, decided before it fetches any weights."""

import functools
from collections.abc import Collection, Mapping

from petalgate_common.cluster.messages import BlockClaim, MachineInfo, enclosing_span
from petalgate_common.cluster.partition import longest_context, partition, reported_context


def choose_spans(
    claim: BlockClaim, total: int, others: Collection[MachineInfo], claims: Mapping[str, BlockClaim]
) -> dict[str, tuple[int, int]]:
    """The new spans by machine: the claimant's, and those of any that should move. `claims` has the movable ones.

    By Petals' rule the claimant takes the least served span. Where that closes a gap, the blocks of the gap and
    of the movable machines before it are cut anew, if that gives a longer context. The model is not served while
    it has a gap, so a move interrupts nothing.
    """
    holders = [0] * total
    for start, stop in (span for machine in others for span in machine.spans or ()):
        for block in range(start, min(stop, total)):
            holders[block] += 1
    count = min(claim.num_blocks, total)
    start = min(range(total - count + 1), key=lambda first: sorted(holders[first : first + count]))
    least_served = range(start, start + count)
    unheld = [block for block in range(total) if not holders[block]]
    if not (unheld and claim.context_lengths and unheld[0] in least_served and unheld[-1] in least_served):
        return {claim.machine: (least_served.start, least_served.stop)}

    gap = range(unheld[0], unheld[-1] + 1)
    held = _movable_before(gap.start, others, claims)
    movable = {key: claims[key] for key in held} | {claim.machine: claim}
    region = range(min(span.start for span in (*held.values(), gap)), gap.stop)
    # The first of equally good choices is taken, so no machine moves for nothing.
    choices = [held | {claim.machine: least_served}, held | {claim.machine: gap}]
    machines = [functools.partial(reported_context, each.context_lengths) for each in movable.values()]
    longest = longest_context(region, machines, max(claim.context_lengths))
    if longest and (spans := partition(region, machines, longest)) and all(spans):
        choices.append(dict(zip(movable, spans, strict=True)))

    def context(choice: Mapping[str, range]) -> int:
        return min(
            max(
                reported_context(movable[key].context_lengths, span)
                for key, span in choice.items()
                if block in span
            )
            for block in region
        )

    best = max(choices, key=context)
    return {key: (span.start, span.stop) for key, span in best.items() if span != held.get(key)}


def _movable_before(
    block: int, machines: Collection[MachineInfo], claims: Mapping[str, BlockClaim]
) -> dict[str, range]:
    """The movable machines whose spans follow one another up to `block`, in order."""
    by_stop = {
        span[1]: (machine.id, range(*span))
        for machine in machines
        if (span := enclosing_span(machine.spans))
        and machine.id in claims
        and claims[machine.id].context_lengths
    }
    found = []
    while block in by_stop:
        found.append(by_stop.pop(block))
        block = found[-1][1].start
    return dict(reversed(found))
