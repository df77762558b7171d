"""`petalgate start`: this machine's part of a static file."""

import contextlib
import ipaddress
import signal
import socket
from typing import Literal

from petalgate.cluster.machine_state import open_machine_state
from petalgate.launch.join import JoiningMachine
from petalgate.launch.process_specs import HostAddresses, MachineLayout, ProcessSpec
from petalgate.launch.static_file import read_static_file
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate.launch.up import run_gateway_machine
from petalgate_common.cluster.gateway_client import GatewayClient
from petalgate_common.config.launch_settings import StartSettings
from petalgate_common.config.values import family_of, is_loopback, is_wildcard, join_address, wildcard_for
from petalgate_common.errors import StartupError
from petalgate_common.security.secret import Secret


def start(given: StartSettings) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings, gateway, processes = read_static_file(given)
    secret = settings.secret_text()
    if not secret:
        raise StartupError(
            f"every machine needs the same cluster secret: make one with `openssl rand -hex 24`, and name its "
            f"file as secret-file in {settings.file}"
        )
    hosts = dict.fromkeys(entry.host for entry in (gateway, *processes))
    own = {host: addresses for host in hosts if (addresses := _own_addresses(settings, host))}
    if not own:
        raise StartupError(
            f"none of the addresses in {settings.file} ({', '.join(hosts)}) is this machine's; "
            "behind a NAT, say which is with --announce"
        )

    def specs(role: Literal["worker", "node"]) -> list[ProcessSpec]:
        # Numbered over the whole file, so that a log's name says which entry it is.
        return [
            ProcessSpec(f"{role}-{index}", role, own[entry.host], entry.resources, entry.port)
            for index, entry in enumerate(entry for entry in processes if entry.role == role)
            if entry.host in own
        ]

    layout = MachineLayout(next(iter(own.values())), specs("worker"), specs("node"))
    log = LogMux("start", settings.log_format)
    if gateway.host in own:
        host = settings.host if "host" in settings.model_fields_set else own[gateway.host].listen
        settings = settings.model_copy(update={"host": host, "port": gateway.port, "secret": secret})
        run_gateway_machine(settings, layout, log, local=not any(entry.role == "node" for entry in processes))
    else:
        address, scheme = join_address(gateway.host, gateway.port), "https" if settings.tls_cert else "http"
        client = GatewayClient(f"{scheme}://{address}", Secret(secret), settings.tls_ca)
        with open_machine_state(settings.data_dir, f"start-{address}") as state:
            JoiningMachine(settings, secret, client, state, lambda _: layout, log, retry=True).run()


def _own_addresses(settings: StartSettings, host: str) -> HostAddresses | None:
    """Where to listen for the entries of that host, if it is this machine."""
    everywhere = settings.listen or wildcard_for(host)
    if settings.announce:
        return HostAddresses(everywhere, host, host) if host == settings.announce.lower() else None
    if settings.listen and not is_wildcard(settings.listen):
        return HostAddresses(host, None, host) if host == settings.listen.lower() else None
    try:
        with socket.socket(family_of(host)) as trial:
            trial.bind((host, 0))
    except (OSError, TypeError, UnicodeError):
        return None
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host)
        return HostAddresses(settings.listen or host, host if settings.listen else None, host)
    # Many systems resolve their own name to loopback, where no other machine would find them.
    return HostAddresses(host if is_loopback(host) else everywhere, None, host)
