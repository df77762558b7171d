"""The gateway's side of the set of models: it takes admins' commands and launchers' reports, and gives orders."""

import asyncio
import logging
import time
from collections.abc import Mapping
from pathlib import Path

from petalgate.cluster.machine_registry import MachineRegistry
from petalgate.cluster.models.catalog import UNFINISHED, CatalogEntry, read_catalog, write_catalog
from petalgate.cluster.models.errors import ModelChangeFailedError, ModelConflictError
from petalgate.cluster.models.reports import MachineReports
from petalgate.cluster.models.steps import Clock, Steps, new_run
from petalgate.pool.errors import UnavailableError, UnknownModelError
from petalgate.pool.pool import WorkerPool
from petalgate_common.cluster.messages import LEASE_SECONDS
from petalgate_common.cluster.model_messages import MAX_MODELS, MachineReport, ModelOptions, ModelOrders
from petalgate_common.config.values import format_size
from petalgate_common.errors import StartupError

_log = logging.getLogger(__name__)

MAX_ALIASES = 16
_AT_REST = ("loaded", "idle", "unloaded")
_DOING = {"draining": "unloading", "stopping": "unloading", "planning": "loading"}
_POLL_SECONDS = 0.05


class ModelController:
    """Owns the catalog, and a `MachineRegistry` for each model. It runs on the gateway's event loop.

    Models advance only when a launcher reports. Without a `path`, no launcher runs this gateway and it has no models.
    """

    def __init__(self, path: Path | None, pool: WorkerPool, idle_timeout: float | None = None) -> None:
        self.managed, self.idle_timeout = path is not None, idle_timeout
        self.entries = {entry.model: entry for entry in (read_catalog(path) if path else ())}
        self.reports = MachineReports()
        self.first_registry = MachineRegistry()
        self._path, self._pool = path, pool
        self._steps = Steps(self.reports, pool.dispatcher, self._advice, idle_timeout)
        self._clocks: dict[str, Clock] = {}
        self._registries: dict[tuple[str, str], MachineRegistry] = {}

    def find(self, name: str) -> CatalogEntry | None:
        """By its id or a short name."""
        return self.entries.get(name) or next((e for e in self.entries.values() if name in e.aliases), None)

    def registry(self, key: str) -> MachineRegistry:
        """The machines that hold one model; see `ModelOrder.key`."""
        if not key:
            return self.first_registry
        if not (entry := next((each for each in self.entries.values() if each.key == key), None)):
            raise UnavailableError("the cluster has no such model")
        return self._registries.setdefault((key, entry.run), MachineRegistry())

    def has_workers(self, model: str) -> bool:
        return bool(self._pool.dispatcher.workers_of(model))

    def mark_used(self, model: str) -> None:
        self._clock(model).last_used = time.monotonic()

    def receive(self, report: MachineReport) -> ModelOrders:
        if not self.managed:
            return ModelOrders(managed=False)
        if self._pool.draining or not (self.reports.started or report.runs_gateway):
            raise UnavailableError("the gateway is starting or stopping")
        now = time.monotonic()
        self.reports.record(report, now)
        if report.runs_gateway:
            self._pool.registry.set_launched({at for each in report.instances for at in each.workers})
        try:
            entries = list(self.entries.values())
            self._store({e.model: self._steps.advance(e, self._clock(e.model), now) for e in entries})
        except ModelChangeFailedError as error:
            _log.error("%s", error)
        orders = (
            self._steps.order(e, report.id, runs_gateway=report.runs_gateway) for e in self.entries.values()
        )
        return ModelOrders(orders=tuple(filter(None, orders)))

    def load(
        self,
        name: str,
        options: ModelOptions | None = None,
        alias: str | None = None,
        idle_timeout: float | None = None,
    ) -> str:
        """Begins a load, and returns the model's id. An `idle_timeout` of 0 removes it; None keeps each as it is."""
        entry = self._entry_to_change(name, new=True)
        if entry.step in ("loaded", "planning", "loading") and not self._has_failed(entry):
            if options not in (None, entry.options):
                raise ModelConflictError(f"{entry.model} is loaded with other options; unload it first")
        else:
            self._require_at_rest(entry)
            first_step = "planning" if entry.key else "loading"
            entry = self._begun(entry).changed(step=first_step, options=options or entry.options)
        if idle_timeout is not None:
            entry = entry.changed(idle_timeout=idle_timeout)
        self._store(self._with_alias(entry, alias))
        self.mark_used(entry.model)
        return entry.model

    def pull(self, name: str, options: ModelOptions | None = None, alias: str | None = None) -> str:
        """Begins a download to the gateway's machine. A model that is loaded needs none."""
        entry = self._entry_to_change(name, new=True)
        if entry.step == "unloaded":
            entry = self._begun(entry).changed(step="pulling", options=options or entry.options)
        elif entry.step != "pulling":
            self._require_at_rest(entry)
        self._store(self._with_alias(entry, alias))
        return entry.model

    def unload(self, name: str) -> str:
        """Begins an unload, or cancels a load or a pull. Of a model that has failed, it forgets the failure."""
        entry = self._entry_to_change(name)
        after = "removing" if entry.step != "loaded" and entry.after_stop == "removing" else "unloaded"
        step = {"loaded": "draining", "idle": "unloaded", **dict.fromkeys(UNFINISHED, "stopping")}
        changed = entry.changed(step=step.get(entry.step, entry.step), after_stop=after, problem="")
        self._store({entry.model: None if self._is_only_a_failure(entry) else changed})
        return entry.model

    def remove(self, name: str) -> str:
        entry = self._entry_to_change(name)
        if entry.step in ("loaded", "idle"):
            raise ModelConflictError(f"{entry.model} is {entry.step}; unload it first")
        if entry.step != "removing":
            self._require_at_rest(entry)
            self._store({entry.model: entry.changed(step="removing", run=new_run(), problem="", aliases=())})
        return entry.model

    async def settled(self) -> None:
        """Just after its start, the gateway has yet to hear what the machines hold."""
        deadline = time.monotonic() + LEASE_SECONDS
        while self.managed and not self.reports.settled(now := time.monotonic()):
            if now > deadline:
                raise UnavailableError("the gateway has not heard from its launcher")
            await asyncio.sleep(_POLL_SECONDS)

    async def at_rest(self, model: str) -> CatalogEntry | None:
        """Waits for the end of what is being done to the model."""
        while (entry := self.entries.get(model)) and entry.step not in _AT_REST:
            self._refuse_if_draining()
            await asyncio.sleep(_POLL_SECONDS)
        return entry

    def _entry_to_change(self, name: str, *, new: bool = False) -> CatalogEntry:
        if not self.managed:
            raise ModelConflictError(
                "this gateway was not started by `up` or `start`; start and stop its workers yourself"
            )
        self._refuse_if_draining()
        if entry := self.find(name):
            return entry
        if not (new or name in self.reports.stored_models()):
            known = ", ".join(sorted({*self.entries, *self.reports.stored_models()})) or "none"
            raise UnknownModelError(f"there is no model {name[:200]!r}; the models are: {known}", "model")
        if new and len(self.entries) >= MAX_MODELS:
            if not (failed := next(filter(self._is_only_a_failure, self.entries.values()), None)):
                raise ModelConflictError(f"the cluster has {MAX_MODELS} models already; remove one")
            self._store({failed.model: None})
        return CatalogEntry(model=name, step="unloaded")

    def _begun(self, entry: CatalogEntry) -> CatalogEntry:
        """If the work fails, the model goes back to how it is now."""
        known = entry.model in self.entries and not self._is_only_a_failure(entry)
        has_files = known or entry.model in self.reports.stored_models()
        after = "idle" if entry.step == "idle" else "unloaded" if has_files else "removing"
        return entry.changed(run=new_run(), after_stop=after, problem="", planned={}, unused=())

    def _is_only_a_failure(self, entry: CatalogEntry) -> bool:
        undone = (entry.step, entry.after_stop) == ("unloaded", "removing")
        return undone and bool(entry.problem) and entry.flag_index is None

    def _has_failed(self, entry: CatalogEntry) -> bool:
        own = self.reports.on_gateway_machine(entry)
        return entry.step == "loaded" and own is not None and own.state == "failed"

    def _require_at_rest(self, entry: CatalogEntry) -> None:
        if entry.step not in _AT_REST:
            doing = _DOING.get(entry.step, entry.step)
            raise ModelConflictError(f"{entry.model} is still {doing}; try again when that is done")

    def _with_alias(self, entry: CatalogEntry, alias: str | None) -> dict[str, CatalogEntry]:
        """Two models cannot share a short name. A loaded model takes it over, so that clients need not change."""
        if alias is None or alias in entry.aliases:
            return {entry.model: entry}
        if alias in (entry.model, *self.entries, *self._pool.dispatcher.models()):
            raise ModelConflictError(f"{alias} is the id of a model; choose another short name", "alias")
        if len(entry.aliases) >= MAX_ALIASES:
            raise ModelConflictError(f"{entry.model} has {MAX_ALIASES} short names already", "alias")
        changes = {entry.model: entry.changed(aliases=(*entry.aliases, alias))}
        if holder := self.find(alias):
            if entry.step != "loaded" and holder.step != "unloaded":
                raise ModelConflictError(
                    f"{alias} is the short name of {holder.model}; load this model first, and then again with it",
                    "alias",
                )
            changes[holder.model] = holder.changed(aliases=tuple(a for a in holder.aliases if a != alias))
        return changes

    def _store(self, changes: Mapping[str, CatalogEntry | None]) -> None:
        """Nothing changes unless it is on the disk."""
        entries = dict(self.entries)
        for model, entry in changes.items():
            # The order of the loads decides who gets memory first at the next start.
            if entry is None or (
                entry.step == "planning" and entry.flag_index is None and entry != entries.get(model)
            ):
                entries.pop(model, None)
            if entry:
                entries[model] = entry
        if entries == self.entries:
            return
        assert self._path
        try:
            write_catalog(self._path, entries.values())
        except StartupError as error:
            raise ModelChangeFailedError(str(error)) from error
        before, self.entries = self.entries, entries
        for model in changes:
            old, new = before.get(model), entries.get(model)
            if (old and old.step) != (new and new.step):
                self._on_step(model, old, new)
        self._clocks = {model: clock for model, clock in self._clocks.items() if model in entries}
        runs = {(entry.key, entry.run) for entry in entries.values()}
        self._registries = {run: each for run, each in self._registries.items() if run in runs}

    def _on_step(self, model: str, old: CatalogEntry | None, new: CatalogEntry | None) -> None:
        self._clock(model).waiting_since = None
        if old and old.step == "stopping":
            self._pool.registry.forget(model)
        if new and new.problem and not (old and old.problem):
            _log.warning("model %r failed: %s", model, " ".join(new.problem.split()))
        _log.info("model %r is %s", model, new.step if new else "removed")

    def _clock(self, model: str) -> Clock:
        return self._clocks.get(model) or self._clocks.setdefault(model, Clock(time.monotonic()))

    def _advice(self) -> str:
        taken = {
            entry.model: sum(each.memory_bytes for each in self.reports.instances(entry).values())
            for entry in self.entries.values()
            if entry.step == "loaded"
        }
        models = ", ".join(f"{model} ({format_size(size)})" for model, size in taken.items() if size)
        return f"\nYou could unload {models}, or load one again with a --max-memory." if models else ""

    def _refuse_if_draining(self) -> None:
        if self._pool.draining:
            raise UnavailableError("the gateway is shutting down")
