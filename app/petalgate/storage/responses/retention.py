"""Deletes the finished responses that are too old, or too many."""

from typing import Any

from petalgate.storage.database import Backend

# Each has all its events, and one statement must not take long.
_BATCH_SIZE = 64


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
        f"SELECT id FROM responses WHERE runner IS NULL AND {condition} ORDER BY created LIMIT {_BATCH_SIZE}"
    )
    query = f"DELETE FROM responses WHERE id IN ({chosen})"
    while await database.call(lambda db: db.execute(query, values).rowcount, 0) == _BATCH_SIZE:
        pass
