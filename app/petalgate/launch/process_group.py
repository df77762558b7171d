"""One model's processes on one machine, from their plan to their exit."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path

from platformdirs import user_log_path

from petalgate.cluster.heartbeat import local_node_addresses
from petalgate.cluster.machine_state import MachineState
from petalgate.launch.gateway_status import GatewayStatus
from petalgate.launch.ports import swarm_port_name
from petalgate.launch.process_specs import MachineLayout, ProcessSpec
from petalgate.launch.supervisor.child import SupervisedProcess
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate.launch.supervisor.loop import StopRequest, supervise
from petalgate.launch.supervisor.spawner import PlanCallback, Spawner
from petalgate_common.async_tasks import race
from petalgate_common.block_ranges import uncovered_ranges
from petalgate_common.cluster.gateway_client import GatewayClient
from petalgate_common.cluster.messages import enclosing_span
from petalgate_common.cluster.model_messages import ModelOffer
from petalgate_common.config.launch_settings import MachineOptions
from petalgate_common.config.provision_messages import (
    Allocation,
    JoinParams,
    MachinePlan,
    MemoryBudget,
    PrepareReply,
    PrepareRequest,
)
from petalgate_common.config.settings import NodeSettings, WorkerSettings
from petalgate_common.config.values import is_wildcard, join_address
from petalgate_common.errors import StartupError
from petalgate_common.files import atomic_path, writing
from petalgate_common.fork_protocol import ForkServerSettings
from petalgate_common.model_store.download_log import DownloadLog
from petalgate_common.security.runtime_dir import RestorableFolder

_RESTORE_SECONDS = 0.25
# Gets the gateway's status, if it answered, and whether every child has served. Returning false stops the children.
StatusCallback = Callable[[GatewayStatus | None, bool], bool]


def make_logdir(settings: MachineOptions, name: str) -> Path:
    logdir = settings.logdir or user_log_path("petalgate") / name
    try:
        logdir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"cannot make the log folder: {error}; change --logdir") from error
    return logdir


@dataclass
class ProcessGroup:
    """One model's workers and nodes on one machine: `provision` sizes them and gets their weights, `serve` runs them.

    It owns the children, and lives on the launcher's event loop.
    """

    settings: MachineOptions
    layout: MachineLayout
    gateway: GatewayClient
    log: LogMux
    _: KW_ONLY
    # Each worker holds all the blocks, and there is no swarm.
    local: bool
    runtime_dir: Path
    logdir: Path
    # Both are None on a machine that is in no cluster: it holds the whole model, and needs no fixed ports.
    state: MachineState | None = None
    ports: Mapping[str, int] | None = None
    spawner: Spawner = field(default_factory=Spawner)

    def __post_init__(self) -> None:
        self.peer_dir = self.runtime_dir / "peers"
        self.peer_dir.mkdir(exist_ok=True)
        self._restorable = RestorableFolder(self.peer_dir)
        # `join` puts the cluster's chat template there, and a worker reads it at each start.
        self._runtime_files = {
            path: path.read_bytes() for path in self.runtime_dir.iterdir() if path.is_file()
        }
        self._has_gateway = self.gateway.is_child_process

    def sizing_digest(self) -> str:
        """A hash of the options that decide how many blocks fit. It is stored, so every release must give the same."""
        memory_options = {"model", "device", "dtype", "quantize", "max_memory", "kv_memory"}
        options = self._request().model_dump_json(
            include=memory_options | {"workers", "nodes", "replicas"},
            exclude={role: {"__all__": {"kv_dtype"}} for role in ("workers", "nodes")},
        )
        return hashlib.sha256(options.encode()).hexdigest()

    async def make_offer(self, join_params: JoinParams | None, budget: MemoryBudget) -> ModelOffer:
        offer = (await self._prepare(None, task="plan", enrolment=join_params, budget=budget)).offer
        assert offer
        return offer

    async def pull(self, on_plan: PlanCallback) -> None:
        self.log.info(f"getting {self.settings.model}")
        await self._prepare(on_plan, task="pull")

    async def provision(
        self, join_params: JoinParams | None, budget: MemoryBudget, on_plan: PlanCallback | None = None
    ) -> MachinePlan:
        """A machine of a cluster keeps the blocks that it chose before, unless its options have changed."""
        layout, state, digest = self.layout, self.state, self.sizing_digest()
        if state and join_params and state.record.chosen_for == digest:
            join_params = join_params.model_copy(update={"chosen": state.record.chosen})
        self.log.info(f"getting {self.settings.model}")
        plan = (await self._prepare(on_plan, enrolment=join_params, budget=budget)).plan
        assert plan
        if plan.kind != "chat":
            # It is whole in one worker, and no other machine gets its files.
            self.layout, self.local, self.state = (
                MachineLayout.uniform(layout.addresses, 1, 0, 1, None),
                True,
                None,
            )
        elif state and plan.spans and not layout.blocks and not layout.nodes[0].resources.blocks:
            state.update(chosen=(enclosing_span(plan.spans), plan.num_blocks), chosen_for=digest)
        return plan

    def local_worker_addresses(self) -> tuple[str, ...]:
        """Where a gateway on this machine calls the workers. Those of other machines register themselves."""
        return tuple(
            self._grpc_address(spec, to_call=True) for spec in self.layout.workers if self._has_gateway
        )

    async def serve(
        self,
        plan: MachinePlan,
        stop: StopRequest | None,
        on_status: StatusCallback | None = None,
        banner: str = "",
        beside: Sequence[SupervisedProcess] = (),
    ) -> bool:
        """Prints `banner` once every child serves. Returns true after `stop`, and false if `on_status` ended it."""
        children = [*beside, *self._children(plan)]
        with writing(self.logdir, "--logdir"):
            self.logdir.mkdir(exist_ok=True)
        self.log.info(f"logs are in {self.logdir}")

        async def watch(started: asyncio.Event) -> None:
            logged_context = 0
            while True:
                status = await asyncio.to_thread(self._read_status)
                for child in children:
                    if status and not child.serving_since and self._is_serving(child, status):
                        child.serving_since = time.monotonic()
                serving = all(child.serving_since for child in children)
                context = status.context_length(self.settings.model) if status and serving else 0
                if context not in (0, logged_context):
                    self.log.info(f"the context length is {context:,} tokens")
                    logged_context = context
                if serving and banner and not started.is_set():
                    print(banner, flush=True)
                if serving:
                    started.set()
                if on_status and not on_status(status, started.is_set()):
                    return
                if self._has_gateway:
                    await asyncio.sleep(1 if context else 0.25 if serving else 0.1)
                else:
                    # Less often, since many machines may be asking one gateway.
                    await asyncio.sleep(1 if serving else 0.25)

        async def watch_and_restore(started: asyncio.Event) -> None:
            await race(watch(started), self._keep_runtime_dir())

        return await supervise(children, watch_and_restore, self.settings.grace, self.log, stop)

    def _request(self) -> PrepareRequest:
        layout = self.layout
        return PrepareRequest.merge(
            self.settings,
            workers=[spec.resources for spec in layout.workers],
            nodes=[spec.resources for spec in layout.nodes[:: layout.replicas]],
            replicas=layout.replicas,
            blocks=layout.blocks,
            local=self.local,
            download_log=DownloadLog.of(self.settings.data_dir, self.settings.model).path,
        )

    async def _prepare(self, on_plan: PlanCallback | None, **fields: object) -> PrepareReply:
        await self.spawner.start_server(ForkServerSettings.merge(self.settings, modules=self._modules()))
        return await self.spawner.prepare(self._request().model_copy(update=fields), on_plan)

    async def _keep_runtime_dir(self) -> None:
        """Makes it again if it is deleted. Each child makes its own socket or address file again."""
        logged = ""
        while True:
            try:
                self._restorable.restore()
                # A node may have been quicker, with a wider mode.
                self.runtime_dir.chmod(0o700)
                for path, data in self._runtime_files.items():
                    if not path.exists():
                        with atomic_path(path) as temporary:
                            temporary.write_bytes(data)
            except OSError as error:
                if str(error) != logged:
                    self.log.info(f"cannot make the runtime folder again: {error}")
                logged = str(error)
            await asyncio.sleep(_RESTORE_SECONDS)

    def _modules(self) -> list[str]:
        """What this machine's processes import, for the fork server to import once."""
        needed = {
            "provision.prepare": True,
            "worker.main": self.layout.workers,
            "swarm.client.router": self.layout.workers and not self.local,
            "node.main": self.layout.nodes and not self.local,
        }
        return [f"petalgate_worker.{module}" for module, used in needed.items() if used]

    def _read_status(self) -> GatewayStatus | None:
        with contextlib.suppress(StartupError):
            status = self.gateway.request("GET", "/admin/status", GatewayStatus)
            # A worker of another model says nothing about ours.
            status.workers = [w for w in status.workers if w.model in (None, self.settings.model)]
            return status
        return None

    def _is_serving(self, child: SupervisedProcess, status: GatewayStatus) -> bool:
        # In a cluster, the blocks that a worker lacks may be another machine's.
        states = ("ready", "incomplete") if self.state else ("ready",)
        workers = [worker for worker in status.workers if worker.state in states]
        if self._has_gateway:
            pids = {worker.pid for worker in workers} | {node.pid for node in status.nodes}
            return child.role == "gateway" or child.pid in pids - {None}
        # The processes of other machines report no id, so they are recognised by their addresses.
        port = self._port(child.name)
        if child.role == "worker":
            listen, announce, _ = next(w.addresses for w in self.layout.workers if w.name == child.name)
            # The gateway fills in a wildcard itself.
            address = join_address(announce or ("" if is_wildcard(listen) else listen), port)
            return any(worker.address.endswith(address) for worker in workers)
        published = local_node_addresses(self.peer_dir).get(port, [])
        return any(address.endswith(f"/{node.peer_id}") for address in published for node in status.nodes)

    def _children(self, plan: MachinePlan) -> Iterator[SupervisedProcess]:
        layout, settings, remote = self.layout, self.settings, not self._has_gateway
        child = partial(
            SupervisedProcess, logdir=self.logdir, log=self.log, remote=remote, spawner=self.spawner
        )
        for spec, allocation in zip(layout.workers, plan.workers, strict=True):
            worker = WorkerSettings.merge(
                settings,
                spec.resources,
                **self._options(plan, spec, allocation),
                addr=self._grpc_address(spec),
                local=self.local,
                gateway=self.gateway.url if remote else None,
                steps_in_flight=settings.steps_in_flight or self._steps_in_flight(plan),
            )
            yield child(spec.name, "worker", worker, has_replica=len(layout.workers) > 1)
        # Where fewer blocks fit than there are nodes, the last nodes are not started.
        for spec, allocation in zip(layout.nodes, plan.nodes, strict=False):
            options = self._options(plan, spec, allocation)
            data_dir = (self.state.folder if self.state else self.runtime_dir) / spec.name
            node = NodeSettings.merge(settings, spec.resources, **options, data_dir=data_dir)
            yield child(spec.name, "node", node, has_replica=layout.replicas > 1)

    def _options(self, plan: MachinePlan, spec: ProcessSpec, allocation: Allocation) -> dict[str, object]:
        """The options that both workers and nodes get from the plan and the layout."""
        listen, announce, _ = spec.addresses
        port = self._port(swarm_port_name(spec.name) if spec.role == "worker" else spec.name)
        return dict(allocation) | {
            "revision": plan.revision,
            "model_folder": self.state.store.folder if self.state else self.settings.model_folder,
            "peer_dir": None if self.local else self.peer_dir,
            "listen": join_address(listen, port) if port else listen,
            "announce": announce and join_address(announce, 0).removesuffix(":0"),
        }

    def _grpc_address(self, spec: ProcessSpec, *, to_call: bool = False) -> str:
        if not (port := self._port(spec.name)):
            return f"unix:{self.runtime_dir}/{spec.name}.sock"
        host = spec.addresses.listen
        return join_address("localhost" if to_call and is_wildcard(host) else host, port)

    def _port(self, name: str) -> int:
        return self.ports.get(name, 0) if self.ports else 0

    def _steps_in_flight(self, plan: MachinePlan) -> int | None:
        """One for each device that has a node. None leaves it to the worker, whose route crosses machines."""
        if not self.local and uncovered_ranges(plan.spans, plan.num_blocks):
            return None
        return max(min(len({node.device for node in plan.nodes}), len(set(plan.spans)), 16), 1)
