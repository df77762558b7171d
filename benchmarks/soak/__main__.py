"""Plain, tool-calling and background requests go through two gateways on PostgreSQL, while gateways, workers and
nodes are killed and frozen and the database restarts. Exits with 1 if any of these did not hold:

- no background response is lost, and its client gets each event once;
- a plain stream breaks only when its own gateway is killed;
- every finished reply equals an undisturbed run's;
- each key's usage adds up, within the bounds that usage.py states;
- memory and descriptors do not grow.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time

import psutil

from benchmarks import load
from benchmarks.soak.clients import Clients
from benchmarks.soak.deployment import Deployment
from benchmarks.soak.faults import MIN_PAUSE_SECONDS, Faults
from benchmarks.soak.footprint import growth
from benchmarks.soak.journal import Journal
from benchmarks.soak.usage import RECONNECT_SECONDS, SAVE_SECONDS
from petalgate_common.async_tasks import race
from tests.support.cluster import Launcher
from tests.support.postgres import Postgres

_CLIENTS = 12
# In this part of the run any process may be killed. The first footprint comes after it, when caches and
# allocators have seen the load and the faults.
_WARM_UP_SHARE = 0.25
_PROGRESS_SECONDS = 30
# A run of this length must have used each kind of recovery.
_THOROUGH_SECONDS = 600


async def _soak(deployment: Deployment, journal: Journal, seconds: float, draw: random.Random) -> None:
    async with load.open_session() as session:
        clients, faults = Clients(deployment, journal, session, draw), Faults(deployment, journal, draw)

        async def disturb(seconds: float, spared: dict[str, int]) -> None:
            deadline = time.monotonic() + seconds
            async with asyncio.TaskGroup() as group:
                group.create_task(faults.run(deadline, spared.values()))
                for _ in range(_CLIENTS):
                    group.create_task(clients.keep_asking(deadline))

        async def settle() -> dict:
            """The same load before each footprint, so that restarted processes are as warm as the others."""
            await deployment.wait_whole("workers")
            await deployment.wait_whole("nodes")
            while deployment.database_was_away(time.monotonic(), RECONNECT_SECONDS):  # noqa: ASYNC110
                await asyncio.sleep(0.5)
            await clients.check_stored()
            await clients.run_every_case()
            await asyncio.sleep(SAVE_SECONDS)
            await _check_usage(deployment, journal)
            return await deployment.status()

        await deployment.bring_back(deployment.ports[1])
        journal.say("the undisturbed run")
        await clients.run_every_case()
        await disturb(seconds * _WARM_UP_SHARE, {})
        journal.say("the first footprint")
        status = await settle()
        # The oldest have seen the most load.
        lasting = {
            role[:-1]: min(
                (each["pid"] for each in status[role]), key=lambda pid: psutil.Process(pid).create_time()
            )
            for role in ("workers", "nodes")
        }
        lasting["gateway"] = deployment.gateway_process(deployment.ports[0]).pid
        before = deployment.footprint(lasting, status)
        await disturb(seconds * (1 - _WARM_UP_SHARE), lasting)
        journal.say("the last footprint")
        after = deployment.footprint(lasting, await settle())
    for name, figure in before.items():
        journal.say(f"{name}: {figure} before, {after[name]} after")
    for problem in growth(before, after):
        journal.violation(problem)
    recoveries = {
        "responses taken over": len(deployment.log_lines("took over response")),
        "tokens replayed on a lost span alone": deployment.replayed_tokens(),
    }
    journal.counts.update(recoveries)
    for name, count in recoveries.items():
        if not count and seconds >= _THOROUGH_SECONDS:
            journal.violation(f"there were no {name}, so that recovery was not tried")
    for line in deployment.log_lines("Traceback")[:10]:
        journal.violation(f"a process logged an exception: {line}")


async def _check_usage(deployment: Deployment, journal: Journal) -> None:
    stored = await deployment.stored_usage()
    for account in deployment.accounts:
        if problem := account.problem(stored[account.name]):
            journal.violation(problem)
    used = [account.bounds() for account in deployment.accounts if account.finished or account.broken]
    exact = sum(least == most for least, most in used)
    journal.say(f"checked the usage of {exact} keys exactly, and of {len(used) - exact} within bounds")


async def _show_progress(journal: Journal) -> None:
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        journal.progress()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=30, help="of faults; the checks take some more")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not 0 < args.minutes <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day")
    folder, journal, seconds = tempfile.mkdtemp(prefix="petalgate-soak-"), Journal(), 60 * args.minutes
    journal.say(f"logs are in {folder}")
    with Postgres(fsync=True) as postgres, Launcher(folder) as launcher:
        # At most every other fault of a gateway is a kill.
        deployment = Deployment(launcher, postgres, gateway_runs=int(seconds / MIN_PAUSE_SECONDS / 2) + 4)
        soak = _soak(deployment, journal, seconds, random.Random(args.seed))
        try:
            asyncio.run(race(soak, _show_progress(journal)))
        finally:
            journal.progress()
    if journal.violations:
        sys.exit(f"the soak failed, with {len(journal.violations)} violations; logs are in {folder}")
    journal.say("the soak passed")


if __name__ == "__main__":
    main()
