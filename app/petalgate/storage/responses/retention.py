"""Deletes the finished responses that are too old, or too many."""

import itertools
from typing import Any

from petalgate.storage.database import Backend, Connection

# One statement must not take long, so it deletes this many responses and events at most, or one response.
_BATCH_SIZE = 64
_BATCH_EVENTS = 20_000


async def delete_old(database: Backend, before: float, max_stored: int) -> None:
    """`max_stored` counts for each API key, so that no key can push out another's responses."""
    await _delete(database, "created <= ?", before)
    query = (
        "SELECT owner, (SELECT created FROM responses WHERE owner = full_keys.owner ORDER BY created DESC "
        "LIMIT 1 OFFSET ?) FROM (SELECT owner FROM responses GROUP BY owner HAVING count(*) > ?) AS full_keys"
    )
    full: list[Any] = await database.read(
        lambda db: db.execute(query, (max_stored, max_stored)).fetchall(), []
    )
    for owner, created in full:
        await _delete(database, "owner = ? AND created <= ?", owner, created)


async def _delete(database: Backend, condition: str, *values: object) -> None:
    chosen = (
        "SELECT id, (SELECT coalesce(max(number), 0) FROM events WHERE response = responses.id) FROM responses "
        f"WHERE runner IS NULL AND {condition} ORDER BY created LIMIT {_BATCH_SIZE}"
    )

    def delete_batch(db: Connection) -> int:
        rows = db.execute(chosen, values).fetchall()
        totals = itertools.accumulate(events for _, events in rows)
        ids = [row[0] for row in rows[: max(sum(total <= _BATCH_EVENTS for total in totals), 1)]]
        if ids:
            db.execute(f"DELETE FROM responses WHERE id IN ({', '.join('?' * len(ids))})", ids)
        return len(ids)

    while await database.call(delete_batch, 0):
        pass
