"""Which machines are in the cluster. It is only in memory: each machine reports itself again every second."""

from petalgate.api.cluster_spans import choose_spans
from petalgate.pool.errors import InvalidRequestError, OverloadedError, UnavailableError
from petalgate_proto.cluster import LEASE_SECONDS, Card, Claim, Machine, extent

MAX_MACHINES = 256


class Directory:
    def __init__(self) -> None:
        self.card_digest: str | None = None
        self._card: Card | None = None
        self._heard: dict[str, tuple[Machine, float]] = {}
        # The last claim of each movable machine, and the spans that machines have yet to move to.
        self._claims: dict[str, Claim] = {}
        self.moves: dict[str, tuple[int, int]] = {}

    @property
    def card(self) -> Card:
        if self._card is None:
            raise UnavailableError("it is still starting, or was not started by `up --host` or `start`")
        return self._card

    @card.setter
    def card(self, card: Card) -> None:
        self._card, self.card_digest = card, card.digest()

    def machines(self, now: float) -> list[Machine]:
        self._heard = {
            key: (machine, heard)
            for key, (machine, heard) in self._heard.items()
            if now - heard < LEASE_SECONDS and not self._outdated(machine)
        }
        self._claims = {key: claim for key, claim in self._claims.items() if key in self._heard}
        self.moves = {key: span for key, span in self.moves.items() if key in self._heard}
        return [machine for machine, _ in self._heard.values()]

    def join_url(self, now: float) -> str | None:
        return next((machine.join_url for machine in self.machines(now) if machine.join_url), None)

    def note(self, machine: Machine, now: float) -> None:
        if self._outdated(machine):
            return
        if len(self.machines(now)) >= MAX_MACHINES and machine.id not in self._heard:
            raise OverloadedError(f"{MAX_MACHINES} machines have already joined")
        # The gateway's machine lists no hash for a shard that it never saw, so the others must agree.
        shards = self._card.manifest.shards if self._card else {}
        for name in (name for name in machine.files if name in shards and shards[name] is None):
            others = (other.files.get(name) for other in self.machines(now) if other.id != machine.id)
            if any(content not in (None, machine.files[name]) for content in others):
                raise InvalidRequestError(
                    f"another machine holds other weights as {name}; check --model-folder"
                )
        if not machine.movable:
            self._claims.pop(machine.id, None)
        if not machine.movable or extent(machine.spans) == self.moves.get(machine.id):
            self.moves.pop(machine.id, None)
        if machine.id in self.moves:
            machine = machine.model_copy(update={"spans": (self.moves[machine.id],)})
        elif machine.spans is None and machine.id in self._heard:
            machine = machine.model_copy(update={"spans": self._heard[machine.id][0].spans})
        self._heard[machine.id] = machine, now

    def grant(self, claim: Claim, now: float) -> tuple[int, int]:
        """The claimant's span. Other machines may be given new ones, which they find in `moves`."""
        total = self.card.manifest.num_blocks
        machines = {machine.id: machine for machine in self.machines(now)}
        claimant = machines.pop(claim.machine, Machine(id=claim.machine))
        spans = choose_spans(claim, total, machines.values(), self._claims)
        granted = spans.pop(claim.machine)
        self.moves.pop(claim.machine, None)
        self.note(claimant.model_copy(update={"spans": (granted,)}), now)
        self._claims[claim.machine] = claim
        for key, span in spans.items():
            self.moves[key] = span
            self._heard[key] = machines[key].model_copy(update={"spans": (span,)}), self._heard[key][1]
        return granted

    def _outdated(self, machine: Machine) -> bool:
        return bool(self.card_digest) and machine.card_digest not in (None, self.card_digest)
