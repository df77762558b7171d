"""Tells the gateway every second what this machine holds, and passes the other machines' nodes to its own."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from petalgate.launch.home import Home
from petalgate.launch.voice import Voice
from petalgate_proto.cluster import FILES, Card, Endpoint, Machine, Message, News
from petalgate_proto.process import StartupError
from petalgate_proto.rendezvous import Rendezvous
from petalgate_proto.values import is_loopback

_PERIOD_SECONDS = 1
# A node reads only the first 4 KiB of each file in its --peer-dir.
_ADDRESSES_PER_FILE = 12


class Reporter:
    def __init__(
        self,
        gateway: Rendezvous,
        home: Home,
        card: Card,
        endpoints: Mapping[str, Endpoint],
        peer_dir: Path,
        voice: Voice,
        join_url: str | None = None,
    ) -> None:
        """The machine with a `join_url` is the gateway's, and gives it the card."""
        self.spans: tuple[tuple[int, int], ...] | None = None
        # The gateway knows of all this machine's nodes.
        self.complete = False
        # The gateway has come back with another card.
        self.outdated = False
        self.movable = False
        # The span that the gateway wants a movable machine to hold.
        self.assigned: tuple[int, int] | None = None
        self._gateway = gateway
        self._home = home
        self._card, self._card_digest = card, card.digest()
        self._endpoints = endpoints
        self._peer_dir = peer_dir
        self._voice = voice
        self._join_url = join_url

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # A thread, since it must go on through the download, which comes before the event loop.
        ended = threading.Event()
        threading.Thread(target=self._run, args=[ended], daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _run(self, ended: threading.Event) -> None:
        said = problem = ""
        while not ended.is_set():
            try:
                self._report()
                problem = ""
            except (StartupError, OSError) as error:
                problem = str(error)
            # A gateway of our own is away only while it starts, which its log shows.
            starting = self._join_url and "cannot reach" in problem
            if problem != said and not (starting or ended.is_set()):
                self._voice.say(f"{problem}; still trying" if problem else "in touch with the gateway again")
                said = problem
            ended.wait(_PERIOD_SECONDS)

    def _report(self) -> None:
        shelf, nodes = self._home.shelf, own_nodes(self._peer_dir)
        machine = Machine(
            id=self._home.record.id,
            card_digest=self._card_digest,
            join_url=self._join_url,
            endpoints={name: at for name, at in self._endpoints.items() if name == FILES or at[1] in nodes},
            spans=self.spans,
            movable=self.movable,
            peers=tuple(address for addresses in nodes.values() for address in addresses),
            files={name: content for name in self._card.manifest.files if (content := shelf.held(name))},
        )
        news = self._gateway.ask("POST", "/cluster/machines", News, machine)
        if news.card_digest != self._card_digest:
            if self._join_url:
                self._gateway.ask("POST", "/cluster/card", Message, self._card)
            elif news.card_digest:
                self.outdated = True
        # Kept until the machine has moved, even if a restarted gateway has forgotten it.
        self.assigned = news.blocks or self.assigned
        self.complete = self.spans is not None and len(nodes) >= len(self.spans)
        self._pass_on(news.peers)

    def _pass_on(self, peers: Sequence[str]) -> None:
        """Written anew each time, since nodes pass over entries that have grown old."""
        stale = set(self._peer_dir.glob("others-*.peer"))
        for first in range(0, len(peers), _ADDRESSES_PER_FILE):
            draft, path = self._peer_dir / "others.new", self._peer_dir / f"others-{first}.peer"
            draft.write_text("\n".join(peers[first : first + _ADDRESSES_PER_FILE]))
            stale.discard(draft.replace(path))
        for path in stale:
            path.unlink()


def own_nodes(peer_dir: Path) -> dict[int, list[str]]:
    """By port, the addresses that this machine's nodes have published."""
    found = {}
    for path in peer_dir.glob("*.peer"):
        with contextlib.suppress(OSError, ValueError, IndexError):
            if not path.name.startswith("others-"):
                # Each is /ip4/HOST/tcp/PORT/p2p/ID.
                addresses = path.read_text().split()
                outer = [address for address in addresses if not is_loopback(address.split("/")[2])]
                found[int(addresses[0].split("/")[4])] = outer or addresses
    return found
