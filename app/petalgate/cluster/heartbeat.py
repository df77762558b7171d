"""Tells the gateway every second what this machine holds, and passes the other machines' nodes to its own."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from petalgate.cluster.machine_state import MachineState
from petalgate_common.cluster import messages
from petalgate_common.cluster.gateway_client import GatewayClient, GatewayUnreachableError
from petalgate_common.cluster.messages import FILE_SERVER
from petalgate_common.config.values import is_loopback
from petalgate_common.errors import StartupError
from petalgate_common.files import atomic_path

_PERIOD_SECONDS = 1
# A node reads only the first 4 KiB of each file in its --peer-dir.
_ADDRESSES_PER_FILE = 12


class _Log(Protocol):
    def info(self, text: str) -> None: ...


@dataclass
class HeartbeatSender:
    """Keeps this machine in the gateway's `MachineRegistry`, from a thread that it owns while `running`.

    The launcher's event loop sets `spans` and `movable`, and reads what the replies have said.
    """

    gateway: GatewayClient
    state: MachineState
    config: messages.ClusterConfig
    endpoints: Mapping[str, messages.Endpoint]
    peer_dir: Path
    log: _Log
    # Set on the gateway's own machine, which gives the gateway its `config`.
    join_url: str | None = None
    spans: tuple[tuple[int, int], ...] | None = None
    movable: bool = False

    def __post_init__(self) -> None:
        # The gateway has this config.
        self.registered = False
        # The gateway knows of all this machine's nodes.
        self.complete = False
        # The gateway has come back with another config.
        self.outdated = False
        # The span that the gateway wants a movable machine to hold.
        self.assigned: tuple[int, int] | None = None
        self._digest = self.config.digest()
        self._reported_nodes: dict[int, list[str]] | None = None
        self._wake = threading.Event()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # A thread, since it must go on through the download, which comes before the event loop.
        ended = threading.Event()
        threading.Thread(target=self._run, args=[ended], daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            self._wake.set()

    def send_if_changed(self) -> None:
        """Brings the next heartbeat forward if none has arrived yet, or a node has started since the last."""
        if self._reported_nodes != local_node_addresses(self.peer_dir):
            self._wake.set()

    def _run(self, ended: threading.Event) -> None:
        logged = ""
        while not ended.is_set():
            problem = ""
            try:
                self._send()
            except (StartupError, OSError) as error:
                # A gateway of our own is unreachable only while it starts, which its log shows.
                starting = self.join_url and isinstance(error, GatewayUnreachableError)
                problem = logged if starting else str(error)
            if problem != logged and not ended.is_set():
                self.log.info(f"{problem}; still trying" if problem else "in touch with the gateway again")
                logged = problem
            self._wake.wait(_PERIOD_SECONDS)
            self._wake.clear()

    def _send(self) -> None:
        store, nodes = self.state.store, local_node_addresses(self.peer_dir)
        listening = {key: at for key, at in self.endpoints.items() if key == FILE_SERVER or at[1] in nodes}
        machine = messages.MachineInfo(
            id=self.state.record.id,
            card_digest=self._digest,
            join_url=self.join_url,
            endpoints=listening,
            spans=self.spans,
            movable=self.movable,
            peers=tuple(address for addresses in nodes.values() for address in addresses),
            files={name: info for name in self.config.manifest.files if (info := store.lookup(name))},
        )
        reply = self.gateway.request("POST", "/cluster/machines", messages.HeartbeatReply, machine)
        self.registered = reply.card_digest == self._digest
        if not self.registered:
            if self.join_url:
                self.gateway.request("POST", "/cluster/card", messages.ClusterMessage, self.config)
                self._wake.set()
            elif reply.card_digest:
                self.outdated = True
        # Kept until the machine has moved, even if a restarted gateway has forgotten it.
        self.assigned = reply.blocks or self.assigned
        self.complete = self.spans is not None and len(nodes) >= len(self.spans)
        self._reported_nodes = nodes
        self._write_peers(reply.peers)

    def _write_peers(self, peers: Sequence[str]) -> None:
        """Writes the files anew each time, since nodes ignore those that have grown old."""
        stale = set(self.peer_dir.glob("others-*.peer"))
        for first in range(0, len(peers), _ADDRESSES_PER_FILE):
            stale.discard(path := self.peer_dir / f"others-{first}.peer")
            with atomic_path(path) as temporary:
                temporary.write_text("\n".join(peers[first : first + _ADDRESSES_PER_FILE]))
        for path in stale:
            path.unlink()


def local_node_addresses(peer_dir: Path) -> dict[int, list[str]]:
    """By port, the addresses that this machine's nodes have published."""
    found = {}
    for path in peer_dir.glob("*.peer"):
        with contextlib.suppress(OSError, ValueError, IndexError):
            if not path.name.startswith("others-"):
                # Each is /ip4/HOST/tcp/PORT/p2p/ID.
                addresses = path.read_text().split()
                external = [address for address in addresses if not is_loopback(address.split("/")[2])]
                found[int(addresses[0].split("/")[4])] = external or addresses
    return found
