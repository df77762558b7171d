"""The checks before a machine joins, so that a wrong clock or a closed port gives an error instead of a hang."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Mapping
from importlib.metadata import version

from petalgate.launch.ports import PortReservations
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate_common.cluster import messages
from petalgate_common.cluster.connectivity import probe_endpoints
from petalgate_common.cluster.gateway_client import CLOCK_ADVICE, TIMEOUT_SECONDS, GatewayClient
from petalgate_common.config.values import join_address
from petalgate_common.errors import StartupError

# What the swarm's DHT allows.
_MAX_SKEW_SECONDS = 3
_MAX_NAMED = 4


def own_address(gateway: GatewayClient) -> str:
    """This machine's address on the way to the gateway."""
    try:
        with socket.create_connection(gateway.address, TIMEOUT_SECONDS) as connection:
            return str(connection.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise gateway.unreachable(error) from error


def check_gateway(gateway: GatewayClient) -> None:
    """Checks that both machines agree on the secret, the version and the time."""
    asked_at = time.time()
    info = gateway.request("GET", "/cluster/greeting", messages.VersionInfo)
    answered_at = time.time()
    if info.version != (ours := version("petalgate")):
        raise StartupError(
            f"the gateway runs Petalgate {info.version}, and this machine {ours}; install the same on both"
        )
    # The gateway read its clock at some time between the two.
    ahead, behind = asked_at - info.time, info.time - answered_at
    if (skew := max(ahead, behind)) > _MAX_SKEW_SECONDS:
        way = "ahead of" if ahead > behind else "behind"
        raise StartupError(f"this machine's clock is {skew:.0f} s {way} the gateway's; {CLOCK_ADVICE}")


def check_ports(gateway: GatewayClient, ports: PortReservations, machine_id: str, log: LogMux) -> None:
    """Checks that the gateway reaches this machine, and that this machine reaches the others."""
    _check_inbound(gateway, ports)
    machines = gateway.request("GET", "/cluster/machines", messages.MachineList).machines
    others = [machine for machine in machines if machine.id != machine_id]
    endpoints = [{name: gateway.resolve_endpoint(at) for name, at in m.endpoints.items()} for m in others]

    async def probe_all() -> list[dict[str, str]]:
        return await asyncio.gather(*map(probe_endpoints, endpoints))

    for machine, probed, failures in zip(others, endpoints, asyncio.run(probe_all()), strict=True):
        if not failures:
            continue
        message = (
            f"this machine cannot reach {_describe(failures, probed)}. "
            "Open those ports there, with --port-range to fix them, or give that machine --announce"
        )
        if machine.join_url:
            raise StartupError(message)
        # That machine may just have gone, and the cluster can do without it.
        log.info(message)


def _check_inbound(gateway: GatewayClient, ports: PortReservations) -> None:
    request = messages.ProbeRequest(endpoints=ports.public)
    failures = dict(gateway.request("POST", "/cluster/probes", messages.ProbeReply, request).failures)
    # A forwarder or a tunnel accepts the connection first, and passes it on a round trip later.
    deadline = time.monotonic() + messages.PROBE_SECONDS
    for name in ports.public:
        if not _was_probed(ports.sockets[name], 0 if name in failures else deadline - time.monotonic()):
            failures.setdefault(name, "something else answers there")
    if failures:
        raise StartupError(
            f"the gateway cannot reach this machine's {_describe(failures, ports.public)}. Open those ports, "
            "with --port-range to fix them; behind a NAT, forward them and give its address as --announce"
        )


def _was_probed(listener: socket.socket, within_seconds: float) -> bool:
    probed = False
    listener.settimeout(max(within_seconds, 0))
    with contextlib.suppress(OSError):
        while True:
            listener.accept()[0].close()
            probed = True
            listener.settimeout(0)
    listener.settimeout(None)
    return probed


def _describe(failures: Mapping[str, str], endpoints: Mapping[str, messages.Endpoint]) -> str:
    names = sorted(failures)
    named = ", ".join(f"{join_address(*endpoints[name])} ({name})" for name in names[:_MAX_NAMED])
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return f"{named}{more}: {failures[names[0]]}"
