"""The transactions on an unfinished response. Each checks its epoch, so only the latest holder can write."""

from collections.abc import Sequence
from typing import NamedTuple

import orjson

from petalgate.json_values import dumps
from petalgate.pool.request import Delta
from petalgate.storage.daily_usage import utc_today
from petalgate.storage.database import Backend, Connection
from petalgate.storage.responses.events import (
    StoredEvent,
    number_events,
    output_from_events,
    terminal_event,
    usage_object,
)

# The `runner` of a response that its gateway has given up, and that any other may claim at once.
NO_RUNNER = ""


class TakenOverError(Exception):
    """Another gateway has claimed or ended the response, so nothing was written."""


class Checkpoint(NamedTuple):
    """What is settled when a background response is created."""

    model: str
    prompt_tokens: int
    data: bytes


class Progress(NamedTuple):
    """What a worker has generated. There is none before a worker has accepted the request."""

    deltas: Sequence[Delta]
    # Of the weights that made them.
    fingerprint: str
    cached_tokens: int

    @property
    def tokens(self) -> int:
        return sum(len(delta.token_ids) for delta in self.deltas)


class Run(NamedTuple):
    """An unfinished response, as it was at one moment."""

    id: str
    runner: str
    epoch: int
    crashes: int
    cancelled: bool
    # None if it has no checkpoint.
    model: str | None

    @property
    def deaths(self) -> int:
        """Of an orphan: `crashes`, with that of the gateway which still has it."""
        return self.crashes + (self.runner != NO_RUNNER)


class Write(NamedTuple):
    events: Sequence[StoredEvent]
    progress: Progress | None = None
    # With this, the response is over.
    last_body: bytes | None = None
    # Prompt and reply tokens for the owner's key, with `last_body`.
    usage: tuple[int, int] | None = None
    resets_crashes: bool = False


class ClaimedResponse(NamedTuple):
    id: str
    owner: str
    items: bytes
    # The response as it was created.
    body: bytes
    events: list[StoredEvent]
    checkpoint: Checkpoint | None
    progress: Progress | None

    def ending(self, status: str, error: str | None) -> Write:
        output = output_from_events(orjson.loads(event.data) for event in self.events)
        response, usage = {**orjson.loads(self.body), "output": output}, None
        if self.checkpoint and self.progress:
            usage = self.checkpoint.prompt_tokens, self.progress.tokens
            response["usage"] = usage_object(*usage, self.progress.cached_tokens)
        events = number_events([terminal_event(response, status, error)], len(self.events))
        return Write(events, last_body=dumps(response), usage=usage)


class StoredResponse(NamedTuple):
    body: bytes
    running: bool
    owner: str


class Survey(NamedTuple):
    # This gateway's responses that were cancelled elsewhere, or are no longer its own.
    to_stop: list[str]
    # Unfinished responses that no living gateway has, oldest first.
    orphans: list[Run]


def select_runs(db: Connection, response_id: str | None = None) -> list[Run]:
    """All of them, oldest first, or only this one."""
    # A CROSS JOIN keeps SQLite from reading every stored response in order of age.
    query = (
        "SELECT id, runner, epoch, crashes, cancelled, model FROM runs CROSS JOIN responses "
        f"WHERE response = id AND runner IS NOT NULL {'AND id = ?' if response_id else ''} ORDER BY created"
    )
    rows = db.execute(query, (response_id,) if response_id else ()).fetchall()
    return [Run(*row)._replace(cancelled=bool(row[4])) for row in rows]


def insert_run(
    db: Connection, response_id: str, events: Sequence[StoredEvent], checkpoint: Checkpoint | None
) -> None:
    model = checkpoint.model if checkpoint else None
    db.execute("INSERT INTO runs (response, model) VALUES (?, ?)", (response_id, model))
    if checkpoint:
        row = (response_id, checkpoint.prompt_tokens, checkpoint.data)
        db.execute("INSERT INTO checkpoints VALUES (?, ?, ?)", row)
    _insert_events(db, response_id, events)


def write(database: Backend, db: Connection, response_id: str, epoch: int, change: Write) -> bool:
    """False if the response is another gateway's. It may be repeated after a commit whose result is unknown."""
    if database.dialect == "sqlite":
        database.lock(db, "runs")
    query = f"SELECT epoch FROM runs WHERE response = ?{database.for_update_sql}"
    if db.execute(query, (response_id,)).fetchone() != (epoch,):
        return change.last_body is not None and _has_events(db, response_id, change.events)
    _insert_events(db, response_id, change.events)
    if change.last_body is not None:
        if change.usage and any(change.usage):
            query = (
                "INSERT INTO pending_usage SELECT id, owner, ?, ?, ?, model "
                "FROM responses JOIN runs ON response = id WHERE id = ? AND owner <> ''"
            )
            db.execute(query, (*change.usage, utc_today(), response_id))
        db.execute("DELETE FROM runs WHERE response = ?", (response_id,))
        db.execute(
            "UPDATE responses SET body = ?, runner = NULL WHERE id = ?", (change.last_body, response_id)
        )
    elif progress := change.progress:
        deltas = [(delta.text, delta.token_ids) for delta in progress.deltas]
        data = orjson.dumps([deltas, progress.fingerprint, progress.cached_tokens])
        row = (response_id, change.events[-1].number, data)
        db.execute("INSERT INTO progress VALUES (?, ?, ?) ON CONFLICT DO NOTHING", row)
        if change.resets_crashes:
            db.execute("UPDATE runs SET crashes = 0 WHERE response = ?", (response_id,))
    return True


def transfer(db: Connection, run: Run, runner: str, *, crashed: bool) -> bool:
    """Gives the response to `runner`, unless it has changed hands or ended since `run` was read."""
    query = "UPDATE runs SET epoch = epoch + 1, crashes = crashes + ? WHERE response = ? AND epoch = ?"
    if not db.execute(query, (int(crashed), run.id, run.epoch)).rowcount:
        return False
    query = "UPDATE responses SET runner = ? WHERE id = ? AND runner IS NOT NULL"
    return db.execute(query, (runner, run.id)).rowcount > 0


def select_claimed(db: Connection, response_id: str) -> ClaimedResponse | None:
    """Without its events, which may be too many for one statement."""
    query = (
        "SELECT owner, input, body, model, prompt_tokens, data FROM responses JOIN runs ON runs.response = id "
        "LEFT JOIN checkpoints ON checkpoints.response = id WHERE id = ?"
    )
    if not (row := db.execute(query, (response_id,)).fetchone()):
        return None
    query = "SELECT data FROM progress WHERE response = ? ORDER BY number"
    parts = [orjson.loads(data) for (data,) in db.execute(query, (response_id,)).fetchall()]
    deltas = [Delta(0, text, token_ids) for part in parts for text, token_ids in part[0]]
    progress = Progress(deltas, *parts[-1][1:]) if parts else None
    checkpoint = None if row[5] is None else Checkpoint(*row[3:])
    return ClaimedResponse(response_id, row[0], row[1], row[2], [], checkpoint, progress)


def select_events(db: Connection, response_id: str, after: int, limit: int) -> list[StoredEvent]:
    query = "SELECT number, type, data FROM events WHERE response = ? AND number > ? ORDER BY number LIMIT ?"
    return [StoredEvent(*row) for row in db.execute(query, (response_id, after, limit)).fetchall()]


def _insert_events(db: Connection, response_id: str, events: Sequence[StoredEvent]) -> None:
    query = "INSERT INTO events VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
    db.executemany(query, [(response_id, *event) for event in events])


def _has_events(db: Connection, response_id: str, events: Sequence[StoredEvent]) -> bool:
    return bool(events) and select_events(db, response_id, events[0].number - 1, len(events)) == list(events)
