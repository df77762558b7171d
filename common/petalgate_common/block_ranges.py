"""Ranges of transformer blocks, each as (start, end) with the end excluded."""

from collections.abc import Iterable


def uncovered_ranges(covered: Iterable[tuple[int, int]], end: int, start: int = 0) -> list[tuple[int, int]]:
    """The parts of `start:end` that lie in none of the `covered` ranges, in order."""
    uncovered = []
    for first, last in [*sorted(covered), (end, end)]:
        if start < min(first, end):
            uncovered.append((start, min(first, end)))
        start = max(start, last)
    return uncovered


def format_ranges(ranges: Iterable[tuple[int, int]]) -> str:
    """As `--blocks` takes them: "0:4, 8:12"."""
    return ", ".join(f"{start}:{end}" for start, end in ranges)
