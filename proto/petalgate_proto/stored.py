"""Small files that outlast a restart. Each says which format it is in."""

import os
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from petalgate_proto.process import StartupError

_FORMAT = 1


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1


class _AnyFormat(BaseModel):
    format: int


_S = TypeVar("_S", bound=Stored)


def read_stored(path: Path, kind: type[_S]) -> _S | None:
    try:
        data = path.read_bytes()
        if (found := _AnyFormat.model_validate_json(data).format) > _FORMAT:
            raise StartupError(
                f"{path} has format {found}, from a newer Petalgate; upgrade, or use another --data-dir"
            )
        return kind.model_validate_json(data)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        raise StartupError(f"{path} is damaged; delete it") from error


def write_private(path: Path, text: str, *, replace: bool = True) -> None:
    """A reader sees the old text or the new, even after a power cut. Without `replace`, the first writer wins."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            try:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
                (os.replace if replace else os.link)(draft, path)
            except FileExistsError:
                return
            finally:
                draft.unlink(missing_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise StartupError(
            f"cannot write {path}: {error.strerror}; make room, or change --data-dir"
        ) from error
