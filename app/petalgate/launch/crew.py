"""One machine's processes, from their plan to their end. `up`, `join` and `start` all run theirs through this."""

import asyncio
import contextlib
import hashlib
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from platformdirs import user_log_path
from pydantic import BaseModel

from petalgate.launch.child import Child
from petalgate.launch.home import Home
from petalgate.launch.ports import swarm_berth
from petalgate.launch.reporter import own_nodes
from petalgate.launch.roles import derive
from petalgate.launch.seats import Layout, Seat, is_wildcard
from petalgate.launch.spawner import Spawner
from petalgate.launch.supervisor import supervise
from petalgate.launch.voice import Voice
from petalgate_proto.forking import ForkServerSettings
from petalgate_proto.launching import Enrolment, MachineOptions, Order, Plan, Share
from petalgate_proto.process import StartupError
from petalgate_proto.rendezvous import Rendezvous
from petalgate_proto.settings import GatewaySettings, NodeSettings, Settings, WorkerSettings
from petalgate_proto.values import join_address

_SIZING_OPTIONS = {
    "model",
    "device",
    "dtype",
    "quantize",
    "max_memory",
    "kv_memory",
    "workers",
    "nodes",
    "replicas",
}
# They do not change how many blocks fit, and the hash that a machine has stored must stay valid.
_OTHER_OPTIONS = {role: {"__all__": {"kv_dtype"}} for role in ("workers", "nodes")}


class _Worker(BaseModel):
    address: str
    model: str | None
    state: str
    missing_blocks: list[tuple[int, int]]
    pid: int | None


class _Node(BaseModel):
    peer_id: str
    pid: int | None


class _Model(BaseModel):
    id: str
    ready: bool
    window: int


class Status(BaseModel):
    """What a supervisor reads of `/admin/status`."""

    workers: list[_Worker]
    nodes: list[_Node]
    models: list[_Model] = []

    def context_length(self, name: str) -> int:
        """0 while the model is not served."""
        return next((model.window for model in self.models if model.id == name and model.ready), 0)


def make_logdir(settings: MachineOptions, name: str) -> Path:
    logdir = settings.logdir or user_log_path("petalgate") / name
    try:
        logdir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"cannot make the log folder: {error}; change --logdir") from error
    return logdir


class Crew:
    def __init__(
        self,
        settings: MachineOptions,
        layout: Layout,
        gateway: Rendezvous,
        voice: Voice,
        *,
        local: bool,
        scratch: Path,
        logdir: Path,
        home: Home | None = None,
        ports: Mapping[str, int] | None = None,
    ) -> None:
        """Without a `home` the machine is alone: it holds the whole model and keeps nothing."""
        self.peer_dir = scratch / "peers"
        self.peer_dir.mkdir(exist_ok=True)
        self._settings = settings
        self._layout = layout
        self._gateway = gateway
        self._voice = voice
        self._local = local
        self._scratch = scratch
        self._logdir = logdir
        self._home = home
        self._ports = ports or {}
        self._spawner = Spawner()

    def close(self) -> None:
        """Ends the fork server that `prepare` started."""
        self._spawner.close()

    def prepare(self, enrolment: Enrolment | None = None) -> Plan:
        """Sizes the processes and gets their weights. A machine of a cluster keeps the blocks that it chose."""
        layout, home = self._layout, self._home
        order = derive(
            Order,
            self._settings,
            workers=[seat.wish for seat in layout.workers],
            nodes=[seat.wish for seat in layout.nodes[:: layout.replicas]],
            replicas=layout.replicas,
            blocks=layout.blocks,
            local=self._local,
        )
        options = order.model_dump_json(include=_SIZING_OPTIONS, exclude=_OTHER_OPTIONS)
        sizing = hashlib.sha256(options.encode()).hexdigest()
        if home and enrolment and home.record.chosen_for == sizing:
            enrolment = enrolment.model_copy(update={"chosen": home.record.chosen})
        self._voice.say(f"getting {order.model}")
        self._spawner.start_server(derive(ForkServerSettings, self._settings, modules=self._modules()))
        plan = _run_prepare(order.model_copy(update={"enrolment": enrolment}), self._spawner)
        if home and plan.spans and not layout.blocks and not layout.nodes[0].wish.blocks:
            home.remember(chosen=((plan.spans[0][0], plan.spans[-1][1]), plan.num_blocks), chosen_for=sizing)
        return plan

    def run(self, plan: Plan, look: Callable[[Status | None, bool], bool]) -> bool:
        """`look` gets each status, and whether all the children have served; by returning false it stops them.

        True if a signal stopped them instead.
        """
        children = self._children(plan)
        self._voice.say(f"logs are in {self._logdir}")

        async def watch(started: asyncio.Event) -> None:
            said_context = 0
            while True:
                status = None
                with contextlib.suppress(StartupError):
                    status = await asyncio.to_thread(self._gateway.ask, "GET", "/admin/status", Status)
                    # One that has yet to hear of a change of model says nothing about ours.
                    status.workers = [w for w in status.workers if w.model in (None, self._settings.model)]
                    for child in children:
                        if not child.serving_since and self._serves(child, status):
                            child.serving_since = time.monotonic()
                if serving := all(child.serving_since for child in children):
                    started.set()
                context = status.context_length(self._settings.model) if status and serving else 0
                if context not in (0, said_context):
                    self._voice.say(f"the context length is {context:,} tokens")
                    said_context = context
                if not look(status, started.is_set()):
                    return
                await asyncio.sleep(1 if serving else 0.25 if self._home else 0.1)

        return asyncio.run(supervise(children, watch, self._settings.grace, self._voice))

    def _modules(self) -> list[str]:
        """What this machine's processes import."""
        workers, swarm = bool(self._layout.workers), not self._local
        needed = {
            "prepare": True,
            "worker": workers,
            "swarm.router": workers and swarm,
            "node": bool(self._layout.nodes) and swarm,
        }
        return [f"petalgate_worker.{module}" for module, used in needed.items() if used]

    def _serves(self, child: Child, status: Status) -> bool:
        # In a cluster, the blocks that a worker lacks may be another machine's.
        workers = [
            w for w in status.workers if w.state == "ready" or (self._home and w.state == "incomplete")
        ]
        if self._gateway.own:
            pids = {worker.pid for worker in workers} | {node.pid for node in status.nodes}
            return child.role == "gateway" or child.pid in pids - {None}
        # A process id means nothing on the gateway's machine, so ours give none.
        port = self._ports[child.name]
        if child.role == "worker":
            site = next(seat.site for seat in self._layout.workers if seat.name == child.name)
            # The gateway fills in a wildcard itself.
            host = site.announce or ("" if is_wildcard(site.listen) else site.listen)
            return any(worker.address.endswith(join_address(host, port)) for worker in workers)
        published = own_nodes(self.peer_dir).get(port, [])
        return any(address.endswith(f"/{node.peer_id}") for address in published for node in status.nodes)

    def _children(self, plan: Plan) -> list[Child]:
        layout = self._layout

        def child(name: str, role: str, settings: Settings, *, twinned: bool = False) -> Child:
            return Child(
                name,
                role,
                settings,
                self._logdir,
                self._voice,
                twinned=twinned,
                remote=not self._gateway.own,
                spawner=self._spawner,
            )

        children = []
        if self._gateway.own:
            addresses = [self._grpc_address(seat, to_call=True) for seat in layout.workers]
            children.append(
                child("gateway", "gateway", derive(GatewaySettings, self._settings, worker=addresses))
            )
        for seat, share in zip(layout.workers, plan.workers, strict=True):
            worker = derive(
                WorkerSettings,
                self._settings,
                seat.wish,
                **self._common(plan, seat, share, swarm_berth(seat.name)),
                addr=self._grpc_address(seat),
                local=self._local,
                gateway=None if self._gateway.own else self._gateway.url,
                steps_in_flight=self._settings.steps_in_flight or self._steps_in_flight(plan),
            )
            children.append(child(seat.name, "worker", worker, twinned=len(layout.workers) > 1))
        # Where fewer blocks fit than there are nodes, the last seats stay empty.
        for seat, share in zip(layout.nodes, plan.nodes, strict=False):
            node = derive(
                NodeSettings,
                self._settings,
                seat.wish,
                **self._common(plan, seat, share, seat.name),
                data_dir=(self._home.folder if self._home else self._scratch) / seat.name,
            )
            children.append(child(seat.name, "node", node, twinned=layout.replicas > 1))
        return children

    def _common(self, plan: Plan, seat: Seat, share: Share, berth: str) -> dict[str, object]:
        return {
            **dict(share),
            "revision": plan.revision,
            "model_folder": self._home.shelf.folder if self._home else self._settings.model_folder,
            "peer_dir": None if self._local else self.peer_dir,
            "listen": join_address(seat.site.listen, self._ports[berth]) if self._home else seat.site.listen,
            "announce": seat.site.announce and join_address(seat.site.announce, 0).removesuffix(":0"),
        }

    def _grpc_address(self, seat: Seat, *, to_call: bool = False) -> str:
        if seat.name not in self._ports:
            return f"unix:{self._scratch}/{seat.name}.sock"
        host = "localhost" if to_call and is_wildcard(seat.site.listen) else seat.site.listen
        return join_address(host, self._ports[seat.name])

    def _steps_in_flight(self, plan: Plan) -> int | None:
        """Nodes that share one device gain nothing from a split batch. Routes over machines are the worker's call."""
        if not self._local and find_gaps(plan.spans, plan.num_blocks):
            return None
        return max(min(len({share.device for share in plan.nodes}), len(set(plan.spans)), 16), 1)


def find_gaps(spans: Sequence[tuple[int, int]], num_blocks: int) -> list[tuple[int, int]]:
    gaps, reached = [], 0
    for start, stop in [*sorted(spans), (num_blocks, num_blocks)]:
        if start > reached:
            gaps.append((reached, start))
        reached = max(reached, stop)
    return gaps


def name_blocks(spans: Sequence[tuple[int, int]]) -> str:
    return (
        "blocks " + ", ".join(f"{start}:{stop}" for start, stop in sorted(set(spans)))
        if spans
        else "no blocks"
    )


def _run_prepare(order: Order, spawner: Spawner) -> Plan:
    """In a process of its own, so that the supervisor never holds torch, and the fork server no device."""
    process, stdin, stdout = spawner.spawn("prepare", order)
    with stdin, stdout:
        try:
            output = stdout.read()
            code = process.wait()
        finally:
            if process.poll() is None:
                os.kill(process.pid, signal.SIGKILL)
                process.wait()
    if code < 0:
        raise StartupError(f"the download was killed by {signal.Signals(-code).name}; try again")
    if code:
        # It has said why.
        raise SystemExit(code)
    return Plan.model_validate_json(output.splitlines()[-1])
