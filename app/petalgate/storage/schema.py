"""A store's tables in both dialects, and the choice between SQLite and PostgreSQL."""

from dataclasses import dataclass
from pathlib import Path

from petalgate.storage.database import Backend, Database, Formats
from petalgate_common.errors import StartupError


@dataclass(frozen=True)
class Schema:
    """Each dialect counts its versions by itself. A version that was released never changes: append one."""

    # The file is NAME.sqlite3, and PostgreSQL's version is this row of `petalgate_formats`.
    name: str
    sqlite_pragmas: str
    sqlite: Formats
    postgres: Formats
    # On PostgreSQL, where all stores share a database: those whose tables this one's transactions also use.
    uses: tuple["Schema", ...] = ()


def open_database(schema: Schema, folder: Path, url: str | None = None, *, writers: int = 1) -> Backend:
    """PostgreSQL if there is a `url`, else a file in `folder`. The first call connects and migrates.

    With one of `writers`, calls run in the order given, as they always do in SQLite. With more, PostgreSQL
    runs that many at once, so calls that overlap may commit in any order.
    """
    if url is None:
        return Database(folder / f"{schema.name}.sqlite3", schema.sqlite_pragmas, schema.sqlite)
    try:
        from petalgate.storage.postgres import PostgresDatabase
    except ImportError as error:
        advice = 'run pip install ".[postgres]" in Petalgate\'s folder'
        raise StartupError(f"--database needs psycopg ({str(error).splitlines()[0]}); {advice}") from error
    return PostgresDatabase(url, {each.name: each.postgres for each in (*schema.uses, schema)}, writers)
