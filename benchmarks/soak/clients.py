"""The clients of a soak. Each checks what it gets, and accepts a failure only where a fault explains it."""

import asyncio
import contextlib
import itertools
import json
import random
import time

import aiohttp

from benchmarks.soak.cases import (
    BrokenStreamError,
    Case,
    Event,
    Outcome,
    chat_outcome,
    is_last,
    make_cases,
    read_events,
    response_outcome,
)
from benchmarks.soak.deployment import Deployment, GatewayPort
from benchmarks.soak.journal import Journal
from benchmarks.soak.usage import RECONNECT_SECONDS, Account

# A request that has not ended by then counts as lost.
_LOST_SECONDS = 300
# A follower that hears nothing for this long asks the other gateway.
_SILENCE_SECONDS = 8


class _RefusedError(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"{status} {text}")
        self.status = status
        self.database_away = status == 503 and json.loads(text)["error"]["code"] == "database_unavailable"


_FAILURES = (aiohttp.ClientError, TimeoutError, BrokenStreamError, _RefusedError)


class Clients:
    def __init__(
        self, deployment: Deployment, journal: Journal, session: aiohttp.ClientSession, draw: random.Random
    ) -> None:
        self._deployment, self._journal, self._session, self._draw = deployment, journal, session, draw
        self._cases = list(make_cases())
        # By the name of the case, from the first run, which no fault disturbs.
        self.expected: dict[str, Outcome] = {}
        # The events that each response's client received.
        self._received: dict[str, list[Event]] = {}
        self._numbers = itertools.count()

    async def run_every_case(self) -> None:
        ports = itertools.cycle(self._deployment.ports)
        await asyncio.gather(*(self._run(case, next(ports)) for case in self._cases))
        if missing := [case.name for case in self._cases if case.name not in self.expected]:
            raise RuntimeError(f"{missing} failed with no fault")
        if uncalled := [
            name for name, outcome in self.expected.items() if "tool" in name and not outcome.calls
        ]:
            raise RuntimeError(f"{uncalled} made no tool call, so they would check none")

    async def keep_asking(self, deadline: float) -> None:
        while time.monotonic() < deadline:
            # As many plain requests as background ones.
            background = self._draw.random() < 0.5
            case = self._draw.choice([case for case in self._cases if case.background == background])
            port = self._draw.choice(self._deployment.ports)
            if not background and self._draw.random() < 0.15:
                await self._leave_early(case, port)
            else:
                await self._run(case, port)

    async def check_stored(self) -> None:
        """Reads every response again, and finishes those whose id never reached their client."""
        stored = await asyncio.to_thread(self._deployment.stored_responses)
        for response_id in sorted(stored - self._received.keys()):
            self._journal.counts["background: id never received"] += 1
            self._received[response_id] = []
            await self._finish(response_id, None, self._deployment.ports[0])
        for (response_id, received), port in zip(
            self._received.items(), itertools.cycle(self._deployment.ports)
        ):
            try:
                events: list[Event] = []
                await self._read_more(port, response_id, events)
                if events != received:
                    raise BrokenStreamError("its stored events are not those that its client received")
            except _FAILURES as error:
                self._journal.violation(f"{response_id}, read again from {port.name}: {error!r}")

    async def _run(self, case: Case, port: GatewayPort) -> None:
        await (self._background if case.background else self._plain)(case, port)

    async def _plain(self, case: Case, port: GatewayPort) -> None:
        account, request_id, started = port.account, self._request_id(), time.monotonic()
        try:
            outcome = await self._chat(case, port, account, request_id)
        except _FAILURES as error:
            if (
                not isinstance(error, _RefusedError | aiohttp.ClientConnectorError)
                and case.name in self.expected
            ):
                account.broken.append(self.expected[case.name].usage)
            await self._explain(f"{request_id} ({case.name})", error, port, started)
        else:
            account.finished.append((time.monotonic(), outcome.usage))
            self._compare(request_id, case, outcome)

    async def _leave_early(self, case: Case, port: GatewayPort) -> None:
        account, request_id, started = self._deployment.leaving, self._request_id(), time.monotonic()
        account.broken.append(self.expected[case.name].usage)
        try:
            async with asyncio.timeout(self._draw.uniform(0, 5)) as patience:
                self._compare(request_id, case, await self._chat(case, port, account, request_id))
        except _FAILURES as error:
            if patience.expired():
                self._journal.counts["clients that left"] += 1
            else:
                await self._explain(f"{request_id} ({case.name})", error, port, started)

    async def _chat(self, case: Case, port: GatewayPort, account: Account, request_id: str) -> Outcome:
        url = f"{port.url}/v1/chat/completions"
        async with asyncio.timeout(_LOST_SECONDS):
            async with await self._send(
                "POST", url, account, {"X-Request-Id": request_id}, json=case.body
            ) as reply:
                return chat_outcome([event async for event in read_events(reply)])

    async def _background(self, case: Case, port: GatewayPort) -> None:
        request_id, started, events = self._request_id(), time.monotonic(), []
        account, url = self._deployment.background, f"{port.url}/v1/responses"
        try:
            async with asyncio.timeout(_LOST_SECONDS):
                sent = self._send("POST", url, account, {"X-Request-Id": request_id}, json=case.body)
                async with await sent as reply:
                    await _take(reply, events, self._draw.randint(1, 60), silence_after_first=True)
            if not events:
                raise BrokenStreamError("it ended before its first event")
        except _FAILURES as error:
            if not events:
                await self._explain(f"{request_id} ({case.name})", error, port, started)
                return
        response_id = json.loads(events[0].data)["response"]["id"]
        self._received[response_id] = events
        await self._finish(response_id, case, port)

    async def _finish(self, response_id: str, case: Case | None, port: GatewayPort) -> None:
        """Follows a response to its end, changing gateways every few events and after each failure."""
        events, ports, failure = self._received[response_id], self._deployment.ports, None
        try:
            async with asyncio.timeout(_LOST_SECONDS):
                while not (events and is_last(events[-1])):
                    port, started = ports[1 - ports.index(port)], time.monotonic()
                    self._journal.counts["background: resumed by event id"] += 1
                    try:
                        await self._read_more(port, response_id, events, self._draw.randint(5, 100))
                    except _FAILURES as error:
                        failure = error
                        if isinstance(error, _RefusedError) and not self._cause(error, port, started):
                            raise
                        await asyncio.sleep(0.5)
            outcome = response_outcome(events)
        except _FAILURES as error:
            self._journal.violation(
                f"{response_id} is lost after {len(events)} events: {error!r}; its last failure was {failure!r}"
            )
            return
        self._deployment.background.finished.append((time.monotonic(), outcome.usage))
        if case:
            self._compare(response_id, case, outcome)
        elif outcome not in self.expected.values():
            self._journal.violation(f"{response_id} equals no undisturbed run: {outcome}")

    async def _read_more(
        self, port: GatewayPort, response_id: str, events: list[Event], count: int | None = None
    ) -> None:
        url, headers = f"{port.url}/v1/responses/{response_id}?stream=true", {}
        if events:
            headers["Last-Event-ID"] = str(events[-1].id)
        async with asyncio.timeout(_SILENCE_SECONDS):
            reply = await self._send("GET", url, self._deployment.background, headers)
        async with reply:
            await _take(reply, events, count)

    async def _send(
        self, method: str, url: str, account: Account, headers: dict[str, str], **options: object
    ) -> aiohttp.ClientResponse:
        headers = {"Authorization": f"Bearer {account.key}", **headers}
        reply = await self._session.request(method, url, headers=headers, **options)
        if reply.status != 200:
            async with reply:
                raise _RefusedError(reply.status, await reply.text())
        return reply

    def _cause(self, error: Exception, port: GatewayPort, started: float) -> str | None:
        """The fault that explains the failure of a request which began at `started`."""
        now = time.monotonic()
        if isinstance(error, _RefusedError) and error.database_away:
            away = self._deployment.database_was_away(started, RECONNECT_SECONDS)
            # A gateway that was frozen in a transaction has lost its session.
            frozen = any(outage.overlaps(started, now) for outage in port.freezes)
            return "refused while the database was away" if away or frozen else None
        kills = [outage for outage in port.kills if outage.overlaps(started, now)]
        if isinstance(error, _RefusedError | aiohttp.ClientConnectorError):
            # `up` keeps the port of gateway A open, and its new gateway accepts only when it can serve.
            unavailable = getattr(error, "status", 503) == 503
            return "refused while gateway B restarted" if kills and unavailable and port.name == "B" else None
        return "broken with their own gateway" if kills and not isinstance(error, TimeoutError) else None

    async def _explain(self, request: str, error: Exception, port: GatewayPort, started: float) -> None:
        if cause := self._cause(error, port, started):
            self._journal.counts[cause] += 1
        else:
            self._journal.violation(f"{request} failed on gateway {port.name}, which lived: {error!r}")
        await asyncio.sleep(1)

    def _compare(self, name: str, case: Case, outcome: Outcome) -> None:
        self._journal.counts[f"finished, {case.name.rpartition('-')[0]}"] += 1
        if outcome != (expected := self.expected.setdefault(case.name, outcome)):
            self._journal.violation(f"{name} ({case.name}) gave\n  {outcome}\nand undisturbed\n  {expected}")

    def _request_id(self) -> str:
        return f"soak-{next(self._numbers)}"


async def _take(
    reply: aiohttp.ClientResponse,
    events: list[Event],
    count: int | None,
    *,
    silence_after_first: bool = False,
) -> None:
    """Appends up to `count` stored events. Raises `TimeoutError` at a silence."""
    loop, wanted = asyncio.get_running_loop(), count and len(events) + count
    async with (
        asyncio.timeout(None if silence_after_first else _SILENCE_SECONDS) as silence,
        contextlib.aclosing(read_events(reply)) as stream,
    ):
        async for event in stream:
            if event.id is not None:
                silence.reschedule(loop.time() + _SILENCE_SECONDS)
                events.append(event)
                if len(events) == wanted:
                    return
