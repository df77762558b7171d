"""Which machines are in the cluster, and which blocks each holds."""

from petalgate.cluster.span_assignment import choose_spans
from petalgate.pool.errors import InvalidRequestError, OverloadedError, UnavailableError
from petalgate_common.cluster import messages
from petalgate_common.cluster.messages import BlockClaim, ClusterConfig, MachineInfo, enclosing_span

MAX_MACHINES = 256


class MachineRegistry:
    """The last heartbeat of each machine, for the /cluster/ routes on the gateway's event loop.

    It is only in memory: after a restart of the gateway, the next heartbeats fill it again.
    """

    def __init__(self) -> None:
        self.config_digest: str | None = None
        self._config: ClusterConfig | None = None
        self._latest: dict[str, tuple[MachineInfo, float]] = {}
        # The last claim of each movable machine, and the spans that machines have yet to move to.
        self._claims: dict[str, BlockClaim] = {}
        self.moves: dict[str, tuple[int, int]] = {}

    @property
    def config(self) -> ClusterConfig:
        if self._config is None:
            raise UnavailableError("it is still starting, or was not started by `up --host` or `start`")
        return self._config

    @config.setter
    def config(self, config: ClusterConfig) -> None:
        self._config, self.config_digest = config, config.digest()

    def machines(self, now: float) -> list[MachineInfo]:
        for key, (machine, received_at) in list(self._latest.items()):
            if now - received_at >= messages.LEASE_SECONDS or self._outdated(machine):
                del self._latest[key]
                self._claims.pop(key, None)
                self.moves.pop(key, None)
        return [machine for machine, _ in self._latest.values()]

    def join_url(self, now: float) -> str | None:
        return next((machine.join_url for machine in self.machines(now) if machine.join_url), None)

    def record_heartbeat(self, machine: MachineInfo, now: float) -> None:
        if self._outdated(machine):
            return
        if len(self.machines(now)) >= MAX_MACHINES and machine.id not in self._latest:
            raise OverloadedError(f"{MAX_MACHINES} machines have already joined")
        # The gateway's machine lists no hash for a shard that it never saw, so the others must agree.
        shards = self._config.manifest.shards if self._config else {}
        for name in (name for name in machine.files if name in shards and shards[name] is None):
            others = (other.files.get(name) for other in self.machines(now) if other.id != machine.id)
            if any(content not in (None, machine.files[name]) for content in others):
                raise InvalidRequestError(
                    f"another machine holds other weights as {name}; check --model-folder"
                )
        if not machine.movable:
            self._claims.pop(machine.id, None)
        if not machine.movable or enclosing_span(machine.spans) == self.moves.get(machine.id):
            self.moves.pop(machine.id, None)
        if machine.id in self.moves:
            machine = machine.model_copy(update={"spans": (self.moves[machine.id],)})
        elif machine.spans is None and machine.id in self._latest:
            machine = machine.model_copy(update={"spans": self._latest[machine.id][0].spans})
        self._latest[machine.id] = machine, now

    def grant(self, claim: BlockClaim, now: float) -> tuple[int, int]:
        """The claimant's span. Other machines may be given new ones, which they find in `moves`."""
        total = self.config.manifest.num_blocks
        machines = {machine.id: machine for machine in self.machines(now)}
        claimant = machines.pop(claim.machine, MachineInfo(id=claim.machine))
        spans = choose_spans(claim, total, machines.values(), self._claims)
        granted = spans.pop(claim.machine)
        self.moves.pop(claim.machine, None)
        self.record_heartbeat(claimant.model_copy(update={"spans": (granted,)}), now)
        self._claims[claim.machine] = claim
        for key, span in spans.items():
            self.moves[key] = span
            self._latest[key] = machines[key].model_copy(update={"spans": (span,)}), self._latest[key][1]
        return granted

    def _outdated(self, machine: MachineInfo) -> bool:
        return bool(self.config_digest) and machine.card_digest not in (None, self.config_digest)
