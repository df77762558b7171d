"""Cuts a span of blocks among machines, for `plan` and for the gateway's answers to `join`."""

import bisect
from collections.abc import Callable, Sequence

# The context length that a machine has room for while it holds a span; 0 if the span does not fit.
ContextLength = Callable[[range], int]


def reported_context(lengths: Sequence[int], span: range) -> int:
    """A `ContextLength` from a machine's own figures for 1, 2, ... blocks."""
    return lengths[len(span) - 1] if len(span) <= len(lengths) else 0


def partition(span: range, machines: Sequence[ContextLength], context: int) -> list[range] | None:
    """Each machine in turn takes the most blocks that leave it `context` tokens. None if blocks are left over."""
    spans, start = [], span.start
    for machine in machines:
        spans.append(_longest_span(machine, range(start, span.stop), context))
        start = spans[-1].stop
    return spans if start == span.stop else None


def longest_context(span: range, machines: Sequence[ContextLength], limit: int) -> int:
    """The greatest `context` up to `limit` for which `partition` succeeds, or 0."""
    return bisect.bisect_left(
        range(1, limit + 1), True, key=lambda context: partition(span, machines, context) is None
    )


def _longest_span(machine: ContextLength, within: range, context: int) -> range:
    count = bisect.bisect_left(range(1, len(within) + 1), True, key=lambda n: machine(within[:n]) < context)
    return range(within.start, within.start + count)
