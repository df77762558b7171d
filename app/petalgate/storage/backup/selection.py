"""Which files of a data folder go into a backup."""

import contextlib
import stat
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from petalgate.storage.backup.manifest import MAX_FILES, is_backup
from petalgate_common.config.values import format_size
from petalgate_common.errors import StartupError
from petalgate_common.files import reading

DATABASE_SUFFIX = ".sqlite3"
# Model weights, the list of those that this machine fetched, and what a file system keeps at its root.
NOT_COPIED = ("blobs", "downloads", "lost+found")
# A data folder has at least one of these.
_KNOWN = ("keys.sqlite3", "responses.sqlite3", "cluster-secret", "machines", "nodes", "unsaved-usage")
_TRANSIENT_SUFFIXES = (".lock", ".tmp", *(f"{DATABASE_SUFFIX}-{part}" for part in ("wal", "shm", "journal")))
# Databases have no bound. Any other file of ours is far smaller.
_MAX_FILE_BYTES = 2**26


@dataclass
class Selection:
    # Relative to the data folder.
    files: list[PurePosixPath] = field(default_factory=list)
    # What a user might expect to be copied, each with the reason that it is not.
    left_out: dict[PurePosixPath, str] = field(default_factory=dict)


def has_data(folder: Path) -> bool:
    with reading(folder):
        return any((folder / name).exists() for name in _KNOWN)


def select_files(folder: Path) -> Selection:
    """A link to a file stands for that file. Of links to folders, only those in place of one of ours are followed."""
    selection, folders = Selection(), [PurePosixPath()]
    while folders:
        parent = folders.pop()
        # A running cluster may remove a folder or a file at any time.
        with reading(folder / parent), contextlib.suppress(FileNotFoundError):
            for name in sorted(path.name for path in (folder / parent).iterdir()):
                if not _is_remade(parent / name):
                    with contextlib.suppress(FileNotFoundError):
                        _consider(folder, parent / name, selection, folders)
        if len(selection.files) > MAX_FILES:
            raise StartupError(f"{folder} has over {MAX_FILES:,} files to copy; check --data-dir")
    return selection


def _is_remade(relative: PurePosixPath) -> bool:
    """Whether a cluster makes or fetches it again."""
    return (
        str(relative) in NOT_COPIED
        or (relative.parts[0] == "machines" and relative.name == "model")
        or relative.name == "lock"
        or relative.name.endswith(_TRANSIENT_SUFFIXES)
    )


def _consider(
    folder: Path, relative: PurePosixPath, selection: Selection, folders: list[PurePosixPath]
) -> None:
    path = folder / relative
    if path.is_symlink() and not path.exists():
        if str(relative) in _KNOWN:
            raise StartupError(f"{path} is a link to {path.readlink()}, which is not there")
        selection.left_out[relative] = "a broken link"
        return
    found = path.stat()
    if reason := _reason_to_leave_out(path, relative, found.st_mode, found.st_size):
        selection.left_out[relative] = reason
    else:
        (folders if stat.S_ISDIR(found.st_mode) else selection.files).append(relative)


def _reason_to_leave_out(path: Path, relative: PurePosixPath, mode: int, size_bytes: int) -> str | None:
    if any("\ud800" <= each <= "\udfff" for each in relative.name):
        return "its name is not UTF-8"
    if stat.S_ISDIR(mode):
        return "a link to a folder" if path.is_symlink() and str(relative) not in _KNOWN else None
    if not stat.S_ISREG(mode):
        return "not a regular file"
    if relative.suffix == DATABASE_SUFFIX:
        return None
    if is_backup(path):
        return "a backup"
    return f"larger than {format_size(_MAX_FILE_BYTES)}" if size_bytes > _MAX_FILE_BYTES else None
