"""A model on the gateway's machine, which describes it to the others."""

import asyncio
import contextlib
from pathlib import Path

from petalgate.cluster.file_server import run_file_server
from petalgate.cluster.heartbeat import HeartbeatSender
from petalgate.launch.banners import ClusterProgress, describe_blocks
from petalgate.launch.gateway_status import GatewayStatus
from petalgate.launch.models.instance import ModelInstance
from petalgate.launch.models.machine import Machine, settings_for
from petalgate.launch.ports import PortReservations, port_requests
from petalgate.launch.process_group import ProcessGroup
from petalgate.launch.process_specs import MachineLayout
from petalgate.launch.supervisor.runtime_dir import temporary_runtime_dir
from petalgate_common.block_ranges import uncovered_ranges
from petalgate_common.cluster.messages import FILE_SERVER, ClusterConfig, ClusterDefaults
from petalgate_common.cluster.model_messages import ModelOrder
from petalgate_common.config.launch_settings import MachineOptions
from petalgate_common.config.provision_messages import JoinParams, MachinePlan
from petalgate_common.errors import StartupError

_POLL_SECONDS = 0.05


class HostedModel(ModelInstance):
    """`join_url` is None on a machine that no other can join: it holds the whole model, and needs no fixed ports."""

    def __init__(
        self,
        machine: Machine,
        order: ModelOrder,
        settings: MachineOptions,
        layout: MachineLayout,
        *,
        local: bool,
        join_url: str | None,
    ) -> None:
        super().__init__(machine, order)
        self._settings = settings_for(settings, order)
        self._layout = layout.unplaced() if order.key else layout
        self._local, self._join_url = local, join_url
        self._heartbeat: HeartbeatSender | None = None
        self.ready = False

    @property
    def joinable(self) -> bool:
        """Whether the gateway knows all that a machine needs in order to join."""
        return self._heartbeat.complete if self._heartbeat else self.prepared.is_set()

    async def weigh(self) -> int:
        """The bytes of the model's weights, before it is sized."""
        layout = MachineLayout.uniform(self._layout.addresses, 1, 1, 1, None)
        with temporary_runtime_dir() as folder, self._downloads(self.order.model).in_use(self.order.model):
            return (await self._make_offer(self._group(layout, folder, None), None)).weight_bytes

    async def _carry_out(self) -> None:
        state, ports, params = self.state, None, None
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._downloads(self.order.model).in_use(self.order.model))
            if self._join_url and self.order.action != "pull":
                ports = stack.enter_context(self._reserving_ports(self._settings.port_range))
                # The gateway's own port is kept with the first model's.
                own = {name: port for name, port in state.record.ports.items() if name == "gateway"}
                ports.reserve(port_requests(self._layout, beside_gateway=True))
                state.update(ports=own | ports.numbers)
                params = JoinParams(machine=self.machine.state.record.id, shelf=state.store)
            layout = self._as_planned(self._layout, local=self._local)
            group = self._group(layout, stack.enter_context(temporary_runtime_dir()), ports)
            if self.order.action == "pull":
                await self._pull(group)
                return
            template = _read_template(self._settings) if ports else None
            if self.order.action == "plan":
                offer = await self._make_offer(group, params)
                if ports and offer.kind == "chat":
                    heartbeat = self._share(stack, group, ports, template)
                    while not heartbeat.registered:  # noqa: ASYNC110
                        await asyncio.sleep(_POLL_SECONDS)
                    # The others have been told of this commit, even if the branch moves.
                    revision = heartbeat.config.manifest.revision
                    group.settings = group.settings.model_copy(update={"revision": revision})
                await self._await_plan(offer, group)
            plan = await self._provision(group, params)
            if ports and plan.kind == "chat":
                self._log_blocks(plan)
                (self._heartbeat or self._share(stack, group, ports, template)).spans = plan.spans
            if ports:
                ports.release()
            progress = self._heartbeat and ClusterProgress(self._heartbeat, self.log, "", "")

            def on_status(status: GatewayStatus | None, started: bool) -> bool:
                if progress:
                    progress.on_status(status, started)
                if not self.ready and (progress.whole if progress else started):
                    self.ready = True
                    self.machine.changed.set()
                return True

            await self._serve(group, plan, on_status)

    def _group(
        self, layout: MachineLayout, runtime_dir: Path, ports: PortReservations | None
    ) -> ProcessGroup:
        return ProcessGroup(
            self._settings,
            layout,
            self.gateway,
            self.log,
            local=self._local,
            runtime_dir=runtime_dir,
            logdir=self.logdir,
            state=self.state if ports else None,
            ports=ports.numbers if ports else None,
            spawner=self.machine.spawner,
        )

    def _share(
        self, stack: contextlib.ExitStack, group: ProcessGroup, ports: PortReservations, template: str | None
    ) -> HeartbeatSender:
        """Tells the gateway what the model is, and serves its files."""
        settings, state = self._settings, self.state
        config = ClusterConfig(
            manifest=state.store.manifest(),
            local=self._local,
            dht_prefix=settings.dht_prefix,
            chat_template=template,
            defaults=ClusterDefaults.model_validate(dict(settings)),
        )
        self._heartbeat = HeartbeatSender(
            self.gateway, state, config, ports.public, group.peer_dir, self.log, self._join_url
        )
        stack.enter_context(run_file_server(ports.sockets[FILE_SERVER], state.store, self.gateway.secret))
        stack.enter_context(self._heartbeat.running())
        return self._heartbeat

    def _log_blocks(self, plan: MachinePlan) -> None:
        if not self._local:
            gaps = uncovered_ranges(plan.spans, plan.num_blocks)
            rest = f"; other machines must bring {describe_blocks(gaps)}" if gaps else ""
            self.log.info(f"this machine holds {describe_blocks(plan.spans)} of {plan.num_blocks}{rest}")


def _read_template(settings: MachineOptions) -> str | None:
    try:
        return settings.chat_template.read_text("utf-8-sig") if settings.chat_template else None
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read --chat-template {settings.chat_template}: {error}") from error
