"""Copies SQLite files that gateways are writing, all as they were at one moment."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

from petalgate_common.errors import StartupError

_LOCK_SECONDS = 30
# Its rollback journal makes writers wait for a reader, so it is copied first and let go at once.
_KEYS = "keys.sqlite3"


def copy_databases(copies: Mapping[Path, Path]) -> None:
    """`copies` maps each file to where it goes. None is migrated.

    A background response's usage moves from one file to the other. The keys cannot change from their first read
    until the other snapshots have begun, so the copies hold that usage once.
    """
    with contextlib.ExitStack() as stack:
        sources = {}
        for path in sorted(copies, key=lambda path: path.name != _KEYS):
            with _explained(path):
                uri = f"{path.absolute().as_uri()}?mode=rw"
                source = sources[path] = sqlite3.connect(uri, timeout=_LOCK_SECONDS, uri=True)
                stack.callback(source.close)
                # `backup` would wait for a lock without end, and a query gives up.
                source.execute("BEGIN")
                source.execute("SELECT count(*) FROM sqlite_master").fetchall()
        for path, source in sources.items():
            with _explained(path), contextlib.closing(sqlite3.connect(copies[path])) as copy:
                copy.execute("PRAGMA synchronous = OFF")
                source.backup(copy)
                source.close()
    for path, target in copies.items():
        with _explained(path), contextlib.closing(sqlite3.connect(target)) as copy:
            if (problem := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(f"it is damaged: {' '.join(problem.split())}")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise StartupError(f"cannot copy {path}: {error}") from error
