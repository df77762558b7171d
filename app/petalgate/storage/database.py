"""An SQLite file with a format version and migrations."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from petalgate.pool.errors import GatewayError
from petalgate_common.errors import StartupError

_T = TypeVar("_T")

_LOCK_SECONDS = 10


class StorageError(GatewayError):
    pass


@contextlib.contextmanager
def fatal_storage_errors() -> Iterator[None]:
    """For a command, or a gateway that is starting, which has no request to fail instead."""
    try:
        yield
    except StorageError as error:
        raise StartupError(f"{error}; mend that, or change --data-dir") from error


class Database:
    """Owns one connection and the thread that uses it, so that the event loop never waits for the disk.

    The file is created by the first write. Several processes may share it.
    """

    def __init__(self, path: Path, pragmas: str, formats: Sequence[Sequence[str]]) -> None:
        """`formats` has, for each version from 1 on, the statements that lead to it from the one before."""
        self._path = path
        self._pragmas = pragmas
        self._formats = formats
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=path.stem)
        self._connection: sqlite3.Connection | None = None
        self._inode = 0

    async def call(self, work: Callable[[sqlite3.Connection], _T], absent: _T, *, make: bool = False) -> _T:
        """Runs `work` as one transaction. If there is no file, `make` creates it; else `absent` is returned."""

        def run() -> _T:
            try:
                inode = self._path.stat().st_ino if self._path.exists() else None
                # The file may have been deleted, or restored from a copy.
                if self._connection and inode != self._inode:
                    self._connection.close()
                    self._connection = None
                if inode is None and not make:
                    return absent
                self._connection = self._connection or self._connect()
                with self._connection:
                    return work(self._connection)
            except (sqlite3.Error, OSError) as error:
                raise StorageError(f"cannot use {self._path.name}: {error}") from error

        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, run))

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        if not self._path.exists():
            self._path.touch(mode=0o600)
        self._inode = self._path.stat().st_ino
        database = sqlite3.connect(self._path, timeout=_LOCK_SECONDS)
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
        except BaseException:
            database.close()
            raise
        return database

    def _version(self, database: sqlite3.Connection) -> int:
        version: int = database.execute("PRAGMA user_version").fetchone()[0]
        if not 0 <= version <= len(self._formats):
            raise sqlite3.DatabaseError(f"its format, {version}, needs a newer Petalgate")
        return version
