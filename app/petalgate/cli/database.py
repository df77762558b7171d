"""`petalgate database import`."""

import asyncio

from petalgate.cli.options import CommandTable
from petalgate.storage.database import fatal_storage_errors
from petalgate_common.config.settings import DatabaseOptions
from petalgate_common.errors import StartupError


@fatal_storage_errors()
def _import(settings: DatabaseOptions) -> None:
    """Copy the keys and responses in --data-dir into the --database. It is safe to run again.

    \b
    Example: petalgate database import --database postgresql://127.0.0.1/petalgate
    """
    from petalgate.storage.folder_import import import_folder

    if settings.database is None:
        raise StartupError("give --database, the URL of the PostgreSQL to copy into")
    for name, count in asyncio.run(import_folder(settings.data_dir, settings.database)).items():
        print(f"{name}: {count.copied} copied, {count.present} copied before")


DATABASE_COMMANDS: CommandTable = {"import": (DatabaseOptions, _import)}
