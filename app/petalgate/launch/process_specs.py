"""Which processes a machine runs, and on which addresses."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self, TypeVar

from petalgate_common.config.launch_settings import JoinSettings, UpSettings
from petalgate_common.config.provision_messages import ResourceRequest
from petalgate_common.config.values import is_wildcard
from petalgate_common.nvidia import count_cards

_Settings = TypeVar("_Settings", UpSettings, JoinSettings)


class HostAddresses(NamedTuple):
    """The --listen and --announce of a process."""

    listen: str
    announce: str | None
    # Where the other machines reach it. Empty stands for wherever they reach the gateway.
    host: str

    @classmethod
    def at(cls, listen: str, announce: str | None = None) -> Self:
        return cls(listen or "0.0.0.0", announce, announce or ("" if is_wildcard(listen) else listen))


class ProcessSpec(NamedTuple):
    name: str
    role: Literal["worker", "node"]
    addresses: HostAddresses
    resources: ResourceRequest = ResourceRequest()
    # 0 takes any free port.
    port: int = 0


class MachineLayout(NamedTuple):
    addresses: HostAddresses
    workers: Sequence[ProcessSpec]
    # Each span's replicas follow one another.
    nodes: Sequence[ProcessSpec]
    replicas: int = 1
    # To be cut among the nodes, if they name none of their own.
    blocks: tuple[int, int] | None = None

    @classmethod
    def uniform(
        cls, addresses: HostAddresses, workers: int, nodes: int, replicas: int, blocks: tuple[int, int] | None
    ) -> Self:
        worker_specs = [ProcessSpec(f"worker-{index}", "worker", addresses) for index in range(workers)]
        node_specs = [ProcessSpec(f"node-{index}", "node", addresses) for index in range(nodes * replicas)]
        return cls(addresses, worker_specs, node_specs, replicas, blocks)

    def unplaced(self) -> Self:
        """The same processes for a model other than the first, for which the blocks, ports and sizes were chosen."""

        def free(specs: Sequence[ProcessSpec]) -> list[ProcessSpec]:
            own = (
                ResourceRequest(device=each.resources.device, threads=each.resources.threads)
                for each in specs
            )
            return [spec._replace(port=0, resources=asked) for spec, asked in zip(specs, own, strict=True)]

        return self._replace(workers=free(self.workers), nodes=free(self.nodes), blocks=None)


def with_a_node_per_card(settings: _Settings) -> _Settings:
    """Processes on one card take turns, and each costs it a CUDA context. Counts that the user gave stay."""
    cards = count_cards(settings.device)
    counts = {"nodes": cards, "workers": min(settings.workers, 1)} if cards else {}
    return settings.model_copy(update={key: counts[key] for key in counts.keys() - settings.model_fields_set})
