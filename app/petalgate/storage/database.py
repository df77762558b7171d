"""What a store asks of its database, and the SQLite file that is the default one."""

import abc
import asyncio
import contextlib
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

from petalgate.pool.errors import GatewayError
from petalgate_common.errors import StartupError, TemporaryError

_T = TypeVar("_T")

_LOCK_SECONDS = 10

# For each version from 1 on, the statements that lead to it from the one before.
Formats = Sequence[Sequence[str]]


class StorageError(GatewayError):
    pass


class DatabaseAwayError(StorageError):
    """PostgreSQL is unreachable, restarting or not answering in time, so a later try may succeed.

    The transaction may have been committed all the same. Whatever is tried again must be idempotent.
    """


class FileLockedError(StorageError):
    """Another connection is writing to the SQLite file."""


@contextlib.contextmanager
def fatal_storage_errors() -> Iterator[None]:
    """For a command, or a gateway that is starting, which has no request to fail instead."""
    try:
        yield
    except StorageError as error:
        option = "--database" if str(error).startswith("the database") else "--data-dir"
        kind = TemporaryError if isinstance(error, DatabaseAwayError) else StartupError
        raise kind(f"{error}; mend that, or change {option}") from error


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...


class Connection(Protocol):
    """The part of `sqlite3.Connection` that both back ends have. Rows are tuples.

    Placeholders are `?` with a sequence, or `:name` with a dict. `bytes` go in a BLOB or BYTEA column. So must
    a user's text, since PostgreSQL's TEXT holds no NUL and no lone surrogate: in a `str` they become U+FFFD.
    On PostgreSQL an error ends the transaction, so use ON CONFLICT and `rowcount` instead of catching one.
    """

    def execute(self, sql: str, values: Any = (), /) -> Cursor: ...

    def executemany(self, sql: str, rows: Iterable[Any], /) -> Cursor: ...


class Backend(abc.ABC):
    """One store's tables, in SQLite or PostgreSQL. `storage/schema.py:open_database` makes one.

    Its methods are called on an event loop, and `work` runs on one of its threads. They raise `StorageError`,
    or whatever `work` raises. Work that has been handed over runs even if its caller is cancelled.
    """

    dialect: Literal["sqlite", "postgres"]
    # An SQL expression for the database's clock, in seconds since 1970. Gateways' own clocks may differ.
    now_sql: str
    # Ends a SELECT whose rows no other transaction may change before this one ends. See `lock`.
    for_update_sql: str

    @abc.abstractmethod
    async def call(self, work: Callable[[Connection], _T], absent: _T, *, make: bool = False) -> _T:
        """Runs `work` once, as one transaction, which is rolled back if it raises.

        If there is no SQLite file, `make` creates it; else `absent` is returned. PostgreSQL's tables are always
        created. There the isolation is READ COMMITTED, and `work` may not pause for seconds between statements.
        """

    @abc.abstractmethod
    async def read(self, work: Callable[[Connection], _T], absent: _T) -> _T:
        """Runs `work` on a read-only snapshot that has every `call` which has returned.

        It has its own connection, so it waits for no write, except in an SQLite file with a rollback journal.
        """

    async def execute(self, sql: str, values: Any = ()) -> list[Any]:
        """A `call` of one statement, which returns rows. On PostgreSQL it takes a single round trip."""
        return await self.call(lambda db: db.execute(sql, values).fetchall(), [])

    @abc.abstractmethod
    def lock(self, db: Connection, name: str) -> None:
        """Until its end, keeps out other transactions that lock `name`; in SQLite, all writers.

        SQLite begins a transaction only at the first write, so `work` that reads and then writes calls this first.
        """

    @abc.abstractmethod
    async def close(self) -> None:
        """Closes the connections. A later call opens them again."""


class _FileConnection:
    """A connection to an SQLite file, and the one thread that uses it."""

    def __init__(self, name: str, lock_seconds: float = _LOCK_SECONDS) -> None:
        self.lock_seconds = lock_seconds
        self.thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self.connection: sqlite3.Connection | None = None
        self.inode = 0

    def close(self) -> None:
        if self.connection:
            self.connection.close()
            self.connection = None


class Database(Backend):
    """An SQLite file, with a thread for writes and others for reads, so that the event loop never waits for the disk.

    The file is created by the first write. Several processes may share it. Calls run in the order given.
    """

    dialect = "sqlite"
    now_sql = "((julianday('now') - 2440587.5) * 86400.0)"
    for_update_sql = ""

    def __init__(self, path: Path, pragmas: str, formats: Formats) -> None:
        self._path = path
        self._pragmas = pragmas
        self._formats = formats
        self._writer = _FileConnection(path.stem)
        self._reader = _FileConnection(f"{path.stem}-read")
        self._instant_reader = _FileConnection(f"{path.stem}-read", lock_seconds=0)

    async def call(self, work: Callable[[sqlite3.Connection], _T], absent: _T, *, make: bool = False) -> _T:
        return await self._run(self._writer, work, absent, make)

    async def read(self, work: Callable[[sqlite3.Connection], _T], absent: _T, *, wait: bool = True) -> _T:
        """Without `wait`, a write to a file with a rollback journal raises `FileLockedError` at once."""

        def read(db: sqlite3.Connection) -> _T:
            db.execute("BEGIN")
            return work(db)

        return await self._run(self._reader if wait else self._instant_reader, read, absent, make=False)

    def lock(self, db: Connection, name: str) -> None:
        if isinstance(db, sqlite3.Connection) and not db.in_transaction:
            db.execute("BEGIN IMMEDIATE")

    async def close(self) -> None:
        for each in (self._instant_reader, self._reader, self._writer):
            await asyncio.get_running_loop().run_in_executor(each.thread, each.close)

    async def _run(
        self, using: _FileConnection, work: Callable[[sqlite3.Connection], _T], absent: _T, make: bool
    ) -> _T:
        def run() -> _T:
            try:
                inode = self._path.stat().st_ino if self._path.exists() else None
                # The file may have been deleted, or restored from a copy.
                if inode != using.inode:
                    using.close()
                if inode is None and not make:
                    return absent
                using.connection = using.connection or self._connect(using)
                with using.connection:
                    return work(using.connection)
            except (sqlite3.Error, OSError) as error:
                is_locked = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
                raise (FileLockedError if is_locked else StorageError)(
                    f"cannot use {self._path.name}: {error}"
                ) from error

        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(using.thread, run))

    def _connect(self, using: _FileConnection) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        if not self._path.exists():
            self._path.touch(mode=0o600)
        using.inode = self._path.stat().st_ino
        database = sqlite3.connect(self._path, timeout=using.lock_seconds)
        try:
            outdated = self._version(database) < len(self._formats)
            database.executescript(self._pragmas)
            if outdated:
                with database:
                    database.execute("BEGIN IMMEDIATE")
                    # Another process may have got here first.
                    for statements in self._formats[self._version(database) :]:
                        for statement in statements:
                            database.execute(statement)
                    database.execute(f"PRAGMA user_version = {len(self._formats)}")
            if using is not self._writer:
                database.execute("PRAGMA query_only = ON")
        except BaseException:
            database.close()
            raise
        return database

    def _version(self, database: sqlite3.Connection) -> int:
        version: int = database.execute("PRAGMA user_version").fetchone()[0]
        if not 0 <= version <= len(self._formats):
            raise sqlite3.DatabaseError(f"its format, {version}, needs a newer Petalgate")
        return version
