"""Atomic writes, and small records that outlast a restart. Each record says which format it is in."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from petalgate_common.errors import StartupError

_FORMAT = 1


class StoredRecord(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1


class _AnyFormat(BaseModel):
    format: int


_S = TypeVar("_S", bound=StoredRecord)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns an `OSError` into a message for the user."""
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot read {error.filename or path}: {error.strerror}") from error


@contextmanager
def writing(path: Path, option: str = "--data-dir") -> Iterator[None]:
    """Turns an `OSError` into a message for the user. `option` is what chooses the folder."""
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}; make room, or change {option}") from error


def read_record(path: Path, kind: type[_S]) -> _S | None:
    try:
        with reading(path), suppress(FileNotFoundError):
            data = path.read_bytes()
            if (found := _AnyFormat.model_validate_json(data).format) > _FORMAT:
                advice = "upgrade, or use another --data-dir"
                raise StartupError(f"{path} has format {found}, from a newer Petalgate; {advice}")
            return kind.model_validate_json(data)
    except ValidationError as error:
        raise StartupError(f"{path} is damaged; delete it") from error
    return None


@contextmanager
def atomic_path(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """Yields an unused name beside `path`. What the caller creates there becomes `path` in one step.

    If the caller fails, it is removed. Without `replace`, the first writer wins.
    """
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        yield temporary
        if replace:
            temporary.replace(path)
        else:
            with suppress(FileExistsError):
                path.hardlink_to(temporary)
    finally:
        with suppress(OSError):
            temporary.unlink()


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_private(path: Path, text: str, *, replace: bool = True) -> None:
    """Writes a file that only its owner can read. A reader sees the old text or the new, even after a power cut."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with atomic_path(path, replace=replace) as temporary:
            temporary.touch(mode=0o600)
            temporary.write_text(text, encoding="utf-8")
            sync_to_disk(temporary)
        sync_to_disk(path.parent)
