"""`petalgate backup` and `petalgate restore`. Each imports its work when it runs."""

import signal
import sys
import time
from typing import TYPE_CHECKING, Annotated

from petalgate.cli.options import CommandTable
from petalgate.cli.terminal.escaping import one_line
from petalgate.storage.data_folder import require_folder
from petalgate_common.config.settings import POSITIONAL, DatabaseOptions, StorageOptions
from petalgate_common.config.values import UserPath, format_size
from petalgate_common.errors import StartupError

if TYPE_CHECKING:
    from petalgate.storage.backup.manifest import BackupManifest

_NOT_COVERED = "the keys, usage and responses in PostgreSQL are not in a backup"


class _BackupSettings(DatabaseOptions):
    file: Annotated[UserPath, POSITIONAL]
    overwrite: bool = False
    """Replace FILE if it is an earlier backup."""


class _RestoreSettings(StorageOptions):
    file: Annotated[UserPath, POSITIONAL]


def _backup(settings: _BackupSettings) -> None:
    """Copy --data-dir into FILE, also while the cluster runs: all but model weights, and what is in a --database.

    \b
    Example: petalgate backup petalgate.tar.gz
    """
    from petalgate.storage.backup.create import create_backup
    from petalgate.storage.backup.selection import has_data, select_files

    _clean_up_on_signals()
    folder, uses_database = settings.data_dir, bool(settings.database)
    if uses_database:
        _warn(f"{_NOT_COVERED}; copy them with pg_dump")
    require_folder(folder)
    if not has_data(folder):
        raise StartupError(f"{folder} holds no data of Petalgate's; check --data-dir")
    selection = select_files(folder)
    manifest = create_backup(
        folder, selection.files, settings.file, overwrite=settings.overwrite, uses_database=uses_database
    )
    for path, reason in selection.left_out.items():
        if (folder / path).absolute() != settings.file.absolute():
            _warn(f"left out {str(path)!r}: {reason}")
    print(f"Backed up {_contents(manifest)} from {folder} to {settings.file}")


def _restore(settings: _RestoreSettings) -> None:
    """Make --data-dir from the backup FILE. It refuses a folder that holds data.

    \b
    Example: petalgate restore petalgate.tar.gz
    """
    from petalgate.storage.backup.restore import restore_backup

    _clean_up_on_signals()
    manifest = restore_backup(settings.file, settings.data_dir)
    if manifest.uses_database:
        _warn(f"{_NOT_COVERED}; bring them back with pg_restore")
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(manifest.created))
    made = f"Petalgate {one_line(manifest.version)} backed up at {when}"
    print(f"Restored {_contents(manifest)} that {made} to {settings.data_dir}")


def _clean_up_on_signals() -> None:
    """As Ctrl-C does, these then unwind the stack, which removes the scratch folder."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def _contents(manifest: "BackupManifest") -> str:
    count = len(manifest.files)
    return f"{count} file{'s' * (count != 1)} ({format_size(manifest.size_bytes)})"


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


BACKUP_COMMANDS: CommandTable = {
    "backup": (_BackupSettings, _backup),
    "restore": (_RestoreSettings, _restore),
}
