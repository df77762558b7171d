"""Which machines are in the cluster. It is only in memory: each machine reports itself again every second."""

from petalgate.pool.errors import InvalidRequestError, OverloadedError, UnavailableError
from petalgate_proto.cluster import LEASE_SECONDS, Card, Claim, Machine

MAX_MACHINES = 256


class Directory:
    def __init__(self) -> None:
        self.card_digest: str | None = None
        self._card: Card | None = None
        self._heard: dict[str, tuple[Machine, float]] = {}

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
        if machine.spans is None and machine.id in self._heard:
            machine = machine.model_copy(update={"spans": self._heard[machine.id][0].spans})
        self._heard[machine.id] = machine, now

    def grant(self, claim: Claim, now: float) -> tuple[int, int]:
        """Petals' rule, applied before the weights are fetched: the span whose blocks are least served."""
        total = self.card.manifest.num_blocks
        machines = {machine.id: machine for machine in self.machines(now)}
        claimant = machines.pop(claim.machine, Machine(id=claim.machine))
        holders = [0] * total
        for start, stop in (span for machine in machines.values() for span in machine.spans or ()):
            for block in range(start, min(stop, total)):
                holders[block] += 1
        count = min(claim.num_blocks, total)
        start = min(range(total - count + 1), key=lambda first: sorted(holders[first : first + count]))
        self.note(claimant.model_copy(update={"spans": ((start, start + count),)}), now)
        return start, start + count

    def _outdated(self, machine: Machine) -> bool:
        return bool(self.card_digest) and machine.card_digest not in (None, self.card_digest)
