"""When a model goes from one step to the next. It does no I/O, and is given the time."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

from petalgate.cluster.models.catalog import UNFINISHED, CatalogEntry
from petalgate.cluster.models.placement import Offered, describe_shortage, place_model
from petalgate.cluster.models.reports import MachineReports
from petalgate.pool.dispatcher import Dispatcher
from petalgate_common.cluster.model_messages import Action, ModelOrder

# A joined machine that has made no offer this long after the gateway's is left out of the plan.
OFFER_SECONDS = 120
# How long a model may lack blocks before its load fails or, once it is loaded, other machines are asked.
WHOLE_SECONDS = 60
# Running requests have this long to finish before an unload stops their workers.
DRAIN_SECONDS = 3600
# A request that was let in is with the dispatcher by then.
_ADMISSION_SECONDS = 1


def new_run() -> str:
    return secrets.token_hex(8)


@dataclass
class Clock:
    """The times that belong to one model."""

    last_used: float
    # Since when its step has waited for what has a deadline.
    waiting_since: float | None = None

    def waited(self, now: float) -> float:
        self.waiting_since = self.waiting_since or now
        return now - self.waiting_since


@dataclass(frozen=True)
class Steps:
    reports: MachineReports
    dispatcher: Dispatcher
    # Says what could be unloaded to make room.
    advice: Callable[[], str]
    idle_timeout: float | None = None

    def advance(self, entry: CatalogEntry, clock: Clock, now: float) -> CatalogEntry | None:
        """The entry as it is to be now; None if nothing is left of it."""
        if self.dispatcher.has_requests(entry.model):
            clock.last_used = now
        if own := self.reports.on_gateway_machine(entry):
            entry = entry.changed(
                kind=own.kind or entry.kind, weight_bytes=own.weight_bytes or entry.weight_bytes
            )
        if not self.reports.settled(now):
            return entry
        idle_seconds = entry.idle_seconds(self.idle_timeout)
        match entry.step:
            case "planning":
                return self._plan(entry, clock, now)
            case "loading":
                return self._load(entry, clock, now)
            case "pulling" if own and own.state in ("done", "failed"):
                pulled = entry.changed(step="unloaded", after_stop="unloaded")
                return _failed(entry, own.problem) if own.problem else pulled
            case "loaded" if not self.dispatcher.ready(entry.model):
                clock.last_used = now
                # The machines that the plan did without may have room for what is missing.
                return entry.changed(unused=()) if clock.waited(now) > WHOLE_SECONDS else entry
            case "loaded" if idle_seconds and now - clock.last_used > max(idle_seconds, _ADMISSION_SECONDS):
                length = max(worker.context_length for worker in self.dispatcher.ready(entry.model))
                return entry.changed(step="stopping", after_stop="idle", context_length=length)
            case "loaded":
                clock.waiting_since = None
            case "draining" if (
                now - clock.last_used > _ADMISSION_SECONDS or clock.waited(now) > DRAIN_SECONDS
            ):
                return entry.changed(step="stopping")
            case "stopping" if not self.reports.runs_anywhere(entry):
                return entry.changed(step=entry.after_stop, run=new_run(), planned={}, unused=())
            case "removing":
                return self._remove(entry)
        return entry

    def order(self, entry: CatalogEntry, machine_id: str, *, runs_gateway: bool) -> ModelOrder | None:
        """What that machine is to do for the entry."""
        action: Action = "serve"
        own = self.reports.on_gateway_machine(entry)
        if entry.step == "removing":
            action = "remove"
        elif entry.step in ("stopping", "idle", "unloaded") or not (runs_gateway or entry.kind == "chat"):
            return None
        elif entry.step in ("planning", "pulling"):
            # The others get the model's description from the gateway's machine.
            if not (runs_gateway or (own and own.offer)):
                return None
            action = "plan" if entry.step == "planning" else "pull"
        elif machine_id in entry.unused:
            return None
        elif entry.step == "loading" and entry.planned and machine_id not in entry.planned:
            # A machine that came after the plan waits for the end of the load.
            return None
        return to_order(entry, machine_id, action, ready=bool(self.dispatcher.ready(entry.model)))

    def _plan(self, entry: CatalogEntry, clock: Clock, now: float) -> CatalogEntry:
        own = self.reports.on_gateway_machine(entry)
        if own and own.state == "failed":
            return _failed(entry, own.problem)
        if not (own and own.offer):
            return entry
        instances, offered = self.reports.instances(entry), {}
        for machine in self.reports.machines[: None if own.offer.kind == "chat" else 1]:
            found = instances.get(machine.id)
            if found and (found.offer or found.state == "failed"):
                offered[machine.id] = Offered(
                    machine.host, None if found.problem else found.offer, found.problem
                )
            elif clock.waited(now) < OFFER_SECONDS:
                return entry
            else:
                offered[machine.id] = Offered(machine.host, None, f"it made no offer in {OFFER_SECONDS} s")
        if not (planned := place_model(offered)):
            return _failed(entry, describe_shortage(entry.model, offered) + self.advice())
        return entry.changed(step="loading", planned=planned, unused=tuple(offered.keys() - planned.keys()))

    def _load(self, entry: CatalogEntry, clock: Clock, now: float) -> CatalogEntry:
        instances, present = self.reports.instances(entry), [each.id for each in self.reports.machines]
        if any(key not in present for key in entry.planned):
            return _failed(entry, "a machine left the cluster during the load")
        # The first --model has no plan, since each machine's own options say what it holds of that one.
        for key in entry.planned or present[:1]:
            if key in instances and instances[key].state == "failed":
                advice = "" if entry.planned else self.advice()
                return _failed(entry, f"on {self.reports.host(key)}: {instances[key].problem}{advice}")
        states = [instances[key].state if key in instances else None for key in entry.planned or present]
        whole = bool(self.dispatcher.ready(entry.model))
        if whole and all(state == "serving" for state in (states if entry.planned else states[:1])):
            clock.last_used = now
            return entry.changed(step="loaded", after_stop="unloaded")
        if all(state in ("serving", "failed") for state in states) and clock.waited(now) > WHOLE_SECONDS:
            return _failed(entry, self.dispatcher.why_unavailable(entry.model))
        return entry

    def _remove(self, entry: CatalogEntry) -> CatalogEntry | None:
        instances = self.reports.instances(entry)
        ended = {key: each for key, each in instances.items() if each.state in ("done", "failed")}
        if any(machine.id not in ended for machine in self.reports.machines):
            return entry
        failures = [
            f"on {self.reports.host(key)}: {each.problem}" for key, each in ended.items() if each.problem
        ]
        # What is left of a failed load keeps its problem, and a model of the --model options its place.
        if (problem := entry.problem or "; ".join(failures)) or entry.flag_index is not None:
            return entry.changed(step="unloaded", problem=problem, run=new_run())
        return None


def to_order(
    entry: CatalogEntry, machine_id: str, action: Action = "serve", *, ready: bool = False
) -> ModelOrder:
    return ModelOrder(
        model=entry.model,
        key=entry.key,
        run=entry.run,
        action=action,
        options=entry.options,
        planned=machine_id in entry.planned,
        blocks=entry.planned.get(machine_id),
        loading=entry.step in UNFINISHED,
        weight_bytes=entry.weight_bytes,
        ready=ready,
    )


def _failed(entry: CatalogEntry, problem: str) -> CatalogEntry:
    return entry.changed(step="stopping", problem=problem)
