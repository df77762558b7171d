"""The shared folder of `--peer-dir`. Each node keeps a file of its addresses fresh there."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

from petalgate_common.files import atomic_path

MAX_ENTRIES = 64
EXPIRY_SECONDS = 60
_REFRESH_SECONDS = 10
_MAX_ENTRY_BYTES = 4096


class PeerDir:
    """Owns this process's file in --peer-dir, and reads the others'. Its methods block on the file system."""

    def __init__(self, folder: Path, own_id: str) -> None:
        self._folder = folder
        self._own = folder / f"{own_id}.peer"
        self._text = ""

    def publish(self, addresses: Sequence[str]) -> None:
        self._text = "\n".join(addresses)
        self._write()

    def withdraw(self) -> None:
        if self._text:
            self._text = ""
            with contextlib.suppress(OSError):
                self._own.unlink()

    def read(self) -> list[str]:
        """The addresses in the freshest entries. A node also renews its own, and removes those that have expired."""
        ages: dict[Path, float] = {}
        with contextlib.suppress(OSError):
            for path in self._folder.iterdir():
                with contextlib.suppress(OSError):
                    if path.suffix == ".peer" and path.is_file():
                        ages[path] = abs(time.time() - path.stat().st_mtime)
        if self._text and ages.pop(self._own, EXPIRY_SECONDS) > _REFRESH_SECONDS:
            with contextlib.suppress(OSError):
                self._write()
        entries: list[list[str]] = []
        for path in sorted(ages, key=ages.__getitem__):
            with contextlib.suppress(OSError):
                if ages[path] > EXPIRY_SECONDS:
                    if self._text and _is_entry_name(path):
                        path.unlink()
                elif len(entries) < MAX_ENTRIES:
                    with path.open("rb") as file:
                        entries.append(file.read(_MAX_ENTRY_BYTES).decode(errors="replace").split())
        return [address for entry in entries for address in entry]

    def _write(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with atomic_path(self._own) as temporary:
            temporary.write_text(self._text)
        # Readers compare the time with their own clock, and a network file system's may be off.
        os.utime(self._own, (time.time(), time.time()))


def _is_entry_name(path: Path) -> bool:
    """The folder may hold files of the user's too."""
    return path.stem.startswith("Qm") and len(path.stem) == 46
