"""Which processes a machine runs, and on which addresses."""

import contextlib
import ipaddress
import socket
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from petalgate_proto.launching import Wish


class Site(NamedTuple):
    listen: str
    announce: str | None
    # Where the other machines reach it. Empty stands for wherever they reach the gateway.
    host: str

    @classmethod
    def at(cls, listen: str, announce: str | None) -> Self:
        return cls(listen or "0.0.0.0", announce, announce or ("" if is_wildcard(listen) else listen))


class Seat(NamedTuple):
    name: str
    role: Literal["worker", "node"]
    site: Site
    wish: Wish
    # 0 leaves the choice to us.
    port: int = 0


class Layout(NamedTuple):
    site: Site
    workers: Sequence[Seat]
    # Each span's replicas follow one another.
    nodes: Sequence[Seat]
    replicas: int = 1
    # To be cut among the nodes, if they name none of their own.
    blocks: tuple[int, int] | None = None

    @classmethod
    def uniform(
        cls, site: Site, workers: int, nodes: int, replicas: int, blocks: tuple[int, int] | None
    ) -> Self:
        return cls(
            site,
            [Seat(f"worker-{index}", "worker", site, Wish()) for index in range(workers)],
            [Seat(f"node-{index}", "node", site, Wish()) for index in range(nodes * replicas)],
            replicas,
            blocks,
        )


def is_wildcard(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_unspecified
    return not host


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
