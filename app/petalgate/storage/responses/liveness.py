"""How the gateways that share a store tell which of them have died: by file locks, or by leases."""

import abc
import asyncio
import contextlib
import time
from collections.abc import Set
from pathlib import Path

from filelock import FileLock, Timeout

from petalgate.storage.database import Backend, Connection, StorageError

LEASE_SECONDS = 10
_RENEW_SECONDS = 1
# A longer gap between two renewals may have been an outage of the database.
_GAP_SECONDS = LEASE_SECONDS / 2


class Liveness(abc.ABC):
    """One gateway's sign of life. Methods that take a connection run on the database's thread."""

    @abc.abstractmethod
    def hold(self, db: Connection) -> None:
        """Called in the transaction that gives this gateway a response, after its first write."""

    @abc.abstractmethod
    def dead(self, db: Connection, gateways: Set[str]) -> set[str]: ...

    @abc.abstractmethod
    def prune(self, db: Connection) -> None:
        """Removes what dead gateways have left. In SQLite, the caller holds the write lock."""

    @abc.abstractmethod
    async def run(self) -> None: ...

    @abc.abstractmethod
    async def close(self) -> None: ...


class FileLocks(Liveness):
    """For one data folder. The system releases a lock when its process dies, but not when it is frozen."""

    def __init__(self, folder: Path, gateway_id: str) -> None:
        self._folder = folder
        self._lock = FileLock(folder / f"{gateway_id}.lock", thread_local=False)

    def hold(self, db: Connection) -> None:
        # The transaction's write lock keeps out `prune`, which could delete the new lock file.
        if not self._lock.is_locked:
            self._lock.acquire()

    def dead(self, db: Connection, gateways: Set[str]) -> set[str]:
        dead = {gateway for gateway in gateways if not (self._folder / f"{gateway}.lock").exists()}
        for gateway in gateways - dead:
            with contextlib.suppress(Timeout), FileLock(self._folder / f"{gateway}.lock", blocking=False):
                dead.add(gateway)
        return dead

    def prune(self, db: Connection) -> None:
        for path in self._folder.glob("*.lock"):
            with contextlib.suppress(Timeout), FileLock(path, blocking=False):
                path.unlink()

    async def run(self) -> None:
        await asyncio.Event().wait()

    async def close(self) -> None:
        self._lock.release()


class Leases(Liveness):
    """For PostgreSQL, by its clock. A gateway that has not renewed its lease for `LEASE_SECONDS` is dead.

    An outage lets every lease expire. So only a gateway that has itself renewed throughout that time judges others.
    """

    def __init__(self, database: Backend, gateway_id: str) -> None:
        """It owns `database`, whose connection no other write can hold up."""
        self._database = database
        self._gateway_id = gateway_id
        self._renewed_at = -float("inf")
        self._had_error = False

    def hold(self, db: Connection) -> None:
        # Else a gateway that has just started or thawed would lose the response at once.
        if time.monotonic() - self._renewed_at > _GAP_SECONDS:
            self._renew(db)

    def dead(self, db: Connection, gateways: Set[str]) -> set[str]:
        if not gateways:
            return set()
        now = self._database.now_sql
        rows = db.execute(f"SELECT id, {now} - renewed, {now} - since FROM gateways").fetchall()
        alive = {gateway: (silent, steady) for gateway, silent, steady in rows if silent <= LEASE_SECONDS}
        silent, steady = alive.get(self._gateway_id, (0, 0))
        may_judge = not self._had_error and silent <= _GAP_SECONDS and steady > LEASE_SECONDS
        return set(gateways - alive.keys()) if may_judge else set()

    def prune(self, db: Connection) -> None:
        db.execute(f"DELETE FROM gateways WHERE renewed < {self._database.now_sql} - 3600")

    async def run(self) -> None:
        while True:
            started = time.monotonic()
            try:
                await self._database.call(self._renew, None)
                self._renewed_at, self._had_error = started, False
            except StorageError:
                # The store's other calls meet the same fault, and log it.
                self._had_error = True
            await asyncio.sleep(_RENEW_SECONDS)

    async def close(self) -> None:
        await self._database.close()

    def _renew(self, db: Connection) -> None:
        now = self._database.now_sql
        db.execute(
            f"INSERT INTO gateways VALUES (?, {now}, {now}) ON CONFLICT (id) DO UPDATE SET renewed = excluded.renewed, "
            f"since = CASE WHEN ? OR excluded.renewed - gateways.renewed > {_GAP_SECONDS} "
            "THEN excluded.since ELSE gateways.since END",
            (self._gateway_id, self._had_error),
        )
