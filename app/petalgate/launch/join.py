"""`petalgate join`: a machine that serves another machine's gateway."""

import asyncio
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from petalgate.cluster.machine_state import SECRET_FILE, MachineState, open_machine_state, read_secret
from petalgate.launch.models.agent import ModelAgent
from petalgate.launch.models.joined import RETRY_SECONDS, JoinedModel
from petalgate.launch.models.machine import Machine
from petalgate.launch.preflight import check_gateway, own_address
from petalgate.launch.process_group import make_logdir
from petalgate.launch.process_specs import HostAddresses, MachineLayout, with_a_node_per_card
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate.launch.supervisor.loop import STOPPING, stop_on_signals
from petalgate_common.async_tasks import race
from petalgate_common.cluster.gateway_client import GatewayClient
from petalgate_common.cluster.messages import ClusterConfig
from petalgate_common.cluster.model_messages import ModelOrder
from petalgate_common.config.launch_settings import JoinSettings, StartSettings
from petalgate_common.config.values import is_wildcard, wildcard_for
from petalgate_common.errors import StartupError
from petalgate_common.files import write_private
from petalgate_common.security.secret import Secret
from petalgate_common.security.tls import check_pem_files

_Settings = JoinSettings | StartSettings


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
    """Joins a cluster, and serves the models that its gateway orders until a signal. It runs on the main thread."""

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
        logdir = make_logdir(self.settings, self.state.folder.name)
        asyncio.run(
            self._run(Machine(self.gateway, self.state, self.settings.data_dir, self.log, logdir, ""))
        )

    async def _run(self, machine: Machine) -> None:
        settings = self.settings.model_copy(update={"secret": self.secret, "secret_file": None})
        models: list[str] = []

        def create(order: ModelOrder) -> JoinedModel:
            # Only of the first model does the gateway have the config before it gives the order.
            retry = self.retry or bool(order.key)
            return JoinedModel(
                machine,
                order,
                settings,
                self.lay_out,
                retry=retry,
                other_models=models,
                on_joined=self._keep_secret,
            )

        async def join_and_serve() -> None:
            orders = await self._first_orders(machine, agent)
            models.extend(order.model for order in orders if order.key)
            for instance in agent.apply(orders):
                instance.required = len(orders) == 1 and not (self.retry or instance.order.key)
            if len(orders) != 1 or orders[0].key:
                self._keep_secret()
            if not orders:
                print(f"\nJoined {self.gateway.url}, which has no model for this machine yet.\n", flush=True)
            self.retry = True
            await agent.run()

        agent, stop = ModelAgent(machine, create), stop_on_signals()
        try:
            await race(join_and_serve(), stop.requested.wait())
            if stop.requested.is_set():
                self.log.info(STOPPING)
        finally:
            await agent.close(stop.forced, drain=True)
        if agent.error:
            raise agent.error

    async def _first_orders(self, machine: Machine, agent: ModelAgent) -> Sequence[ModelOrder]:
        logged = ""
        while True:
            try:
                await asyncio.to_thread(check_gateway, self.gateway)
                machine.host = self.settings.announce or await asyncio.to_thread(own_address, self.gateway)
                return await agent.exchange()
            except StartupError as error:
                if not self.retry:
                    raise
                if logged != (logged := str(error)):
                    self.log.info(f"waiting: {error}")
            await asyncio.sleep(RETRY_SECONDS)

    def _keep_secret(self) -> None:
        if isinstance(self.settings, JoinSettings):
            write_private(self.state.folder / SECRET_FILE, self.secret + "\n")
