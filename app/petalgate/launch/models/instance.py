"""One order of the gateway, as one machine carries it out."""

import asyncio
import contextlib
import dataclasses
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from petalgate.launch.gateway_status import GatewayStatus
from petalgate.launch.models.machine import Machine, short_name
from petalgate.launch.ports import PortReservations
from petalgate.launch.process_group import ProcessGroup, StatusCallback
from petalgate.launch.process_specs import MachineLayout
from petalgate.launch.supervisor.loop import StopRequest
from petalgate_common.cluster.model_messages import (
    MAX_PROBLEM_CHARACTERS,
    InstanceReport,
    InstanceState,
    ModelOffer,
    ModelOrder,
)
from petalgate_common.config.provision_messages import JoinParams, MachinePlan, MemoryBudget
from petalgate_common.errors import StartupError
from petalgate_common.model_store.download_log import DownloadLog

# A model that waits this long for its description or its blocks no longer keeps the others from being sized.
_SIZING_SECONDS = 60


class ModelInstance(ABC):
    """Owns the model's memory, ports and processes on this machine, from `run` until it returns.

    `ModelAgent` runs it on the launcher's event loop, and keeps `order` current.
    """

    def __init__(self, machine: Machine, order: ModelOrder) -> None:
        self.machine, self.order = machine, order
        self.state = machine.state.of_model(order.key)
        self.gateway = dataclasses.replace(machine.gateway, model_key=order.key)
        self.log = dataclasses.replace(machine.log, model=short_name(order))
        self.logdir = machine.logdir / short_name(order)
        self.stop = StopRequest()
        self.error: StartupError | None = None
        # Its failure before it has served ends the command.
        self.required = False
        self.has_served = False
        # Those that were begun with it. The earlier get memory first, and leave a share for the later.
        self.earlier: Sequence[ModelInstance] = ()
        self.later: Sequence[ModelInstance] = ()
        # It has its memory, or does not keep the others waiting for it any longer.
        self.sized = asyncio.Event()
        self.prepared = asyncio.Event()
        self._phase: InstanceState = "planning"
        self._offer: ModelOffer | None = None
        self._plan: MachinePlan | None = None
        self._workers: tuple[str, ...] = ()
        self._has_children = False
        self._order_changed = asyncio.Event()

    @abstractmethod
    async def _carry_out(self) -> None:
        """Plans, pulls or serves. It raises `StartupError`."""

    async def run(self) -> None:
        try:
            await (asyncio.to_thread(self._remove) if self.order.action == "remove" else self._carry_out())
        except StartupError as error:
            self.error = error
        except Exception as error:
            # The other models go on.
            for line in traceback.format_exc().splitlines():
                self.log.info(line)
            self.error = StartupError(f"{type(error).__name__}: {error}")
        finally:
            self.machine.memory.release(self)
            self.sized.set()
            self.prepared.set()
            self._enter("failed" if self.error else "done")

    def update(self, order: ModelOrder) -> None:
        self.order = order
        self._order_changed.set()

    def request_stop(self) -> bool:
        """Returns false if there is no process to drain, so that its task is to be cancelled."""
        self.stop.requested.set()
        if self._phase not in ("done", "failed"):
            self._phase = "stopping"
        return self._has_children

    def report(self) -> InstanceReport:
        plan, offer = self._plan, self._offer
        running = plan if self._phase not in ("done", "failed") else None
        return InstanceReport(
            model=self.order.model,
            key=self.order.key,
            run=self.order.run,
            state=self._phase,
            problem=str(self.error or "")[:MAX_PROBLEM_CHARACTERS],
            kind=plan.kind if plan else offer.kind if offer else None,
            offer=offer if self.order.action == "plan" else None,
            weight_bytes=plan.weight_bytes if plan else 0,
            spans=running.spans if running else (),
            memory_bytes=self.machine.memory.bytes_of(self),
            download_bytes=running.download_bytes if running else 0,
            workers=self._workers,
        )

    def _enter(self, phase: InstanceState) -> None:
        if phase != self._phase and (self._phase != "stopping" or phase in ("done", "failed")):
            self._phase = phase
            self.machine.changed.set()

    @contextlib.contextmanager
    def _reserving_ports(self, port_range: tuple[int, int] | None) -> Iterator[PortReservations]:
        all_ports, key = self.machine.ports, self.order.key
        with PortReservations(port_range, self.state.record.ports, all_ports.values()) as ports:
            all_ports[key] = ports.taken
            try:
                yield ports
            finally:
                del all_ports[key]

    def _downloads(self, model: str) -> DownloadLog:
        return DownloadLog.of(self.machine.data_dir, model)

    async def _make_offer(self, group: ProcessGroup, params: JoinParams | None) -> ModelOffer:
        async with self.machine.sizing:
            budget = self._budget(None)
        return await group.make_offer(params, budget)

    async def _await_plan(self, offer: ModelOffer, group: ProcessGroup) -> None:
        """Gives the gateway the offer, and the group the blocks that the gateway then chooses."""
        self._offer = offer
        self._enter("planned")
        while self.order.action == "plan":
            self._order_changed.clear()
            await self._order_changed.wait()
        group.layout = self._as_planned(group.layout, local=group.local)

    def _as_planned(self, layout: MachineLayout, *, local: bool) -> MachineLayout:
        if not self.order.planned or self.order.action == "plan":
            return layout
        if local:
            return layout if self.order.blocks else layout._replace(workers=())
        return layout._replace(blocks=self.order.blocks, nodes=layout.nodes if self.order.blocks else ())

    async def _provision(self, group: ProcessGroup, params: JoinParams | None) -> MachinePlan:
        """Takes the model's memory, and gets its weights."""
        machine, record = self.machine, self.state.record
        for instance in self.earlier:
            await instance.sized.wait()
        machine.memory.release(self)
        sized_for = f"{self.order.run} {group.sizing_digest()}"
        if record.memory and record.memory[0].partition(" ")[0] != self.order.run:
            self.state.update(chosen=None, chosen_for="")
        earlier_bytes = record.memory[1] if record.memory and record.memory[0] == sized_for else None
        await machine.sizing.acquire()
        with contextlib.ExitStack() as sizing:
            sizing.callback(machine.sizing.release)
            sizing.callback(self.sized.set)
            sizing.callback(asyncio.get_running_loop().call_later(_SIZING_SECONDS, sizing.close).cancel)

            def on_plan(plan: MachinePlan) -> None:
                self._plan = plan
                machine.memory.take(self, plan.memory)
                self._enter("downloading")
                sizing.close()

            plan = await group.provision(params, self._budget(earlier_bytes), on_plan)
        usable = max((device.usable_bytes for device in plan.memory.values()), default=0)
        self.state.update(memory=(sized_for, usable))
        self.prepared.set()
        return plan

    def _budget(self, earlier_bytes: int | None) -> MemoryBudget:
        """A model that is not alone takes no more than at its last start, so that the same models fit again."""
        memory, own = self.machine.memory, self.order
        waiting = [each for each in self.later if not each.sized.is_set()]
        # A model that the cluster lacks blocks of shares with none that it has whole.
        sharing = [
            each.order.weight_bytes
            for each in waiting
            if (own.ready or not each.order.ready) and not (earlier_bytes and each.state.record.memory)
        ]
        fields = {
            "share": own.weight_bytes / (own.weight_bytes + sum(sharing)) if own.weight_bytes else 1,
            "later_models": len(sharing),
            "earlier_bytes": earlier_bytes if waiting or self.earlier or memory.in_use else None,
            "limit_bytes": own.options.max_memory,
        }
        return memory.budget().model_copy(update=fields)

    async def _pull(self, group: ProcessGroup) -> None:
        def on_plan(plan: MachinePlan) -> None:
            self._plan = plan
            self._enter("downloading")

        await group.pull(on_plan)

    async def _serve(
        self, group: ProcessGroup, plan: MachinePlan, on_status: StatusCallback, banner: str = ""
    ) -> bool:
        """Returns true after `request_stop`, and false if `on_status` ended it."""

        def follow(status: GatewayStatus | None, started: bool) -> bool:
            if started:
                self.has_served = True
                self._enter("serving")
            return on_status(status, started)

        self._workers = group.local_worker_addresses()
        self._has_children = True
        self._enter("starting")
        try:
            return await group.serve(plan, self.stop, follow, banner)
        finally:
            self._has_children, self._workers = False, ()

    def _remove(self) -> None:
        self._downloads(self.order.model).remove()
        self.machine.state.forget_model(self.order.model)
