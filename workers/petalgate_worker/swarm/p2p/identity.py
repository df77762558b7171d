"""What a node keeps across restarts: its key, its port and the peers that it knew."""

import contextlib
import hashlib
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import filelock
from hivemind.p2p import P2P
from pydantic import Field

from petalgate_common.errors import StartupError
from petalgate_common.files import StoredRecord, atomic_path, read_record, sync_to_disk, write_private

_log = logging.getLogger(__name__)


class _Record(StoredRecord):
    port: int = Field(default=0, ge=0, le=65535)
    # The --peer values under which `peers` were met. With others, the node may be in another swarm.
    given: list[str] = []
    peers: list[str] = []


class NodeIdentity:
    """One folder under `nodes/` in the data folder, locked for as long as this object lives."""

    def __init__(self, data_dir: Path, role: str, given_peers: Sequence[str]) -> None:
        """Takes the first identity for this role that no running process holds."""
        stem = hashlib.sha256(role.encode()).hexdigest()[:12]
        try:
            for index in itertools.count():
                folder = data_dir / "nodes" / f"{stem}-{index}"
                folder.mkdir(parents=True, exist_ok=True, mode=0o700)
                self._lock = filelock.FileLock(folder / "lock", thread_local=False)
                with contextlib.suppress(filelock.Timeout):
                    self._lock.acquire(blocking=False)
                    break
            self.key_path = folder / "identity.key"
            if not self.key_path.exists():
                with atomic_path(self.key_path) as temporary:
                    P2P.generate_identity(str(temporary))
                    sync_to_disk(temporary)
        except OSError as error:
            raise StartupError(f"cannot keep the node's identity: {error}; change --data-dir") from error
        self._path = folder / "node.json"
        self._record = read_record(self._path, _Record) or _Record()
        if self._record.given != sorted(given_peers):
            self._record = _Record(port=self._record.port, given=sorted(given_peers))

    @property
    def port(self) -> int:
        return self._record.port

    @property
    def peers(self) -> list[str]:
        return self._record.peers

    def remember(self, port: int, peers: list[str]) -> None:
        record = _Record(port=port, given=self._record.given, peers=sorted(peers))
        if record == self._record:
            return
        try:
            write_private(self._path, record.model_dump_json())
            self._record = record
        except StartupError as error:
            _log.warning("cannot save the known peers: %s", error)
