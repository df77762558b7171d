"""Goes on with the background responses of dead gateways, and obeys cancellations that other gateways took."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass

from petalgate.api.openai.responses.checkpoint import rebuild
from petalgate.auth.authenticator import Authenticator, BadKeyError
from petalgate.pool.errors import GatewayError, OverloadedError, UnavailableError
from petalgate.pool.generation import Generation
from petalgate.pool.pool import WorkerPool
from petalgate.server.http.response_runner import ResponseRun, ResponseRunner
from petalgate.storage.database import StorageError
from petalgate.storage.keys import KeyRecord
from petalgate.storage.responses import Run, TakenOverError
from petalgate_common.config.settings import GatewaySettings

_log = logging.getLogger(__name__)

# A response fails once this many gateways in a row have died with it.
_MAX_CRASHES = 5
# From this many on, such responses are taken over one at a time, so that the cause does not fail the others too.
_SUSPECT_CRASHES = 3
# A restarted machine must also load its model, so the wait for a worker is this many times --recovery-timeout.
_RECOVERY_TIMEOUTS = 10
_SURVEY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 10


@dataclass
class _Wait:
    """Of an orphan, from when this gateway first saw it until a worker accepts it."""

    since: float
    seen_at: float = 0
    retry_at: float = 0


class ResponseTakeover:
    """Watches the store on the event loop. An orphan stays there, for any gateway, until one has a worker for it."""

    def __init__(
        self,
        settings: GatewaySettings,
        pool: WorkerPool,
        runner: ResponseRunner,
        authenticator: Authenticator,
    ) -> None:
        runner.keeps_checkpoints = True
        self._pool = pool
        self._runner = runner
        self._store = runner.store
        self._auth = authenticator
        self._ping_seconds = settings.ping_interval
        self._wait_seconds = _RECOVERY_TIMEOUTS * settings.recovery_timeout
        self._waits: dict[str, _Wait] = {}
        self._store.on_ended_claim = self._spend_tokens

    async def run(self) -> None:
        is_failing = False
        while True:
            try:
                await self._survey()
                is_failing = False
            except StorageError as error:
                if not is_failing:
                    _log.warning("cannot look for unfinished responses: %s", error)
                is_failing = True
            await asyncio.sleep(_SURVEY_SECONDS)

    async def _survey(self) -> None:
        to_stop, orphans = await self._store.survey()
        now = time.monotonic()
        for run in filter(None, map(self._runner.find, to_stop)):
            # Its last write then ends the response, or finds that another gateway has it.
            run.generation.close()
        self._update_waits(orphans, now)
        for orphan in sorted(orphans, key=lambda orphan: orphan.deaths):
            # A later survey finds the rest, with fresh news of their gateways.
            if self._pool.draining or time.monotonic() - now > 4 * _SURVEY_SECONDS:
                break
            await self._attend(orphan, self._waits[orphan.id])
        await self._store.count_usage()

    def _update_waits(self, orphans: list[Run], now: float) -> None:
        for response_id, wait in list(self._waits.items()):
            run = self._runner.find(response_id)
            wait.seen_at = now if run else wait.seen_at
            # An orphan is out of sight for a moment while another gateway tries it.
            if (run and run.accepted) or now - wait.seen_at > 3 * _MAX_RETRY_SECONDS:
                del self._waits[response_id]
        for orphan in orphans:
            self._waits.setdefault(orphan.id, _Wait(now)).seen_at = now

    async def _attend(self, orphan: Run, wait: _Wait) -> None:
        if orphan.model is None or orphan.cancelled:
            await self._store.end_orphan(orphan)
        elif orphan.deaths >= _MAX_CRASHES:
            await self._give_up(orphan, f"{_MAX_CRASHES} gateways in a row failed while they ran it")
        elif not self._pool.dispatcher.ready(orphan.model):
            if time.monotonic() - wait.since > self._wait_seconds:
                await self._give_up(
                    orphan, self._timed_out(self._pool.dispatcher.why_unavailable(orphan.model))
                )
        elif (
            time.monotonic() >= wait.retry_at
            and min(orphan.deaths, self._store.most_crashes()) < _SUSPECT_CRASHES
            and await self._store.claim(orphan)
        ):
            await self._take_over(orphan.id, wait)

    async def _give_up(self, orphan: Run, reason: str) -> None:
        _log.warning("giving up on response %s: %s", orphan.id, reason)
        await self._store.end_orphan(orphan, f"gave up on the response: {reason}")

    def _timed_out(self, cause: object) -> str:
        return f"its gateway stopped, and no worker took it within {self._wait_seconds:g} s: {cause}"

    async def _take_over(self, response_id: str, wait: _Wait) -> None:
        waited = time.monotonic() - wait.since
        wait.retry_at = time.monotonic() + min(waited / 2, _MAX_RETRY_SECONDS)
        try:
            (await self._resume(response_id)).retry_until = wait.since + self._wait_seconds
        except TakenOverError:
            self._store.hand_on(response_id)
            return
        except StorageError:
            self._store.hand_on(response_id)
            raise
        except (UnavailableError, OverloadedError) as error:
            if waited <= self._wait_seconds or self._pool.draining:
                self._store.hand_on(response_id)
                return
            reason = self._timed_out(error)
        except GatewayError as error:
            reason = f"its gateway stopped, and {error}"
        except Exception:
            _log.exception("cannot rebuild response %s", response_id)
            reason = "its gateway stopped, and another could not rebuild it; that one's log has the cause"
        else:
            _log.info("took over response %s", response_id)
            return
        _log.warning("giving up on response %s: %s", response_id, reason)
        await self._store.end_claimed(response_id, "failed", f"gave up on the response: {reason}")

    async def _resume(self, response_id: str) -> ResponseRun:
        claimed = await self._store.read_claimed(response_id)
        generation, builder = await asyncio.to_thread(rebuild, claimed)
        key = await self._key(claimed.owner)
        self._pool.resume(generation)
        if key:
            generation.stats.key = key.name
            self._count_against_limits(key, generation, has_started=claimed.progress is not None)
        return self._runner.start(
            generation,
            builder,
            claimed.items,
            stored=True,
            ping_seconds=self._ping_seconds,
            checkpoint=claimed.checkpoint,
            stored_events=claimed.events,
        )

    async def _key(self, owner: str) -> KeyRecord | None:
        """Revoking a key does not stop its running responses, so neither does it stop their takeover."""
        with contextlib.suppress(BadKeyError):
            return (await self._auth.by_owner(owner)).key if owner else None
        return None

    async def _spend_tokens(self, owner: str, tokens: int) -> None:
        if key := await self._key(owner):
            self._auth.quotas.spend_tokens(key, tokens, time.monotonic())

    def _count_against_limits(self, key: KeyRecord, generation: Generation, *, has_started: bool) -> None:
        """It was admitted once, so only one that is yet to start can still be refused, as it could have been then."""
        quotas = self._auth.quotas

        def start() -> None:
            try:
                quotas.start(key, generation, time.monotonic())
            except OverloadedError:
                if not has_started:
                    raise

        quotas.open(key, generation)
        generation.on_start = start
        generation.on_end = lambda: quotas.close(key, generation, time.monotonic(), count_usage=False)
