"""The check that a command which only reads or changes stored data was given a folder that is there."""

from pathlib import Path

from petalgate_common.errors import StartupError
from petalgate_common.files import reading


def require_folder(folder: Path) -> None:
    with reading(folder):
        if not folder.is_dir():
            problem = "is not a folder" if folder.exists() else "does not exist"
            raise StartupError(f"the data folder {folder} {problem}; check --data-dir")
