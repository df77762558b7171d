"""The store of responses, and this gateway's hold on those that it runs."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from petalgate.storage.database import Connection, DatabaseAwayError, StorageError, fatal_storage_errors
from petalgate.storage.keys import KEYS_SCHEMA
from petalgate.storage.responses import runs
from petalgate.storage.responses.events import StoredEvent
from petalgate.storage.responses.liveness import FileLocks, Leases, Liveness
from petalgate.storage.responses.retention import delete_old
from petalgate.storage.responses.runs import (
    Checkpoint,
    ClaimedResponse,
    Progress,
    Run,
    StoredResponse,
    Survey,
    TakenOverError,
)
from petalgate.storage.responses.schema import ADD_MISSING_RUNS, RESPONSES_SCHEMA
from petalgate.storage.responses.usage import count_pending_usage
from petalgate.storage.schema import open_database
from petalgate_common.async_tasks import race

_log = logging.getLogger(__name__)

_T = TypeVar("_T")

EVENT_BATCH_SIZE = 512
# After this many new tokens on one gateway, a response no longer counts as a cause of crashes.
_CRASH_RESET_TOKENS = 16
_CLEANUP_SECONDS = 30
_RETRY_SECONDS = 0.25
# Only the first requests that meet an outage can have been stored all the same, and a stalled commit may land late.
_MAX_REFUSED, _REFUSED_SECONDS = 4096, 900
_POSTGRES_WRITERS = 4
_TAKEN_OVER = "another gateway has ended or taken over the response"


@dataclass
class _Hold:
    epoch: int = 0
    crashes: int = 0
    # False while the transaction that takes the response is under way.
    confirmed: bool = False
    tokens: int = 0


class ResponseStore:
    """Owns the responses in `responses.sqlite3`, or in PostgreSQL if `database` is its URL. Called on the event loop.

    Several gateways may share either. One of them holds each unfinished response, from `create` or `claim` until
    its last write, `hand_on` or `abandon`. While PostgreSQL is away, `append` and `read_on` wait for up to
    `outage_seconds`; the other methods fail at once.
    """

    def __init__(
        self,
        folder: Path,
        retention_days: float,
        max_stored: int,
        database: str | None = None,
        outage_seconds: float = 0,
    ) -> None:
        self._database = open_database(RESPONSES_SCHEMA, folder, database, writers=_POSTGRES_WRITERS)
        self._keys = None if database else open_database(KEYS_SCHEMA, folder)
        self._retention_seconds = retention_days * 86400
        self._max_stored = max_stored
        self._outage_seconds = outage_seconds
        self._gateway_id = secrets.token_hex(8)
        self._liveness: Liveness = (
            Leases(open_database(RESPONSES_SCHEMA, folder, database), self._gateway_id)
            if database
            else FileLocks(folder / "gateways", self._gateway_id)
        )
        self._held: dict[str, _Hold] = {}
        # Until the next survey.
        self._abandoned: set[str] = set()
        # Those whose client was told that they could not be created, and when.
        self._refused: dict[str, float] = {}
        # Is told the owner and the tokens of a response that was ended with no generation to count them.
        self.on_ended_claim: Callable[[str, int], Awaitable[None]] | None = None

    @classmethod
    async def open(
        cls,
        folder: Path,
        retention_days: float,
        max_stored: int,
        database: str | None = None,
        outage_seconds: float = 0,
    ) -> Self:
        store = cls(folder, retention_days, max_stored, database, outage_seconds)
        with fatal_storage_errors():
            await store._clean_up()
        return store

    async def run_cleanup(self) -> None:
        """Also renews this gateway's lease."""

        async def clean_up() -> None:
            while True:
                await asyncio.sleep(_CLEANUP_SECONDS)
                try:
                    await self._clean_up()
                except StorageError as error:
                    _log.warning("%s", error)

        await race(clean_up(), self._liveness.run())

    def stop_waiting(self) -> None:
        """From now on, an outage fails every call at once."""
        self._outage_seconds = 0

    async def close(self) -> None:
        """Hands on whatever this gateway still holds."""
        self._held.clear()
        try:
            await self.survey()
            await self.count_usage()
        finally:
            await self._liveness.close()
            for database in filter(None, (self._database, self._keys)):
                await database.close()

    async def create(
        self,
        response_id: str,
        owner: str,
        items: bytes,
        body: bytes,
        events: Sequence[StoredEvent],
        checkpoint: Checkpoint | None = None,
    ) -> None:
        def create(db: Connection) -> None:
            row = (response_id, time.time(), self._gateway_id, items, body, owner)
            db.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", row)
            self._liveness.hold(db)
            runs.insert_run(db, response_id, events, checkpoint)

        hold = self._held[response_id] = _Hold()
        try:
            await self._database.call(create, None, make=True)
        except StorageError:
            self._held.pop(response_id, None)
            if len(self._refused) < _MAX_REFUSED:
                self._refused[response_id] = time.monotonic()
            raise
        hold.confirmed = True

    async def append(
        self,
        response_id: str,
        events: Sequence[StoredEvent],
        last_body: bytes | None = None,
        *,
        progress: Progress | None = None,
        usage: tuple[int, int] | None = None,
    ) -> None:
        """Stores all of it or nothing. With `last_body` the response is over, and `usage` goes to its key."""
        hold = self._held.get(response_id) or _Hold()
        hold.tokens += progress.tokens if progress else 0
        resets = hold.crashes > 0 and hold.tokens >= _CRASH_RESET_TOKENS
        change = runs.Write(events, progress, last_body, usage, resets)
        work = partial(runs.write, self._database, response_id=response_id, epoch=hold.epoch, change=change)
        written = await self._through_outage(lambda: self._database.call(work, True))
        hold.crashes = 0 if resets else hold.crashes
        if last_body is not None or not written:
            self._held.pop(response_id, None)
        if not written:
            raise TakenOverError(_TAKEN_OVER)

    async def get(self, response_id: str) -> StoredResponse | None:
        query = "SELECT body, runner IS NOT NULL, owner FROM responses WHERE id = ? AND created > ?"
        rows = await self._select(query, response_id, time.time() - self._retention_seconds)
        return StoredResponse(rows[0][0], bool(rows[0][1]), rows[0][2]) if rows else None

    async def input(self, response_id: str) -> bytes:
        rows = await self._select("SELECT input FROM responses WHERE id = ?", response_id)
        return bytes(rows[0][0]) if rows else b"[]"

    async def ids_with_prefix(self, prefix: str) -> list[str]:
        query = "SELECT id FROM responses WHERE id > ? AND id < ? ORDER BY created LIMIT 16"
        return [row[0] for row in await self._select(query, prefix, f"{prefix}z")]

    async def events(self, response_id: str, after: int) -> list[StoredEvent]:
        return await self._database.read(
            lambda db: runs.select_events(db, response_id, after, EVENT_BATCH_SIZE), []
        )

    async def all_events(self, response_id: str) -> list[StoredEvent]:
        events = await self.events(response_id, -1)
        while events and (more := await self.events(response_id, events[-1].number)):
            events += more
        return events

    async def read_on(self, response_id: str, after: int) -> tuple[list[StoredEvent], bool] | None:
        """For a follower: the next events, and whether the response was running then. None if it is gone."""

        def read(db: Connection) -> tuple[list[StoredEvent], bool] | None:
            row = db.execute(
                "SELECT runner IS NOT NULL FROM responses WHERE id = ?", (response_id,)
            ).fetchone()
            return (
                (runs.select_events(db, response_id, after, EVENT_BATCH_SIZE), bool(row[0])) if row else None
            )

        return await self._through_outage(lambda: self._database.read(read, None))

    async def delete(self, response_id: str) -> None:
        query = "DELETE FROM responses WHERE id = ?"
        await self._database.call(lambda db: db.execute(query, (response_id,)), None)

    async def request_cancel(self, response_id: str) -> Run | None:
        """Whichever gateway has the response, now or later, will cancel it. None if it is over."""

        def request(db: Connection) -> Run | None:
            db.execute("UPDATE runs SET cancelled = 1 WHERE response = ?", (response_id,))
            return next(iter(runs.select_runs(db, response_id)), None)

        return await self._database.call(request, None)

    def hand_on(self, response_id: str) -> None:
        """From the next survey on, any gateway may claim the response."""
        self._held.pop(response_id, None)

    def abandon(self, response_id: str) -> None:
        """As `hand_on`, for one that could not be recorded. That counts as a crash."""
        self._abandoned.add(response_id)
        self.hand_on(response_id)

    def most_crashes(self) -> int:
        """Among the responses that this gateway holds."""
        return max((hold.crashes for hold in self._held.values()), default=0)

    async def survey(self) -> Survey:
        """Compares the unfinished responses with those that this gateway holds, and releases its others."""

        def read(db: Connection) -> tuple[list[Run], set[str]]:
            found = runs.select_runs(db)
            others = {run.runner for run in found} - {self._gateway_id, runs.NO_RUNNER}
            return found, self._liveness.dead(db, others) | {runs.NO_RUNNER}

        held = {response_id: hold for response_id, hold in self._held.items() if hold.confirmed}
        abandoned, oldest = set(self._abandoned), time.monotonic() - _REFUSED_SECONDS
        if not (result := await self._database.read(read, None)):
            return Survey([], [])
        found, dead = result
        own = {run.id: run for run in found if run.runner == self._gateway_id}
        for run in [run for run in own.values() if run.id not in self._held]:
            if run.id in self._refused:
                await self.delete(run.id)
            else:
                release = partial(
                    runs.transfer, run=run, runner=runs.NO_RUNNER, crashed=run.id in self._abandoned
                )
                await self._database.call(release, False)
        self._abandoned -= abandoned
        self._refused = {id_: at for id_, at in self._refused.items() if at > oldest}
        goes_on = {(run.id, run.epoch) for run in own.values() if not run.cancelled}
        to_stop = [
            id_
            for id_, hold in held.items()
            if (id_, hold.epoch) not in goes_on and self._held.get(id_) is hold
        ]
        return Survey(to_stop, [run for run in found if run.runner in dead])

    async def claim(self, run: Run) -> bool:
        """Takes the response from whichever gateway has it, unless it has changed hands since `run` was read."""

        def claim(db: Connection) -> bool:
            if claimed := runs.transfer(db, run, self._gateway_id, crashed=run.deaths > run.crashes):
                self._liveness.hold(db)
            return claimed

        if run.id in self._held:
            return False
        hold = self._held[run.id] = _Hold(run.epoch + 1, run.deaths)
        try:
            hold.confirmed = await self._database.call(claim, False)
        finally:
            if not hold.confirmed:
                self.hand_on(run.id)
        return hold.confirmed

    async def read_claimed(self, response_id: str) -> ClaimedResponse:
        if not (claimed := await self._database.read(lambda db: runs.select_claimed(db, response_id), None)):
            raise TakenOverError(_TAKEN_OVER)
        return claimed._replace(events=await self.all_events(response_id))

    async def end_claimed(self, response_id: str, status: str, error: str | None = None) -> None:
        """Ends a response with what its events hold. No parser runs, so this is safe for one that crashes them."""
        try:
            claimed = await self.read_claimed(response_id)
            last = claimed.ending(status, error)
            await self.append(response_id, last.events, last.last_body, usage=last.usage)
            if self.on_ended_claim and last.usage:
                await self.on_ended_claim(claimed.owner, sum(last.usage))
        except TakenOverError:
            _log.info("response %s has been taken over again", response_id)
        finally:
            self.hand_on(response_id)

    async def end_orphan(
        self, run: Run, error: str = "the gateway stopped before the response was complete"
    ) -> None:
        if await self.claim(run):
            await self.end_claimed(run.id, *(("cancelled", None) if run.cancelled else ("failed", error)))

    async def count_usage(self) -> None:
        """Adds to the keys what `append` was given, on any gateway."""
        await count_pending_usage(self._database, self._keys)

    async def _clean_up(self) -> None:
        def prune(db: Connection) -> None:
            if self._database.dialect == "sqlite":
                # A gateway of an earlier release may still have the file open. This also takes the write lock.
                db.execute(ADD_MISSING_RUNS)
            self._liveness.prune(db)

        await self._database.call(prune, None)
        for run in (await self.survey()).orphans:
            if run.model is None:
                await self.end_orphan(run)
        # A later cleanup goes on with what times out.
        with contextlib.suppress(DatabaseAwayError):
            await delete_old(self._database, time.time() - self._retention_seconds, self._max_stored)

    async def _select(self, query: str, *values: object) -> list[Any]:
        return await self._database.read(lambda db: db.execute(query, values).fetchall(), [])

    async def _through_outage(self, attempt: Callable[[], Awaitable[_T]]) -> _T:
        since = None
        while True:
            try:
                return await attempt()
            except DatabaseAwayError:
                since = since or time.monotonic()
                if time.monotonic() - since >= self._outage_seconds:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)
