"""`petalgate up`: the gateway's machine, alone or at the head of a cluster."""

import contextlib
import signal
import socket
from pathlib import Path

from petalgate.auth.exposure import check_exposure
from petalgate.cluster.file_server import run_file_server
from petalgate.cluster.heartbeat import HeartbeatSender
from petalgate.cluster.machine_state import open_machine_state, with_own_secret
from petalgate.launch.banners import ClusterProgress, describe_blocks, join_banner, ready_banner
from petalgate.launch.ports import PortRequest, PortReservations, port_requests
from petalgate.launch.process_group import ProcessGroup, make_logdir
from petalgate.launch.process_specs import HostAddresses, MachineLayout, with_a_node_per_card
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate.launch.supervisor.runtime_dir import temporary_runtime_dir
from petalgate.server.listener import listen
from petalgate_common.block_ranges import uncovered_ranges
from petalgate_common.cluster.gateway_client import GatewayClient
from petalgate_common.cluster.messages import FILE_SERVER, ClusterConfig, ClusterDefaults
from petalgate_common.config.launch_settings import StartSettings, UpSettings
from petalgate_common.config.provision_messages import JoinParams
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
    (_run_alone if alone else run_gateway_machine)(settings, layout, log, local=not settings.nodes)


def _check_reachable(host: str) -> None:
    """Many systems resolve their own name to loopback, where no other machine would find them."""
    with contextlib.suppress(OSError, UnicodeError):
        if not is_loopback(host) and is_loopback(address := socket.gethostbyname(host)):
            raise StartupError(
                f"{host} stands for {address} here, which no other machine can reach; give --host this "
                f"machine's IP address, or --host 0.0.0.0 --announce {host}"
            )


def _run_alone(settings: _Settings, layout: MachineLayout, log: LogMux, *, local: bool) -> None:
    has_keys = check_exposure(settings)
    settings = with_own_secret(settings)
    # Before the download, so that a busy port shows first.
    with listen(settings.host, settings.port) as listener, temporary_runtime_dir() as folder:
        settings = settings.model_copy(update={"port": listener.getsockname()[1]})
        gateway, logdir = _own_gateway(settings), make_logdir(settings, str(settings.port))
        group = ProcessGroup(
            settings, layout, gateway, log, local=local, runtime_dir=folder, logdir=logdir, listener=listener
        )
        with contextlib.closing(group):
            plan = group.prepare()
            group.run(plan, banner=ready_banner(settings.model, gateway.url, has_keys=has_keys))


def run_gateway_machine(settings: _Settings, layout: MachineLayout, log: LogMux, *, local: bool) -> None:
    """Runs the gateway and this machine's part of the model, and tells the other machines what is served."""
    has_keys = check_exposure(settings)
    settings = with_own_secret(settings)
    if not Path(settings.model).name and not settings.dht_prefix:
        # The default would be the name of each machine's current folder.
        settings = settings.model_copy(update={"dht_prefix": "model"})
    with contextlib.ExitStack() as stack:
        # Before the state folder is made, so that a second command on a busy port leaves nothing behind.
        reserved = stack.enter_context(listen(settings.host, settings.port)) if settings.port else None
        state = stack.enter_context(open_machine_state(settings.data_dir, f"gateway-{settings.port}"))
        ports = stack.enter_context(PortReservations(settings.port_range, state.record.ports))
        http = [] if reserved else [PortRequest("gateway", HostAddresses.at(settings.host), public=False)]
        ports.reserve([*http, *port_requests(layout, beside_gateway=True)])
        state.update(ports=ports.numbers)
        settings = settings.model_copy(update={"port": settings.port or ports.numbers["gateway"]})
        gateway = _own_gateway(settings)
        group = ProcessGroup(
            settings,
            layout,
            gateway,
            log,
            local=local,
            runtime_dir=stack.enter_context(temporary_runtime_dir()),
            logdir=make_logdir(settings, str(settings.port)),
            state=state,
            ports=ports.numbers,
            listener=reserved or ports.sockets.pop("gateway"),
        )
        stack.callback(group.close)
        template = _read_template(settings)
        plan = group.prepare(JoinParams(machine=state.record.id, shelf=state.store))
        if not local:
            gaps = uncovered_ranges(plan.spans, plan.num_blocks)
            rest = f"; other machines must bring {describe_blocks(gaps)}" if gaps else ""
            log.info(f"this machine holds {describe_blocks(plan.spans)} of {plan.num_blocks}{rest}")

        url = _url(settings, _external_host(settings.host, layout.addresses))
        config = ClusterConfig(
            manifest=state.store.manifest(),
            local=local,
            dht_prefix=settings.dht_prefix,
            chat_template=template,
            defaults=ClusterDefaults.model_validate(dict(settings)),
        )
        heartbeat = HeartbeatSender(gateway, state, config, ports.public, group.peer_dir, log, url)
        heartbeat.spans = plan.spans
        stack.enter_context(run_file_server(ports.sockets[FILE_SERVER], state.store, gateway.secret))
        ports.release()
        stack.enter_context(heartbeat.running())
        # With a static file the other machines have their command already.
        how_to_join = join_banner(url, settings.secret or "") if isinstance(settings, UpSettings) else ""
        ready = ready_banner(settings.model, url, has_keys=has_keys)
        group.run(plan, ClusterProgress(heartbeat, log, how_to_join, ready).on_status)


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
    # psutil comes with the worker extra, which `prepare` has shown to be installed.
    import psutil

    running = {name for name, interface in psutil.net_if_stats().items() if interface.isup}
    candidates = (
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in running and entry.family == family_of(host) and "%" not in entry.address
    )
    return next((address for address in candidates if not is_loopback(address)), "localhost")


def _read_template(settings: _Settings) -> str | None:
    try:
        return settings.chat_template.read_text("utf-8-sig") if settings.chat_template else None
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read --chat-template {settings.chat_template}: {error}") from error
