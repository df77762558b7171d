"""The faults of a soak. Each kind of process has one at a time, so the model can always be served."""

import asyncio
import contextlib
import random
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial

import psutil

from benchmarks.soak.deployment import RECOVERY_SECONDS, Deployment
from benchmarks.soak.journal import Journal, Outage
from benchmarks.soak.usage import saved_before

# The least time between two faults of one kind, which bounds the number of a gateway's runs.
MIN_PAUSE_SECONDS = 5
# `up` gives up on a child that keeps ending within 10 s of serving.
_MIN_AGE_SECONDS = 20


class Faults:
    def __init__(self, deployment: Deployment, journal: Journal, draw: random.Random) -> None:
        self._deployment, self._journal, self._draw = deployment, journal, draw
        self._spared: Collection[int] = ()
        # Kills and freezes take turns, so that a short run has both.
        self._killed_last: dict[str, bool] = {}

    async def run(self, deadline: float, spared: Collection[int]) -> None:
        """The processes in `spared` are only ever frozen."""
        self._spared = spared
        await asyncio.gather(
            self._repeat("workers", partial(self._model_process, "workers"), 20, deadline),
            self._repeat("nodes", partial(self._model_process, "nodes"), 15, deadline),
            self._repeat("gateways", self._gateway, 20, deadline),
            self._repeat("the database", self._database, 60, deadline),
        )

    async def _repeat(
        self, name: str, fault: Callable[[], Awaitable[None]], max_pause_seconds: float, deadline: float
    ) -> None:
        while (left := deadline - time.monotonic()) > MIN_PAUSE_SECONDS:
            await asyncio.sleep(self._draw.uniform(MIN_PAUSE_SECONDS, min(max_pause_seconds, left)))
            try:
                await fault()
            except TimeoutError:
                self._journal.violation(f"{name} did not recover within {RECOVERY_SECONDS} s")
                raise

    async def _model_process(self, role: str) -> None:
        members = (await self._deployment.wait_whole(role))[role]
        victim = self._choose(
            role, [each["pid"] for each in members if each["active"]] or [members[0]["pid"]]
        )
        if self._kills(role, victim):
            self._kill(role, victim)
        else:
            await self._freeze(role, victim, self._draw.uniform(2, 15))
        await asyncio.sleep(2)
        await self._deployment.wait_whole(role)

    async def _gateway(self) -> None:
        deployment = self._deployment
        ports = {deployment.gateway_process(port).pid: port for port in deployment.ports}
        victim = self._choose("gateways", list(ports))
        port, outage = ports[victim.pid], Outage()
        if self._kills("gateways", victim):
            self._kill("gateways", victim, f" {port.name}")
            port.kills.append(outage)
            port.account.certain_until = saved_before(
                outage.start, port.freezes + deployment.database_outages
            )
            port.account = next(deployment.unused_accounts)
        else:
            port.freezes.append(outage)
            # Some are long enough for the other gateway to take its responses over.
            await self._freeze("gateways", victim, self._draw.uniform(2, 25), f" {port.name}")
        await deployment.bring_back(port)
        outage.end = time.monotonic()

    async def _database(self) -> None:
        crash, seconds, postgres = (
            self._draw.random() < 0.5,
            self._draw.uniform(0, 12),
            self._deployment.postgres,
        )
        self._journal.counts["restarts of the database"] += 1
        self._journal.say(f"{'crashing' if crash else 'stopping'} the database for {seconds:.0f} s")
        self._deployment.database_outages.append(outage := Outage())
        await asyncio.to_thread(postgres.stop, crash=crash)
        await asyncio.sleep(seconds)
        await asyncio.to_thread(postgres.start)
        outage.end = time.monotonic()

    def _choose(self, role: str, pids: list[int]) -> psutil.Process:
        """One that may be killed, if it is the turn of a kill and there is one."""
        processes = [psutil.Process(pid) for pid in pids]
        return self._draw.choice([each for each in processes if self._kills(role, each)] or processes)

    def _kills(self, role: str, process: psutil.Process) -> bool:
        is_young = time.time() - process.create_time() < _MIN_AGE_SECONDS
        return not (self._killed_last.get(role) or is_young or process.pid in self._spared)

    def _kill(self, role: str, victim: psutil.Process, name: str = "") -> None:
        self._killed_last[role] = True
        self._journal.counts[f"kills of {role}"] += 1
        self._journal.say(f"killing {role[:-1]}{name}, process {victim.pid}")
        victim.kill()

    async def _freeze(self, role: str, victim: psutil.Process, seconds: float, name: str = "") -> None:
        self._killed_last[role] = False
        self._journal.counts[f"freezes of {role}"] += 1
        self._journal.say(f"freezing {role[:-1]}{name}, process {victim.pid}, for {seconds:.0f} s")
        victim.suspend()
        try:
            await asyncio.sleep(seconds)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.resume()
