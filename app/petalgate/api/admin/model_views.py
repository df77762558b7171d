"""A model's state, memory and disk use, as `/admin/models` gives them."""

from typing import Literal

from pydantic import BaseModel

from petalgate.cluster.models.catalog import CatalogEntry
from petalgate.cluster.models.controller import ModelController
from petalgate.pool.pool import WorkerPool
from petalgate_common.cluster.model_messages import DiskUse, InstanceReport, MachineReport, ModelKind

State = Literal[
    "pulling", "loading", "ready", "incomplete", "unloading", "removing", "idle", "unloaded", "failed"
]
_STATES: dict[str, State] = {
    "planning": "loading",
    "loading": "loading",
    "pulling": "pulling",
    "draining": "unloading",
    "stopping": "unloading",
    "removing": "removing",
    "idle": "idle",
    "unloaded": "unloaded",
}


class ModelOnMachine(BaseModel):
    id: str
    host: str
    # Of Petalgate.
    version: str
    # "stored" if the machine only has files of it.
    state: str
    problem: str
    blocks: list[tuple[int, int]]
    # Its processes with their KV caches full.
    memory_bytes: int
    disk_bytes: int
    # The part of `disk_bytes` that a removal would free.
    fetched_bytes: int
    downloaded_bytes: int
    download_bytes: int


class ManagedModel(BaseModel):
    id: str
    aliases: list[str]
    kind: ModelKind | None
    state: State
    problem: str
    context_length: int
    idle_timeout: float | None
    machines: list[ModelOnMachine]


class ManagedModels(BaseModel):
    # False on a gateway that no `up` or `start` runs. It lists the models of its workers, and can change nothing.
    managed: bool
    data: list[ManagedModel]


def describe_models(controller: ModelController, pool: WorkerPool) -> ManagedModels:
    others = {*pool.dispatcher.models(), *controller.reports.stored_models()} - controller.entries.keys()
    models = [describe_model(model, controller, pool) for model in (*controller.entries, *sorted(others))]
    return ManagedModels(managed=controller.managed, data=models)


def describe_model(model: str, controller: ModelController, pool: WorkerPool) -> ManagedModel:
    served = pool.model_kinds()
    entry = controller.entries.get(model) or CatalogEntry(
        model=model, step="loaded" if model in served else "unloaded"
    )
    instances = controller.reports.instances(entry)
    state, problem = _state(entry, controller, pool)
    return ManagedModel(
        id=model,
        aliases=list(entry.aliases),
        kind=entry.kind or served.get(model),
        state=state,
        problem=problem,
        context_length=pool.context_length(model) if state == "ready" else 0,
        idle_timeout=entry.idle_seconds(controller.idle_timeout) if model in controller.entries else None,
        machines=[
            _on_machine(machine, instances.get(machine.id), machine.disk.get(model, DiskUse()))
            for machine in controller.reports.machines
            if machine.id in instances or model in machine.disk
        ],
    )


def _state(entry: CatalogEntry, controller: ModelController, pool: WorkerPool) -> tuple[State, str]:
    if entry.step != "loaded":
        failed = entry.step == "unloaded" and entry.problem
        return "failed" if failed else _STATES[entry.step], entry.problem
    if pool.dispatcher.ready(entry.model):
        return "ready", ""
    if (own := controller.reports.on_gateway_machine(entry)) and own.state == "failed":
        return "failed", own.problem
    states = {instance.state for instance in controller.reports.instances(entry).values()}
    if states & {"planning", "downloading", "starting"}:
        return "loading", ""
    return "incomplete", pool.dispatcher.why_unavailable(entry.model)


def _on_machine(machine: MachineReport, instance: InstanceReport | None, disk: DiskUse) -> ModelOnMachine:
    running = instance or InstanceReport(state="done")
    needed = running.download_bytes
    return ModelOnMachine(
        id=machine.id,
        host=machine.host,
        version=machine.version,
        state="stored" if running.state == "done" else running.state,
        problem=running.problem,
        blocks=list(running.spans),
        memory_bytes=running.memory_bytes,
        disk_bytes=disk.total_bytes,
        fetched_bytes=disk.fetched_bytes,
        downloaded_bytes=min(disk.total_bytes, needed) if running.state == "downloading" else needed,
        download_bytes=needed,
    )
