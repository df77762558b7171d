"""Chooses a machine's ports, the same ones as last time where it can, and holds them until they are used."""

import contextlib
import errno
import socket
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from petalgate.launch.seats import Layout, Site, family_of
from petalgate_proto.cluster import FILES, Endpoint
from petalgate_proto.process import StartupError
from petalgate_proto.values import join_address


class Berth(NamedTuple):
    name: str
    site: Site
    # 0 leaves the choice to us.
    port: int = 0
    # Other machines connect to it, which they need not to a worker's end of the swarm.
    public: bool = True


def berths_of(layout: Layout, *, beside_gateway: bool) -> list[Berth]:
    berths = [Berth(FILES, layout.site), *(Berth(seat.name, seat.site, seat.port) for seat in layout.nodes)]
    for seat in layout.workers:
        # Beside the gateway, a Unix socket does unless a port was asked for.
        if seat.port or not beside_gateway:
            berths.append(Berth(seat.name, seat.site, seat.port, public=not beside_gateway))
        berths.append(Berth(swarm_berth(seat.name), seat.site, public=False))
    return berths


def swarm_berth(worker: str) -> str:
    return f"{worker}-swarm"


class Ports(contextlib.ExitStack):
    def __init__(self, port_range: tuple[int, int] | None, earlier: Mapping[str, int]) -> None:
        super().__init__()
        self.sockets: dict[str, socket.socket] = {}
        self.numbers: dict[str, int] = {}
        self.public: dict[str, Endpoint] = {}
        self._range = port_range
        self._earlier = earlier

    def reserve(self, berths: Iterable[Berth]) -> None:
        first, last = self._range or (1, 65535)
        # In this order, so that a newcomer cannot take a port that another needs.
        for berth in sorted(berths, key=lambda berth: (not berth.port, berth.name not in self._earlier)):
            earlier = self._earlier.get(berth.name, 0)
            choices = [earlier] * (first <= earlier <= last) + (
                list(range(first, last + 1)) if self._range else [0]
            )
            if not any(self._take(berth, port) for port in ([berth.port] if berth.port else choices)):
                raise StartupError(
                    f"port {berth.port} of {berth.name} is in use; stop what holds it, or give another"
                    if berth.port
                    else f"no port of {first}-{last} is left for {berth.name}; widen --port-range"
                )

    def release(self) -> None:
        """Hands the ports over to the children."""
        for name in self.sockets.keys() - {FILES}:
            self.sockets.pop(name).close()

    def _take(self, berth: Berth, port: int) -> bool:
        host = berth.site.listen
        try:
            holder = self.enter_context(socket.create_server((host, port), family=family_of(host)))
        except (OSError, TypeError) as error:
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                return False
            raise StartupError(
                f"cannot listen on {join_address(host, port)}: {error}; --listen takes an address of this "
                "machine, and --announce one that only the others see"
            ) from error
        self.sockets[berth.name], self.numbers[berth.name] = holder, holder.getsockname()[1]
        if berth.public:
            self.public[berth.name] = berth.site.host, self.numbers[berth.name]
        return True
