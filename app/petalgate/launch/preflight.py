"""What a machine makes sure of before it joins, so that a fault is named instead of showing as silence."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Mapping
from importlib.metadata import version

from petalgate.launch.ports import Ports
from petalgate.launch.voice import Voice
from petalgate_proto.cluster import PROBE_SECONDS, Endpoint, Findings, Greeting, Listing, Probe
from petalgate_proto.process import StartupError
from petalgate_proto.reaching import probe
from petalgate_proto.rendezvous import CLOCK_ADVICE, TIMEOUT_SECONDS, Rendezvous
from petalgate_proto.values import join_address

# What the swarm's DHT allows.
_MAX_SKEW_SECONDS = 3
_MAX_NAMED = 4


def own_address(gateway: Rendezvous) -> str:
    """This machine's address on the way to the gateway."""
    try:
        with socket.create_connection(gateway.address, TIMEOUT_SECONDS) as connection:
            return str(connection.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise gateway.unreachable(error) from error


def check_greeting(gateway: Rendezvous) -> None:
    """The secret, the version and the clock."""
    asked_at = time.time()
    greeting = gateway.ask("GET", "/cluster/greeting", Greeting)
    answered_at = time.time()
    if greeting.version != (ours := version("petalgate")):
        raise StartupError(
            f"the gateway runs Petalgate {greeting.version}, and this machine {ours}; install the same on both"
        )
    # The gateway read its clock at some time between the two.
    ahead, behind = asked_at - greeting.time, greeting.time - answered_at
    if (skew := max(ahead, behind)) > _MAX_SKEW_SECONDS:
        way = "ahead of" if ahead > behind else "behind"
        raise StartupError(f"this machine's clock is {skew:.0f} s {way} the gateway's; {CLOCK_ADVICE}")


def check_ports(gateway: Rendezvous, ports: Ports, machine_id: str, voice: Voice) -> None:
    _check_inward(gateway, ports)
    others = [m for m in gateway.ask("GET", "/cluster/machines", Listing).machines if m.id != machine_id]
    endpoints = {(m.id, name): gateway.locate(at) for m in others for name, at in m.endpoints.items()}
    failures = asyncio.run(probe({f"{owner} {name}": at for (owner, name), at in endpoints.items()}))
    for machine in others:
        failed = {
            name: cause for name in machine.endpoints if (cause := failures.get(f"{machine.id} {name}"))
        }
        if not failed:
            continue
        located = {name: endpoints[machine.id, name] for name in failed}
        message = (
            f"this machine cannot reach {_describe(failed, located)}. "
            "Open those ports there, with --port-range to fix them, or give that machine --announce"
        )
        if machine.join_url:
            raise StartupError(message)
        # That machine may just have gone, and the cluster can do without it.
        voice.say(message)


def _check_inward(gateway: Rendezvous, ports: Ports) -> None:
    failures = dict(gateway.ask("POST", "/cluster/probes", Findings, Probe(endpoints=ports.public)).failures)
    # A forwarder or a tunnel takes the call first, and passes it on a round trip later.
    deadline = time.monotonic() + PROBE_SECONDS
    for name in ports.public:
        if not _was_called(ports.sockets[name], 0 if name in failures else deadline - time.monotonic()):
            failures.setdefault(name, "something else answers there")
    if failures:
        raise StartupError(
            f"the gateway cannot reach this machine's {_describe(failures, ports.public)}. Open those ports, "
            "with --port-range to fix them; behind a NAT, forward them and give its address as --announce"
        )


def _was_called(holder: socket.socket, within_seconds: float) -> bool:
    called = False
    holder.settimeout(max(within_seconds, 0))
    with contextlib.suppress(OSError):
        while True:
            holder.accept()[0].close()
            called = True
            holder.settimeout(0)
    holder.settimeout(None)
    return called


def _describe(failures: Mapping[str, str], endpoints: Mapping[str, Endpoint]) -> str:
    names = sorted(failures)
    named = ", ".join(f"{join_address(*endpoints[name])} ({name})" for name in names[:_MAX_NAMED])
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return f"{named}{more}: {failures[names[0]]}"
