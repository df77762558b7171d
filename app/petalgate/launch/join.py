"""`petalgate join`: a machine that serves another machine's gateway."""

import contextlib
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from petalgate.cluster.file_server import run_file_server
from petalgate.cluster.heartbeat import HeartbeatSender
from petalgate.cluster.machine_state import SECRET_FILE, MachineState, open_machine_state, read_secret
from petalgate.launch.banners import describe_blocks
from petalgate.launch.gateway_status import GatewayStatus
from petalgate.launch.ports import PortReservations, port_requests
from petalgate.launch.preflight import check_gateway, check_ports, own_address
from petalgate.launch.process_group import ProcessGroup, make_logdir
from petalgate.launch.process_specs import HostAddresses, MachineLayout, with_a_node_per_card
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate.launch.supervisor.runtime_dir import temporary_runtime_dir
from petalgate_common.cluster.gateway_client import GatewayClient
from petalgate_common.cluster.messages import FILE_SERVER, ClusterConfig, enclosing_span
from petalgate_common.config.launch_settings import JoinSettings, StartSettings
from petalgate_common.config.provision_messages import JoinParams, MachinePlan
from petalgate_common.config.values import is_wildcard, wildcard_for
from petalgate_common.errors import StartupError
from petalgate_common.files import write_private
from petalgate_common.security.secret import Secret
from petalgate_common.security.tls import check_pem_files

_Settings = JoinSettings | StartSettings

_RETRY_SECONDS = 0.5


def join(settings: JoinSettings) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = with_a_node_per_card(settings)
    with open_machine_state(settings.data_dir, f"join-{settings.url.partition('://')[2]}") as state:
        stored = state.folder / SECRET_FILE
        if not (secret := read_secret(settings, stored)):
            raise StartupError("give --secret or --secret-file: `up --host` prints the whole command")
        gateway = GatewayClient(settings.url, Secret(secret), settings.tls_ca)

        def lay_out(config: ClusterConfig) -> MachineLayout:
            addresses = _own_addresses(settings, gateway)
            if not config.local:
                return MachineLayout.uniform(addresses, settings.workers, settings.nodes, 1, settings.blocks)
            if settings.blocks:
                raise StartupError(
                    "the cluster runs with --nodes 0, so a machine holds all the blocks or none"
                )
            return MachineLayout.uniform(addresses, settings.workers or 1, 0, 1, None)

        # On a first join someone is there to read an error. A machine that returns, as after a power cut, retries.
        returning = stored.exists() and stored.read_bytes().strip() == secret.encode()
        log = LogMux("join", settings.log_format)
        JoiningMachine(settings, secret, gateway, state, lay_out, log, retry=returning).run()


def _own_addresses(settings: JoinSettings, gateway: GatewayClient) -> HostAddresses:
    if settings.announce:
        return HostAddresses.at(settings.listen or wildcard_for(settings.announce), settings.announce)
    if settings.listen and not is_wildcard(settings.listen):
        return HostAddresses.at(settings.listen)
    address = own_address(gateway)
    return HostAddresses.at(settings.listen or address, address if settings.listen else None)


@dataclass
class JoiningMachine:
    """Joins a cluster and serves it until a signal, joining anew whenever its config or this machine's blocks change.

    For each round it owns the ports, the file server, the heartbeat and a `ProcessGroup`. It runs on the main thread.
    """

    settings: _Settings
    secret: str = field(repr=False)
    gateway: GatewayClient
    state: MachineState
    lay_out: Callable[[ClusterConfig], MachineLayout]
    log: LogMux
    # Whether a failure to join is logged and retried, instead of raised.
    retry: bool

    def run(self) -> None:
        check_pem_files(None, None, self.settings.tls_ca, "--tls")
        self._logdir = make_logdir(self.settings, self.state.folder.name)
        logged = ""
        while True:
            with PortReservations(self.settings.port_range, self.state.record.ports) as ports:
                try:
                    config, layout = self._preflight(ports)
                except StartupError as error:
                    if not self.retry:
                        raise
                    if str(error) != logged:
                        self.log.info(f"waiting: {error}")
                    logged = str(error)
                    time.sleep(_RETRY_SECONDS)
                    continue
                with temporary_runtime_dir() as runtime_dir:
                    if self._serve(config, layout, ports, runtime_dir):
                        return
            # Closing the event loop has reset the signal handlers.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            self.retry, logged = True, ""

    def _preflight(self, ports: PortReservations) -> tuple[ClusterConfig, MachineLayout]:
        """Reads the cluster's config, reserves the ports that it calls for, and checks them."""
        check_gateway(self.gateway)
        config = self.gateway.request("GET", "/cluster/card", ClusterConfig)
        served, named = config.manifest.model, self.settings.model
        if "model" in self.settings.model_fields_set and named != served and not self._local_copy(served):
            raise StartupError(f"the cluster serves {served}, not {named}; leave --model out")
        layout = self.lay_out(config)
        ports.reserve(port_requests(layout, beside_gateway=False))
        # Stored before the check, so that the next attempt uses the ports that a failure tells the user to open.
        if ports.numbers != self.state.record.ports:
            self.state.update(ports=ports.numbers)
        check_ports(self.gateway, ports, self.state.record.id, self.log)
        return config, layout

    def _serve(
        self, config: ClusterConfig, layout: MachineLayout, ports: PortReservations, runtime_dir: Path
    ) -> bool:
        """Returns true after a signal, and false when the machine must join anew."""
        state, gateway = self.state, self.gateway
        state.store.set_manifest(config.manifest)
        group = ProcessGroup(
            self._with_cluster_defaults(config, runtime_dir),
            layout,
            gateway,
            self.log,
            local=config.local,
            runtime_dir=runtime_dir,
            logdir=self._logdir,
            state=state,
            ports=ports.numbers,
        )
        join_params = JoinParams(
            machine=state.record.id,
            shelf=state.store,
            gateway=gateway.url,
            tls_ca=gateway.ca_file,
            card_digest=config.digest(),
            patient=self.retry,
        )
        heartbeat = HeartbeatSender(gateway, state, config, ports.public, group.peer_dir, self.log)
        # Blocks that the user named count as taken during the download.
        named = [layout.blocks, *(spec.resources.blocks for spec in layout.nodes)]
        heartbeat.spans = tuple(filter(None, named)) or None
        heartbeat.movable = bool(layout.nodes) and not heartbeat.spans
        file_server = run_file_server(ports.sockets[FILE_SERVER], state.store, gateway.secret)
        with file_server, heartbeat.running(), contextlib.closing(group):
            try:
                plan = group.prepare(join_params)
            except (StartupError, SystemExit):
                if self._must_rejoin(heartbeat, None):
                    return False
                raise
            if isinstance(self.settings, JoinSettings):
                write_private(state.folder / SECRET_FILE, self.secret + "\n")
            if self._must_rejoin(heartbeat, plan):
                return False
            heartbeat.spans = plan.spans
            ports.release()
            held = describe_blocks([(0, plan.num_blocks)] if config.local else plan.spans)
            self.log.info(f"this machine holds {held} of {plan.num_blocks}")
            banner = f"\nJoined {gateway.url} with {held} of {config.manifest.model}.\n"

            def on_status(status: GatewayStatus | None, _started: bool) -> bool:
                if status:
                    heartbeat.send_if_changed()
                return not self._must_rejoin(heartbeat, plan)

            return group.run(plan, on_status, banner)

    def _must_rejoin(self, heartbeat: HeartbeatSender, plan: MachinePlan | None) -> bool:
        """If so, logs why and stores any new span."""
        if heartbeat.outdated:
            self.log.info("the cluster has changed its model or its options; joining it anew")
            return True
        if plan and (span := heartbeat.assigned) and span != enclosing_span(plan.spans):
            blocks = describe_blocks([span])
            self.log.info(f"another machine has joined; taking {blocks} for a longer context")
            self.state.update(chosen=(span, plan.num_blocks))
            return True
        return False

    def _with_cluster_defaults(self, config: ClusterConfig, runtime_dir: Path) -> _Settings:
        """This machine's options, with the cluster's where it has none of its own."""
        settings, model = self.settings, config.manifest.model
        template = settings.chat_template
        if template is None and config.chat_template is not None:
            template = runtime_dir / "chat-template.jinja"
            template.write_text(config.chat_template, "utf-8")
        defaults = {key: value for key, value in config.defaults if key not in settings.model_fields_set}
        overrides = {
            "model": model,
            "model_folder": settings.model_folder or self._local_copy(model),
            "dht_prefix": config.dht_prefix,
            "chat_template": template,
            "secret": self.secret,
            "secret_file": None,
        }
        return settings.model_copy(update=defaults | overrides)

    def _local_copy(self, served: str) -> Path | None:
        """The folder or file that --model names, unless that is the name of the model that is `served`."""
        path = Path(self.settings.model).expanduser()
        return path if self.settings.model not in ("", served) and path.exists() else None
