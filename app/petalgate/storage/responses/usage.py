"""Adds the usage of ended background responses to their keys, exactly once."""

import time
from collections.abc import Sequence
from typing import Any

from petalgate.storage.daily_usage import DailyUsage, add_daily_usage_in
from petalgate.storage.database import Backend, Connection
from petalgate.storage.keys import KeyUsage, add_usage_in

_BATCH_SIZE = 512
_RECEIPT_SECONDS = 86400
# It is no part of the keys' format: a file that lacks it is whole, and a release that predates it opens the file.
_RECEIPTS = "CREATE TABLE IF NOT EXISTS counted_responses (response TEXT PRIMARY KEY, counted REAL NOT NULL)"


async def count_pending_usage(responses: Backend, keys: Backend | None) -> None:
    """`keys` is the keys' SQLite file. It is None on PostgreSQL, where one transaction can change both tables."""
    columns = "response, owner, day, model, prompt_tokens, completion_tokens"
    query = f"SELECT {columns} FROM pending_usage LIMIT {_BATCH_SIZE}"
    rows: list[Any]
    while rows := await responses.read(lambda db: db.execute(query).fetchall(), []):
        if keys:
            await keys.call(lambda db: _add_with_receipts(db, rows), None)
        await responses.call(lambda db: _remove(responses, db, rows, adds=not keys), None)


def _add_with_receipts(db: Connection, rows: Sequence[Any]) -> None:
    """A gateway may die before it has removed the rows, or another may have read them too."""
    db.execute(_RECEIPTS)
    now = time.time()
    for response_id, *usage in rows:
        if db.execute("INSERT OR IGNORE INTO counted_responses VALUES (?, ?)", (response_id, now)).rowcount:
            _add(db, *usage)
        else:
            db.execute("UPDATE counted_responses SET counted = ? WHERE response = ?", (now, response_id))
    db.execute("DELETE FROM counted_responses WHERE counted < ?", (now - _RECEIPT_SECONDS,))


def _remove(responses: Backend, db: Connection, rows: Sequence[Any], *, adds: bool) -> None:
    responses.lock(db, "pending_usage")
    for response_id, *usage in sorted(rows, key=lambda row: row[1]):
        if db.execute("DELETE FROM pending_usage WHERE response = ?", (response_id,)).rowcount and adds:
            _add(db, *usage)


def _add(db: Connection, owner: str, day: str | None, model: str | None, *tokens: int) -> None:
    usage = KeyUsage(1, *tokens)
    add_usage_in(db, owner, usage)
    if day and model:
        add_daily_usage_in(db, [DailyUsage(owner, day, model, *usage)])
