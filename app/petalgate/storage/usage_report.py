"""Stored usage as the rows of a report, whose sums are the keys' totals."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from petalgate.storage.daily_usage import DailyUsage
from petalgate.storage.keys import KeyRecord, KeyUsage


class UsageRow(NamedTuple):
    # The day and the model are empty for usage that an earlier version counted.
    day: str
    key: str
    model: str
    usage: KeyUsage


def usage_rows(keys: Sequence[KeyRecord], daily: Iterable[DailyUsage]) -> list[UsageRow]:
    """What a key's totals hold beyond its daily usage becomes a row with no day and no model."""
    names = {key.digest: key.name for key in keys}
    rest = {key.digest: KeyUsage(key.requests, key.prompt_tokens, key.completion_tokens) for key in keys}
    rows = []
    for each in daily:
        if each.digest in names:
            rows.append(UsageRow(each.day, names[each.digest], each.model, KeyUsage(*each[3:])))
            rest[each.digest] = KeyUsage(
                *(max(a - b, 0) for a, b in zip(rest[each.digest], each[3:], strict=True))
            )
    return rows + [UsageRow("", names[digest], "", usage) for digest, usage in rest.items() if any(usage)]


def sum_by(rows: Iterable[UsageRow], columns: Collection[str]) -> dict[tuple[str, ...], KeyUsage]:
    """Adds up the rows that are equal in these columns, and sorts by them."""
    sums = defaultdict[tuple[str, ...], KeyUsage](KeyUsage)
    for row in rows:
        group = tuple(getattr(row, column) for column in columns)
        sums[group] = sums[group].plus(row.usage)
    return dict(sorted(sums.items()))
