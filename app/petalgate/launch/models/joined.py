"""A model on a machine that serves another machine's gateway."""

import asyncio
from collections.abc import Callable, Collection
from pathlib import Path

from petalgate.cluster.file_server import run_file_server
from petalgate.cluster.heartbeat import HeartbeatSender
from petalgate.launch.banners import describe_blocks
from petalgate.launch.gateway_status import GatewayStatus
from petalgate.launch.models.instance import ModelInstance
from petalgate.launch.models.machine import Machine, settings_for
from petalgate.launch.ports import PortReservations, port_requests
from petalgate.launch.preflight import check_gateway, check_ports
from petalgate.launch.process_group import ProcessGroup
from petalgate.launch.process_specs import MachineLayout
from petalgate.launch.supervisor.runtime_dir import temporary_runtime_dir
from petalgate_common.cluster.messages import FILE_SERVER, ClusterConfig, enclosing_span
from petalgate_common.cluster.model_messages import ModelOrder
from petalgate_common.config.launch_settings import MachineOptions
from petalgate_common.config.provision_messages import JoinParams, MachinePlan
from petalgate_common.errors import StartupError

RETRY_SECONDS = 0.5


class JoinedModel(ModelInstance):
    """Serves in rounds: it joins anew whenever the model's config or this machine's blocks change.

    For each round it owns the ports, the file server, the heartbeat and a `ProcessGroup`.
    """

    def __init__(
        self,
        machine: Machine,
        order: ModelOrder,
        settings: MachineOptions,
        lay_out: Callable[[ClusterConfig], MachineLayout],
        *,
        retry: bool,
        other_models: Collection[str] = (),
        on_joined: Callable[[], None] = lambda: None,
    ) -> None:
        """With `retry`, a failure to join is logged and retried, instead of raised. A load is never retried."""
        super().__init__(machine, order)
        self._settings, self._lay_out = settings_for(settings, order), lay_out
        self._retry = retry and not order.loading
        self._other_models, self._on_joined = other_models, on_joined

    async def _carry_out(self) -> None:
        logged = ""
        while True:
            with self._reserving_ports(self._settings.port_range) as ports:
                try:
                    config, layout = await self._preflight(ports)
                except StartupError as error:
                    if not self._retry:
                        raise
                    if str(error) != logged:
                        self.log.info(f"waiting: {error}")
                    logged = str(error)
                    self.sized.set()
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                model = config.manifest.model
                with temporary_runtime_dir() as runtime_dir, self._downloads(model).in_use(model):
                    if await self._round(config, layout, ports, runtime_dir) or self.stop.requested.is_set():
                        return
            self._retry, logged = True, ""

    async def _preflight(self, ports: PortReservations) -> tuple[ClusterConfig, MachineLayout]:
        """Reads the model's config, reserves the ports that it calls for, and checks them."""
        await asyncio.to_thread(check_gateway, self.gateway)
        config = await asyncio.to_thread(self.gateway.request, "GET", "/cluster/card", ClusterConfig)
        served, named = config.manifest.model, self._settings.model
        unknown = named not in (served, *self._other_models) and not self._local_copy(served)
        if "model" in self._settings.model_fields_set and unknown:
            raise StartupError(f"the cluster serves {served}, not {named}; leave --model out")
        layout = await asyncio.to_thread(self._lay_out, config)
        layout = layout.unplaced() if self.order.key else layout
        ports.reserve(port_requests(layout, beside_gateway=False))
        # Stored before the check, so that the next attempt uses the ports that a failure tells the user to open.
        if ports.numbers != self.state.record.ports:
            self.state.update(ports=ports.numbers)
        await asyncio.to_thread(check_ports, self.gateway, ports, self.state.record.id, self.log)
        return config, self._as_planned(layout, local=config.local)

    async def _round(
        self, config: ClusterConfig, layout: MachineLayout, ports: PortReservations, runtime_dir: Path
    ) -> bool:
        """Returns true after `request_stop`, and false when the machine must join anew."""
        state, gateway = self.state, self.gateway
        state.store.set_manifest(config.manifest)
        group = ProcessGroup(
            self._with_cluster_defaults(config, runtime_dir),
            layout,
            gateway,
            self.log,
            local=config.local,
            runtime_dir=runtime_dir,
            logdir=self.logdir,
            state=state,
            ports=ports.numbers,
            spawner=self.machine.spawner,
        )
        params = JoinParams(
            machine=state.record.id,
            shelf=state.store,
            gateway=gateway.url,
            tls_ca=gateway.ca_file,
            card_digest=config.digest(),
            patient=self._retry,
            model_key=self.order.key,
        )
        heartbeat = HeartbeatSender(gateway, state, config, ports.public, group.peer_dir, self.log)
        _claim_named_blocks(heartbeat, layout)
        with run_file_server(ports.sockets[FILE_SERVER], state.store, gateway.secret), heartbeat.running():
            try:
                if self.order.action == "plan":
                    await self._await_plan(await self._make_offer(group, params), group)
                    _claim_named_blocks(heartbeat, group.layout)
                plan = await self._provision(group, params)
            except StartupError:
                if self._must_rejoin(heartbeat, None):
                    return False
                raise
            self._on_joined()
            if self._must_rejoin(heartbeat, plan):
                return False
            heartbeat.spans = plan.spans
            ports.release()
            held = describe_blocks([(0, plan.num_blocks)] if config.local else plan.spans)
            self.log.info(f"this machine holds {held} of {plan.num_blocks}")

            def on_status(status: GatewayStatus | None, _started: bool) -> bool:
                if status:
                    heartbeat.send_if_changed()
                return not self._must_rejoin(heartbeat, plan)

            banner = f"\nJoined {gateway.url} with {held} of {config.manifest.model}.\n"
            return await self._serve(group, plan, on_status, banner)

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

    def _with_cluster_defaults(self, config: ClusterConfig, runtime_dir: Path) -> MachineOptions:
        """This machine's options, with the cluster's where it has none of its own."""
        settings, model = self._settings, config.manifest.model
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
        }
        return settings.model_copy(update=defaults | overrides)

    def _local_copy(self, served: str) -> Path | None:
        """The folder or file that --model names, unless that is the name of a model of the cluster."""
        named = self._settings.model
        path = Path(named).expanduser()
        return path if named not in ("", served, *self._other_models) and path.exists() else None


def _claim_named_blocks(heartbeat: HeartbeatSender, layout: MachineLayout) -> None:
    """Blocks that the user or the plan named count as taken during the download."""
    named = [layout.blocks, *(spec.resources.blocks for spec in layout.nodes)]
    heartbeat.spans = tuple(filter(None, named)) or None
    heartbeat.movable = bool(layout.nodes) and not heartbeat.spans
