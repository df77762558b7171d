"""`petalgate up`: the gateway's machine, alone or at the head of a cluster."""

import asyncio
import contextlib
import signal
import socket
from functools import partial
from pathlib import Path

from petalgate.auth.exposure import check_exposure
from petalgate.cluster.machine_state import open_machine_state, with_own_secret
from petalgate.launch.banners import join_banner, ready_banner
from petalgate.launch.gateway_machine import GatewayMachine
from petalgate.launch.models.hosted import HostedModel
from petalgate.launch.models.machine import Machine
from petalgate.launch.ports import PortRequest, PortReservations
from petalgate.launch.process_group import make_logdir
from petalgate.launch.process_specs import HostAddresses, MachineLayout, with_a_node_per_card
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate.server.listener import listen
from petalgate_common.cluster.gateway_client import GatewayClient
from petalgate_common.cluster.model_messages import ModelOrder
from petalgate_common.config.launch_settings import StartSettings, UpSettings
from petalgate_common.config.values import family_of, is_loopback, is_wildcard, join_address, split_address
from petalgate_common.errors import StartupError

_Settings = UpSettings | StartSettings


def up(settings: UpSettings) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = with_a_node_per_card(settings)
    log, host = LogMux("up", settings.log_format), settings.host
    if is_loopback(host) and not is_loopback(split_address(settings.listen or "localhost", 0)[0]):
        raise StartupError("other machines must reach the gateway too: give --host as well as --listen")
    _check_reachable(host)
    wants_others = settings.listen or settings.announce or settings.blocks or not settings.workers
    alone = is_loopback(host) and not wants_others
    addresses = HostAddresses.at("127.0.0.1" if alone else settings.listen or host, settings.announce)
    nodes, blocks = (0, None) if settings.blocks == "none" else (settings.nodes, settings.blocks)
    layout = MachineLayout.uniform(addresses, settings.workers, nodes, settings.replicas, blocks)
    run_gateway_machine(settings, layout, log, local=not settings.nodes, alone=alone)


def _check_reachable(host: str) -> None:
    """Many systems resolve their own name to loopback, where no other machine would find them."""
    with contextlib.suppress(OSError, UnicodeError):
        if not is_loopback(host) and is_loopback(address := socket.gethostbyname(host)):
            raise StartupError(
                f"{host} stands for {address} here, which no other machine can reach; give --host this "
                f"machine's IP address, or --host 0.0.0.0 --announce {host}"
            )


def run_gateway_machine(
    settings: _Settings, layout: MachineLayout, log: LogMux, *, local: bool, alone: bool = False
) -> None:
    """Runs the gateway and this machine's part of each model. Unless it is `alone`, other machines can join."""
    has_keys = check_exposure(settings)
    settings = with_own_secret(settings)
    if not (alone or Path(settings.model).name or settings.dht_prefix):
        # The default would be the name of each machine's current folder.
        settings = settings.model_copy(update={"dht_prefix": "model"})
    with contextlib.ExitStack() as stack:
        # Before the state folder is made, so that a second command on a busy port leaves nothing behind.
        listener = (
            stack.enter_context(listen(settings.host, settings.port)) if settings.port or alone else None
        )
        state = stack.enter_context(open_machine_state(settings.data_dir, f"gateway-{settings.port}"))
        if not listener:
            ports = stack.enter_context(PortReservations(settings.port_range, state.record.ports))
            ports.reserve([PortRequest("gateway", HostAddresses.at(settings.host), public=False)])
            state.update(ports=state.record.ports | ports.numbers)
            listener = ports.sockets["gateway"]
        settings = settings.model_copy(update={"port": listener.getsockname()[1]})
        gateway, logdir = _own_gateway(settings), make_logdir(settings, str(settings.port))
        host = settings.host if alone else _external_host(settings.host, layout.addresses)
        machine = Machine(gateway, state, settings.data_dir, log, logdir, host)
        url = gateway.url if alone else _url(settings, host)
        # With a static file the other machines have their command already.
        joinable = isinstance(settings, UpSettings) and not alone
        how_to_join = join_banner(url, settings.secret or "") if joinable else ""

        def create(order: ModelOrder) -> HostedModel:
            return HostedModel(machine, order, settings, layout, local=local, join_url=None if alone else url)

        ready = partial(ready_banner, url=url, has_keys=has_keys)
        asyncio.run(GatewayMachine(settings, machine, create, listener, how_to_join, ready).run())


def _own_gateway(settings: _Settings) -> GatewayClient:
    secret = settings.cluster_secret()
    assert secret
    host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return GatewayClient(_url(settings, host), secret, is_child_process=True)


def _url(settings: _Settings, host: str) -> str:
    return f"{'https' if settings.tls_cert else 'http'}://{join_address(host, settings.port)}"


def _external_host(host: str, addresses: HostAddresses) -> str:
    """Where other machines reach a gateway that listens on `host`."""
    if not is_wildcard(host):
        return addresses.announce if addresses.announce and not is_loopback(host) else host
    if addresses.host:
        return addresses.host
    try:
        import psutil
    except ModuleNotFoundError:
        # It comes with the worker extra, which `prepare` is about to ask for.
        return "localhost"

    running = {name for name, interface in psutil.net_if_stats().items() if interface.isup}
    candidates = (
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in running and entry.family == family_of(host) and "%" not in entry.address
    )
    return next((address for address in candidates if not is_loopback(address)), "localhost")
