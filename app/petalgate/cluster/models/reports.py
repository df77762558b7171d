"""The latest report of each machine's launcher."""

from petalgate.cluster.machine_registry import MAX_MACHINES
from petalgate.cluster.models.catalog import CatalogEntry
from petalgate.pool.errors import OverloadedError
from petalgate_common.cluster.messages import LEASE_SECONDS
from petalgate_common.cluster.model_messages import InstanceReport, MachineReport

# A machine that is running reports at least twice in this time.
_SETTLE_SECONDS = 2.5


class MachineReports:
    """It is only in memory: after a restart of the gateway, the next reports fill it again."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[MachineReport, float]] = {}
        self._first_at: float | None = None

    def record(self, report: MachineReport, now: float) -> None:
        self._latest = {key: each for key, each in self._latest.items() if now - each[1] < LEASE_SECONDS}
        if len(self._latest) >= MAX_MACHINES and report.id not in self._latest:
            raise OverloadedError(f"{MAX_MACHINES} machines have already joined")
        self._latest[report.id] = report, now
        if report.runs_gateway and self._first_at is None:
            self._first_at = now

    @property
    def started(self) -> bool:
        """Whether the gateway's own machine has reported."""
        return self._first_at is not None

    def settled(self, now: float) -> bool:
        """Whether every machine that is running has had the time to report to this gateway."""
        return self._first_at is not None and now - self._first_at >= _SETTLE_SECONDS

    @property
    def machines(self) -> list[MachineReport]:
        """The gateway's comes first."""
        return sorted((report for report, _ in self._latest.values()), key=lambda each: not each.runs_gateway)

    def instances(self, entry: CatalogEntry) -> dict[str, InstanceReport]:
        """By machine, what it does for the entry's current run."""
        return {
            machine.id: instance
            for machine in self.machines
            for instance in machine.instances
            if (instance.key, instance.run) == (entry.key, entry.run)
        }

    def on_gateway_machine(self, entry: CatalogEntry) -> InstanceReport | None:
        own = next((machine.id for machine in self.machines if machine.runs_gateway), "")
        return self.instances(entry).get(own)

    def runs_anywhere(self, entry: CatalogEntry) -> bool:
        return any(
            instance.key == entry.key and instance.state not in ("done", "failed")
            for machine in self.machines
            for instance in machine.instances
        )

    def stored_models(self) -> set[str]:
        """Those of which some machine has files that Petalgate fetched."""
        return {model for each in self.machines for model, use in each.disk.items() if use.fetched_bytes}

    def host(self, machine_id: str) -> str:
        return self._latest[machine_id][0].host
