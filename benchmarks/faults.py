"""What a lost process and a slow replica cost, on the small load."""

import asyncio
import itertools
import os
import signal
import statistics
import sys
from collections.abc import Iterator

from benchmarks import load
from benchmarks.report import ROUNDS, Row, medians
from tests.support.cluster import INSTRUMENTED, Gateway, Launcher, multiaddr


def pause(launcher: Launcher) -> Iterator[Row]:
    """The standard swarm, with a spare of whatever is killed."""
    spares = [("workers", 2, 1), ("nodes", 1, 2)]
    for (role, workers, replicas), clients in itertools.product(spares, [16, 1]):
        # A new swarm each time: `up` gives up on a child that ends five times in quick succession.
        gateway = launcher.up(model=load.MODEL, workers=workers, nodes=2, replicas=replicas)
        seconds = []
        for _ in range(ROUNDS):
            gateway.wait_whole(workers, 2 * replicas)
            seconds.append(asyncio.run(_longest_gap(gateway, role, clients)))
            print(f"  {role}, {load.clients(clients)}: {seconds[-1]:.2f}", file=sys.stderr)
        gateway.process.close()
        measure = f"longest pause in s, {role[:-1]} killed, {load.clients(clients)}"
        yield Row(measure, statistics.median(seconds), at_most=2)


async def _longest_gap(gateway: Gateway, role: str, clients: int) -> float:
    """Kills the busiest process of that role halfway through the replies."""
    # A restarted node measures its speed again in its first seconds.
    await asyncio.sleep(2)
    replies = [load.Reply() for _ in range(clients)]
    async with load.open_session() as session:
        streams = asyncio.gather(
            *(load.stream(session, gateway.url, load.body(load.prompt()), r) for r in replies)
        )
        while not streams.done() and sum(len(r.times) for r in replies) < clients * load.OUTPUT_TOKENS / 2:
            await asyncio.wait([streams], timeout=0.01)
        victim = max(gateway.status()[role], key=lambda member: member["active"])
        assert victim["active"]
        os.kill(victim["pid"], signal.SIGKILL)
        before = [max(len(reply.times) - 1, 0) for reply in replies]
        await streams
    assert all(reply.tokens == load.OUTPUT_TOKENS for reply in replies)
    return max(
        b - a
        for reply, start in zip(replies, before, strict=True)
        for a, b in itertools.pairwise(reply.times[start:])
    )


def slow_replica(launcher: Launcher) -> Iterator[Row]:
    """Two like swarms take turns; one also has a replica of its first span that sleeps 9 times as long as it works."""
    fault = launcher.folder / "fault"
    fault.write_text("slower 10")
    gateways = {}
    for name in ("without", "with"):
        gateways[name] = gateway = launcher.gateway()
        shared = {"model": load.MODEL, "dht_prefix": name}
        peer = multiaddr(launcher.role("node", blocks=load.halves()[0], **shared))
        launcher.role("node", blocks=load.halves()[1], peer=peer, **shared)
        launcher.role("worker", peer=peer, addr="127.0.0.1:0", gateway=gateway.url, **shared)
        gateway.wait_whole(workers=1, nodes=2)
    launcher.role(
        "node",
        blocks=load.halves()[0],
        peer=peer,
        program=INSTRUMENTED,
        env={"FAULT_FILE": str(fault)},
        **shared,
    )
    gateway.wait_whole(workers=1, nodes=3)
    print(
        "  blocks/s:",
        [round(node["blocks_per_second"]) for node in gateway.status()["nodes"]],
        file=sys.stderr,
    )
    for clients, each in [(1, 2), (16, 1)]:
        rates = medians(
            {
                name: lambda g=g, c=clients, e=each: load.tokens_per_second(g.url, c, e)
                for name, g in gateways.items()
            }
        )
        measure = f"tokens/s with a replica 10 times slower, {load.clients(clients)}"
        yield Row(measure, rates["with"], "without it", rates["without"], at_least=0.9)
