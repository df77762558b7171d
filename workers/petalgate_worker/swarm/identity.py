"""What a node keeps across restarts: its key, its port and the peers that it knew."""

import hashlib
import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import filelock
from hivemind.p2p import P2P
from pydantic import BaseModel, Field, ValidationError

from petalgate_proto.process import StartupError

_log = logging.getLogger(__name__)


class _Record(BaseModel):
    format: Literal[1] = 1
    port: int = Field(default=0, ge=0, le=65535)
    # The --peer values under which `peers` were met. With others, the node may be in another swarm.
    given: list[str] = []
    peers: list[str] = []


class Identity:
    def __init__(self, data_dir: Path, role: str, given_peers: Sequence[str]) -> None:
        """Takes the first identity for this role that no running process holds."""
        stem = hashlib.sha256(role.encode()).hexdigest()[:12]
        try:
            for index in itertools.count():
                folder = data_dir / "nodes" / f"{stem}-{index}"
                folder.mkdir(parents=True, exist_ok=True, mode=0o700)
                self._lock = filelock.FileLock(folder / "lock", thread_local=False)
                try:
                    self._lock.acquire(blocking=False)
                    break
                except filelock.Timeout:
                    continue
            self.key_path = folder / "identity.key"
            if not self.key_path.exists():
                draft = folder / "identity.draft"
                draft.unlink(missing_ok=True)
                P2P.generate_identity(str(draft))
                with draft.open("rb") as key:
                    os.fsync(key.fileno())
                draft.replace(self.key_path)
            self._path = folder / "node.json"
            self._record = (
                _Record.model_validate_json(self._path.read_bytes()) if self._path.exists() else _Record()
            )
        except OSError as error:
            raise StartupError(f"cannot keep the node's identity: {error}; change --data-dir") from error
        except ValidationError as error:
            raise StartupError(
                f"{self._path} is damaged or from a newer Petalgate; upgrade, or delete it"
            ) from error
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
            write_whole(self._path, record.model_dump_json())
            self._record = record
        except OSError as error:
            _log.warning("cannot note the known peers: %s", error)


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old text or the new, even after a power cut."""
    draft = path.with_suffix(".draft")
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
