"""Takes each key's usage from memory to the store, exactly once."""

import asyncio
import logging
import secrets
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from petalgate.auth.quota import Quotas
from petalgate.storage.daily_usage import DailyUsage
from petalgate.storage.database import StorageError
from petalgate.storage.keys import KeyStore, UsageBatch
from petalgate_common.errors import StartupError
from petalgate_common.files import write_private

_log = logging.getLogger(__name__)

_SAVE_SECONDS = 1


class _Spooled(BaseModel):
    # A batch of format 1 has no days and models.
    format: Literal[1, 2] = 2
    batches: list[UsageBatch]


class UsageWriter:
    """Owns the usage that has left `Quotas.unsaved` and is not known to be stored. Called on the event loop.

    A batch that failed is sent again unchanged, so PostgreSQL can tell if it has it already. Later usage adds
    up in `Quotas.unsaved` meanwhile, which takes one entry for each key, and one for each of its days and models.
    """

    def __init__(self, store: KeyStore, quotas: Quotas, spool: Path | None) -> None:
        """In the folder `spool`, a gateway that stops while PostgreSQL is away leaves its batches to the next."""
        self._store = store
        self._quotas = quotas
        self._spool = spool
        self._id = secrets.token_hex(8)
        self._count = 0
        self._batches: list[UsageBatch] = []
        self._lock = asyncio.Lock()
        self._is_failing = False

    async def run(self) -> None:
        has_read_spool = False
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            # Shielded, since a write goes on when its caller is cancelled, and its result must be noted.
            if await asyncio.shield(self._save()) and not has_read_spool:
                has_read_spool = await self._save_spooled()

    async def flush(self) -> None:
        """Stores all usage so far, or else leaves it in the spool."""
        if await asyncio.shield(self._save()) or not self._spool:
            return
        self._add_batch()
        try:
            text = _Spooled(batches=self._batches).model_dump_json()
            await asyncio.to_thread(write_private, self._spool / f"{self._id}.json", text)
        except StartupError as error:
            _log.error("the keys' latest usage cannot be kept: %s", error)
        else:
            _log.warning("the keys' latest usage waits in %s for the next start", self._spool)

    def _add_batch(self) -> None:
        if self._quotas.unsaved:
            self._count += 1
            daily = [DailyUsage(*group, *usage) for group, usage in self._quotas.unsaved_daily.items()]
            self._batches.append(UsageBatch(self._id, self._count, self._quotas.unsaved, daily))
            self._quotas.unsaved, self._quotas.unsaved_daily = {}, {}

    async def _save(self) -> bool:
        async with self._lock:
            try:
                await self._send_batches()
                self._add_batch()
                await self._send_batches()
            except StorageError as error:
                if not self._is_failing:
                    _log.warning("the keys' usage is kept in memory for now: %s", error)
                self._is_failing = True
            else:
                self._is_failing = False
            return not self._is_failing

    async def _send_batches(self) -> None:
        while self._batches:
            await self._store.add_batch(self._batches[0])
            del self._batches[0]

    async def _save_spooled(self) -> bool:
        """Returns whether it is done. Two gateways may read the same file, since a batch counts once."""
        spool = self._spool
        for path in await asyncio.to_thread(lambda: list(spool.glob("*.json"))) if spool else []:
            try:
                for batch in _Spooled.model_validate_json(await asyncio.to_thread(path.read_bytes)).batches:
                    await self._store.add_batch(batch)
                await asyncio.to_thread(path.unlink)
            except StorageError:
                return False
            except FileNotFoundError:
                pass
            except (OSError, ValueError) as error:
                _log.warning("cannot add the usage in %s: %s", path, error)
        return True
