"""Usage by key, day and model. Each row is written in the transaction that adds it to its key's totals."""

import sqlite3
import time
from collections.abc import Iterable
from typing import NamedTuple

from petalgate.storage.database import Connection

# PostgreSQL indexes no entry over 2,704 bytes.
_MAX_MODEL_CHARACTERS = 512
# In SQLite the first write makes it, and the keys' format stays 1: a file without it is whole, and a release that
# predates it can share the file. What such a release counts is in the totals only.
DAILY_USAGE_TABLE = """CREATE TABLE IF NOT EXISTS daily_usage (
    digest TEXT NOT NULL,
    day TEXT NOT NULL,
    model TEXT NOT NULL,
    requests BIGINT NOT NULL,
    prompt_tokens BIGINT NOT NULL,
    completion_tokens BIGINT NOT NULL,
    PRIMARY KEY (digest, day, model)
)"""
_ADD = """INSERT INTO daily_usage SELECT digest, ?, ?, ?, ?, ? FROM keys WHERE digest = ?
    ON CONFLICT (digest, day, model) DO UPDATE SET requests = daily_usage.requests + excluded.requests,
    prompt_tokens = daily_usage.prompt_tokens + excluded.prompt_tokens,
    completion_tokens = daily_usage.completion_tokens + excluded.completion_tokens"""


class DailyUsage(NamedTuple):
    digest: str
    # YYYY-MM-DD in UTC, on which the requests ended.
    day: str
    model: str
    requests: int
    prompt_tokens: int
    completion_tokens: int


def utc_today() -> str:
    return time.strftime("%Y-%m-%d", time.gmtime())


def add_daily_usage_in(db: Connection, rows: Iterable[DailyUsage]) -> None:
    """Call it after `add_usage_in` for the same keys, whose locks then cover these rows. Unknown keys are ignored."""
    if values := [(row.day, row.model[:_MAX_MODEL_CHARACTERS], *row[3:], row.digest) for row in rows]:
        if isinstance(db, sqlite3.Connection):
            db.execute(DAILY_USAGE_TABLE)
        db.executemany(_ADD, values)


def select_daily_usage(db: Connection) -> list[DailyUsage]:
    has_table = "SELECT 1 FROM sqlite_master WHERE name = 'daily_usage'"
    if isinstance(db, sqlite3.Connection) and not db.execute(has_table).fetchall():
        return []
    rows = db.execute(f"SELECT {', '.join(DailyUsage._fields)} FROM daily_usage").fetchall()
    return [DailyUsage(*row) for row in rows]
