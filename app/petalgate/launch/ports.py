"""Chooses a machine's ports, the same ones as last time where it can, and holds them until they are used."""

import contextlib
import errno
import socket
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from petalgate.launch.process_specs import HostAddresses, MachineLayout
from petalgate_common.cluster.messages import FILE_SERVER, Endpoint
from petalgate_common.config.values import family_of, join_address
from petalgate_common.errors import StartupError


class PortRequest(NamedTuple):
    name: str
    addresses: HostAddresses
    # 0 takes any free port.
    port: int = 0
    # Other machines must be able to connect to it. A worker's swarm port only dials out.
    public: bool = True


def port_requests(layout: MachineLayout, *, beside_gateway: bool) -> list[PortRequest]:
    requests = [PortRequest(FILE_SERVER, layout.addresses)]
    requests += [PortRequest(spec.name, spec.addresses, spec.port) for spec in layout.nodes]
    for spec in layout.workers:
        # Beside the gateway, a worker uses a Unix socket unless a port was asked for.
        if spec.port or not beside_gateway:
            requests.append(PortRequest(spec.name, spec.addresses, spec.port, public=not beside_gateway))
        requests.append(PortRequest(swarm_port_name(spec.name), spec.addresses, public=False))
    return requests


def swarm_port_name(worker: str) -> str:
    return f"{worker}-swarm"


class PortReservations(contextlib.ExitStack):
    """Owns a listening socket for each port, so that nothing else takes it before its process starts."""

    def __init__(
        self,
        port_range: tuple[int, int] | None,
        earlier: Mapping[str, int],
        excluded: Collection[set[int]] = (),
    ) -> None:
        """`excluded` has the `taken` of other reservations, whose processes may not be listening yet."""
        super().__init__()
        self.taken: set[int] = set()
        self._excluded = excluded
        self.sockets: dict[str, socket.socket] = {}
        self.numbers: dict[str, int] = {}
        self.public: dict[str, Endpoint] = {}
        self._range = port_range
        self._earlier = earlier

    def reserve(self, requests: Iterable[PortRequest]) -> None:
        first, last = self._range or (1, 65535)
        # Fixed and earlier ports first, so that a new process cannot take one of them.
        for request in sorted(requests, key=lambda each: (not each.port, each.name not in self._earlier)):
            earlier = self._earlier.get(request.name, 0)
            free = range(first, last + 1) if self._range else [0]
            choices = [earlier, *free] if first <= earlier <= last else free
            if not any(self._take(request, port) for port in ([request.port] if request.port else choices)):
                raise StartupError(
                    f"port {request.port} of {request.name} is in use; stop what holds it, or give another"
                    if request.port
                    else f"no port of {first}-{last} is left for {request.name}; widen --port-range"
                )

    def release(self) -> None:
        """Frees the ports for the children. The file server keeps its socket."""
        for name in self.sockets.keys() - {FILE_SERVER}:
            self.sockets.pop(name).close()

    def _take(self, request: PortRequest, port: int) -> bool:
        host = request.addresses.listen
        try:
            listener = self.enter_context(socket.create_server((host, port), family=family_of(host)))
        except (OSError, TypeError) as error:
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                return False
            raise StartupError(
                f"cannot listen on {join_address(host, port)}: {error}; --listen takes an address of this "
                "machine, and --announce one that only the others see"
            ) from error
        number = listener.getsockname()[1]
        if any(number in ports for ports in self._excluded):
            # It stays open until the next attempt has its port, so that the system offers another.
            with listener:
                return not port and self._take(request, 0)
        self.taken.add(number)
        self.sockets[request.name], self.numbers[request.name] = listener, number
        if request.public:
            self.public[request.name] = request.addresses.host, self.numbers[request.name]
        return True
