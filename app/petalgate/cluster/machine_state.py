"""What a machine keeps under --data-dir, so that it comes back as it was."""

import contextlib
import itertools
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeVar

import filelock
from pydantic import Field

from petalgate_common.cluster.model_messages import model_key
from petalgate_common.config.launch_settings import MachineOptions
from petalgate_common.config.settings import ProcessOptions
from petalgate_common.config.values import Span
from petalgate_common.errors import StartupError
from petalgate_common.files import StoredRecord, read_record, write_private
from petalgate_common.model_store.store import ModelStore, read_manifest
from petalgate_common.security.secret import Secret

_O = TypeVar("_O", bound=MachineOptions)

# Bare text, so that it serves as another command's --secret-file.
SECRET_FILE = "cluster-secret"


class _Record(StoredRecord):
    id: str = Field(default_factory=lambda: secrets.token_hex(8), pattern=r"^[0-9a-f]{16}$")
    ports: dict[str, Annotated[int, Field(ge=1, le=65535)]] = {}
    # The blocks that it chose, how many the model had, and a hash of the options that led to that.
    chosen: tuple[Span, int] | None = None
    chosen_for: str = ""
    # The load and the options for which it was last given memory, and the most bytes that it had on a device.
    memory: tuple[str, int] | None = None


class MachineState:
    """The folder of one `up`, `join` or `start`: its id, ports, blocks and model files. Only the main thread writes."""

    def __init__(self, data_dir: Path, folder: Path) -> None:
        self._data_dir = data_dir
        self.folder = folder
        self.store = ModelStore(folder=folder / "model", blobs=data_dir / "blobs")
        self._path = folder / "machine.json"
        self.record = read_record(self._path, _Record) or _Record()

    def update(self, **changes: object) -> None:
        self.record = self.record.model_copy(update=changes)
        write_private(self._path, self.record.model_dump_json())

    def of_model(self, key: str) -> "MachineState":
        """Each model but the first has such a folder inside this one; see `ModelOrder.key`."""
        if not key:
            return self
        state = MachineState(self._data_dir, self.folder / "models" / key)
        state.record = state.record.model_copy(update={"id": self.record.id})
        return state

    def forget_model(self, model: str) -> None:
        """Deletes its folder, which has only links to its files."""
        shutil.rmtree(self.folder / "models" / model_key(model), ignore_errors=True)
        if (manifest := read_manifest(self.store.folder)) and manifest.model == model:
            shutil.rmtree(self.store.folder, ignore_errors=True)


@contextlib.contextmanager
def open_machine_state(data_dir: Path, name: str) -> Iterator[MachineState]:
    """Takes the first folder of that name that no running command holds."""
    data_dir = data_dir.absolute()
    for index in itertools.count():
        folder = data_dir / "machines" / f"{re.sub(r'[^A-Za-z0-9.]+', '-', name)[:200]}-{index}"
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            lock = filelock.FileLock(folder / "lock").acquire(blocking=False)
        except filelock.Timeout:
            continue
        except OSError as error:
            raise StartupError(f"cannot use {folder}: {error.strerror}; change --data-dir") from error
        with lock:
            yield MachineState(data_dir, folder)
            return


def read_secret(settings: MachineOptions, kept: Path) -> str | None:
    """The secret that was given, or else the one in the file `kept`."""
    return settings.secret_text() or ProcessOptions(secret_file=kept if kept.exists() else None).secret_text()


def with_own_secret(settings: _O) -> _O:
    """Unless one was given, makes a secret in the data folder or takes the one that is there."""
    path = settings.data_dir / SECRET_FILE
    if not (secret := read_secret(settings, path)):
        write_private(path, Secret.generate() + "\n", replace=False)
        secret = read_secret(settings, path)
    return settings.model_copy(update={"secret": secret, "secret_file": None})
