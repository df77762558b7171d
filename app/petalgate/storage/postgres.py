"""The PostgreSQL back end: connections, timeouts and migrations. Only this module imports psycopg."""

import asyncio
import contextlib
import functools
import itertools
import logging
import queue
import re
import select
import time
import zlib
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from petalgate.storage.database import Backend, Connection, Cursor, DatabaseAwayError, Formats, StorageError
from petalgate_common.errors import StartupError

_log = logging.getLogger(__name__)

_T = TypeVar("_T")

_CONNECT_SECONDS = 3
# The server ends the session of a gateway that froze in a transaction, before others give up on its locks.
_IDLE_IN_TRANSACTION_SECONDS = 3
_LOCK_SECONDS = 4
_STATEMENT_SECONDS = 5
# A server that has not even reported its own timeout by then is frozen, or cut off.
_ANSWER_SECONDS = 6
_QUEUE_SECONDS = 30
_READERS = 2
# The first half of each advisory lock's key, which keeps ours apart from other programs'.
_LOCK_CLASS = 0x50474154
_SESSION = (
    f"SET statement_timeout = '{_STATEMENT_SECONDS}s'; SET lock_timeout = '{_LOCK_SECONDS}s'; "
    f"SET idle_in_transaction_session_timeout = '{_IDLE_IN_TRANSACTION_SECONDS}s'; "
    # The same for one that froze in the middle of a large reply.
    f"SET tcp_user_timeout = '{_ANSWER_SECONDS}s'"
)
_BEGIN_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED"
_BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
# SQLSTATEs that pass: a lost connection, a deadlock, no free connection, a timeout, a shutdown, a standby.
_TRANSIENT = ("08", "40", "53300", "55P03", "57", "25P03", "25006")
_PLACEHOLDER = re.compile(r"""'[^']*'|"[^"]*"|--[^\n]*|::|(\?)|:([a-z_]\w*)""")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class _NoAnswerError(psycopg.OperationalError):
    pass


class _BoundedConnection(psycopg.Connection[Any]):
    """libpq would wait for ever for a frozen server, whose kernel still acknowledges every packet."""

    def wait(self, gen: Generator[Any, Any, _T], *args: Any, **kwargs: Any) -> _T:
        def bounded() -> Generator[Any, Any, _T]:
            deadline = time.monotonic() + _ANSWER_SECONDS
            try:
                waiting_for = next(gen)
                while True:
                    # psycopg also resumes this several times a second while the socket is not ready.
                    if ready := (yield waiting_for):
                        deadline = time.monotonic() + _ANSWER_SECONDS
                    elif time.monotonic() > deadline:
                        self.pgconn.finish()
                        raise _NoAnswerError(f"no answer in {_ANSWER_SECONDS} s")
                    waiting_for = gen.send(ready)
            except StopIteration as stop:
                result: _T = stop.value
                return result

        return super().wait(bounded(), *args, **kwargs)


class _Session:
    """A `Connection`: takes SQLite's placeholders."""

    def __init__(self, connection: _BoundedConnection) -> None:
        self.connection = connection

    def is_lost(self) -> bool:
        """Of an idle session, to which the server sends nothing but the news of its end."""
        poll = select.poll()
        poll.register(self.connection.fileno(), select.POLLIN)
        return bool(poll.poll(0))

    def execute(self, sql: str, values: Any = (), /) -> Cursor:
        query, names = _translate(sql)
        return psycopg.RawCursor(self.connection).execute(query, _parameters(values, names) or None)

    def executemany(self, sql: str, rows: Iterable[Any], /) -> Cursor:
        query, names = _translate(sql)
        cursor = psycopg.RawCursor(self.connection)
        cursor.executemany(query, [_parameters(row, names) for row in rows])
        return cursor


class _ConnectionPool:
    """Threads, and at most one connection for each."""

    def __init__(self, size: int) -> None:
        self.threads = ThreadPoolExecutor(size, thread_name_prefix="postgres")
        self.idle = queue.SimpleQueue[_Session]()

    def close(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self.idle.get_nowait().connection.close()


class PostgresDatabase(Backend):
    """A store's tables in PostgreSQL. It owns the connections, opens them when needed, and replaces lost ones.

    Every wait is bounded. When one call finds the server away, those that are queued behind it fail with it.
    """

    dialect = "postgres"
    now_sql = "date_part('epoch', clock_timestamp())"
    for_update_sql = " FOR UPDATE"

    def __init__(self, url: str, formats: Mapping[str, Formats], writers: int = 1) -> None:
        """`formats` is by the name of the store."""
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, ValueError):
            # libpq's message quotes the URL.
            raise StartupError("--database: libpq cannot read the URL; check its parameters") from None
        defaults = {"connect_timeout": _CONNECT_SECONDS, "application_name": "petalgate"}
        # Of several hosts, never a standby, on which a revoked key may still work.
        defaults["target_session_attrs"] = "read-write"
        self._options: dict[str, Any] = {**defaults, **given, "client_encoding": "UTF8"}
        self._formats = formats
        self._writers = _ConnectionPool(writers)
        self._readers = _ConnectionPool(_READERS)
        # When the server was last found away, and why. None once it has answered again.
        self._away: tuple[float, str] | None = None
        self._has_answered = False

    async def call(self, work: Callable[[Connection], _T], absent: _T, *, make: bool = False) -> _T:
        return await self._submit(self._writers, _BEGIN_WRITE, work)

    async def execute(self, sql: str, values: Any = ()) -> list[Any]:
        return await self._submit(self._writers, None, lambda db: db.execute(sql, values).fetchall())

    async def read(self, work: Callable[[Connection], _T], absent: _T) -> _T:
        return await self._submit(self._readers, _BEGIN_READ, work)

    def lock(self, db: Connection, name: str) -> None:
        db.execute(f"SELECT pg_advisory_xact_lock({_LOCK_CLASS}, {zlib.crc32(name.encode()) >> 1})")

    async def close(self) -> None:
        for pool in (self._readers, self._writers):
            await asyncio.get_running_loop().run_in_executor(pool.threads, pool.close)

    async def _submit(self, pool: _ConnectionPool, begin: str | None, work: Callable[[Connection], _T]) -> _T:
        loop = asyncio.get_running_loop()
        result = loop.run_in_executor(pool.threads, self._run, pool, begin, work, time.monotonic())
        # Unlike `asyncio.shield`, this logs nothing if the work of a cancelled caller fails.
        result.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([result])
        return result.result()

    def _run(
        self, pool: _ConnectionPool, begin: str | None, work: Callable[[Connection], _T], submitted_at: float
    ) -> _T:
        if (away := self._away) and away[0] > submitted_at:
            raise DatabaseAwayError(away[1])
        if time.monotonic() - submitted_at > _QUEUE_SECONDS:
            raise DatabaseAwayError(f"the database is away: it is over {_QUEUE_SECONDS} s behind")
        try:
            session = self._begin(pool, begin)
            try:
                result = work(session)
                session.connection.commit()
            except BaseException:
                # This rolls back, and waits for nothing.
                session.connection.close()
                raise
        except psycopg.Error as error:
            raise self._translate_error(error) from None
        pool.idle.put(session)
        if self._away and self._has_answered:
            _log.info("the database is back")
        self._away, self._has_answered = None, True
        return result

    def _begin(self, pool: _ConnectionPool, begin: str | None) -> _Session:
        while True:
            try:
                session, is_new = pool.idle.get_nowait(), False
            except queue.Empty:
                session, is_new = self._connect(), True
            try:
                if begin:
                    session.execute(begin)
                elif not is_new and session.is_lost():
                    session.connection.close()
                    continue
            except psycopg.Error as error:
                session.connection.close()
                # An idle connection may be from before a restart.
                if is_new or isinstance(error, _NoAnswerError):
                    raise
            else:
                return session

    def _connect(self) -> _Session:
        session = _Session(_BoundedConnection.connect(autocommit=True, **self._options))
        try:
            session.execute(_SESSION)
            if self._outdated(session):
                self._migrate(session)
        except BaseException:
            session.connection.close()
            raise
        return session

    def _outdated(self, db: Connection) -> dict[str, int]:
        """The version of each store that has a later one."""
        has_table = db.execute("SELECT to_regclass('petalgate_formats') IS NOT NULL").fetchone()[0]
        rows = db.execute("SELECT store, version FROM petalgate_formats").fetchall() if has_table else []
        versions = {name: dict(rows).get(name, 0) for name in self._formats}
        for name, version in versions.items():
            if not 0 <= version <= len(self._formats[name]):
                raise StorageError(
                    f"the database has format {version} of {name}, which needs a newer Petalgate"
                )
        return {name: version for name, version in versions.items() if version < len(self._formats[name])}

    def _migrate(self, db: Connection) -> None:
        db.execute(_BEGIN_WRITE)
        self.lock(db, "migrations")
        db.execute(
            "CREATE TABLE IF NOT EXISTS petalgate_formats (store TEXT PRIMARY KEY, version INT NOT NULL)"
        )
        # Another process may have got here first.
        for name, version in self._outdated(db).items():
            for statement in itertools.chain.from_iterable(self._formats[name][version:]):
                db.execute(statement)
            upsert = "ON CONFLICT (store) DO UPDATE SET version = excluded.version"
            db.execute(
                f"INSERT INTO petalgate_formats VALUES (?, ?) {upsert}", (name, len(self._formats[name]))
            )
        db.execute("COMMIT")

    def _translate_error(self, error: psycopg.Error) -> StorageError:
        # The other lines are hints, and the values of a row.
        cause = " ".join(str(error).partition("\n")[0].split())
        state = error.sqlstate
        if not (state.startswith(_TRANSIENT) if state else isinstance(error, psycopg.OperationalError)):
            return StorageError(f"the database refused a statement: {cause}")
        message = f"the database is away: {cause}"
        # An error with a state is one transaction's, and the server has answered.
        if state is None:
            if self._has_answered and not self._away:
                _log.warning("%s", message)
            self._away = (time.monotonic(), message)
        return DatabaseAwayError(message)


@functools.lru_cache(256)
def _translate(sql: str) -> tuple[str, tuple[str, ...]]:
    """Returns the statement with $1, $2 and so on, and the name that each `:name` had."""
    names: list[str] = []

    def number(match: re.Match[str]) -> str:
        if not (match[1] or match[2]):
            return match[0]
        names.append(match[2])
        return f"${len(names)}"

    return _PLACEHOLDER.sub(number, sql), tuple(names)


def _parameters(values: Any, names: tuple[str, ...]) -> list[Any]:
    ordered = [values[name] for name in names] if isinstance(values, Mapping) else values
    return [_NOT_TEXT.sub("\ufffd", value) if isinstance(value, str) else value for value in ordered]
