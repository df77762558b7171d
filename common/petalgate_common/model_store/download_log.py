"""Which files of a model this machine uses, and which of them Petalgate fetched, so that only those are ever removed.

A log is DATA/downloads/KEY.jsonl: a `_Header`, and then a `_Line` for each file. A line is written before the download
that it names, so a download that is killed is on record too.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ValidationError

from petalgate_common.cluster.model_messages import DiskUse, model_key
from petalgate_common.errors import StartupError
from petalgate_common.files import StoredRecord, write_private, writing


class _Header(StoredRecord):
    model: str


class _Line(BaseModel):
    path: Path
    fetched: bool


class DownloadLog:
    """One model's log. All its state is on disk, so any thread or process may call it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def of(cls, data_dir: Path, model: str) -> "DownloadLog":
        return cls(data_dir.absolute() / "downloads" / f"{model_key(model)}.jsonl")

    @contextlib.contextmanager
    def in_use(self, model: str) -> Iterator[None]:
        """No command on this machine removes the model's files meanwhile."""
        write_private(self.path, _Header(model=model).model_dump_json() + "\n", replace=False)
        with writing(self.path):
            file = self.path.open("rb")
        with file:
            fcntl.flock(file, fcntl.LOCK_SH)
            yield

    def add(self, path: Path, *, fetched: bool) -> None:
        known = self._files().get(path := path.absolute())
        if known is None or (fetched and not known):
            with writing(self.path), self.path.open("a", encoding="utf-8") as file:
                file.write(_Line(path=path, fetched=fetched).model_dump_json() + "\n")

    def model(self) -> str | None:
        with contextlib.suppress(OSError, ValidationError), self.path.open("rb") as file:
            return _Header.model_validate_json(file.readline()).model
        return None

    def disk_use(self) -> DiskUse:
        files = self._files()
        return DiskUse(
            total_bytes=_size_of(list(files)),
            fetched_bytes=_size_of([path for path, fetched in files.items() if fetched]),
        )

    def remove(self) -> None:
        """A fetched file that another model uses too stays, and goes with that model."""
        with writing(self.path), contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise StartupError("another command with the same --data-dir uses this model") from error
            others = [log for log in self._all(self.path.parent) if log.path != self.path]
            users = {path.resolve(): log for log in others for path in log._files()}
            deleted = set()
            for path in (path for path, fetched in self._files().items() if fetched):
                if user := users.get(path.resolve()):
                    user.add(path, fetched=True)
                else:
                    deleted.add(path.resolve())
                    _delete(path)
            self.path.unlink()
            for blob in (self.path.parents[1] / "blobs").glob("*"):
                if not blob.exists() and blob.resolve() in deleted:
                    blob.unlink(missing_ok=True)

    @classmethod
    def all_in(cls, data_dir: Path) -> list["DownloadLog"]:
        return cls._all(data_dir.absolute() / "downloads")

    @classmethod
    def _all(cls, folder: Path) -> list["DownloadLog"]:
        return [cls(path) for path in sorted(folder.glob("*.jsonl"))]

    def _files(self) -> dict[Path, bool]:
        files: dict[Path, bool] = {}
        with contextlib.suppress(OSError):
            for text in self.path.read_bytes().splitlines()[1:]:
                # A power cut can leave half a line.
                with contextlib.suppress(ValidationError):
                    line = _Line.model_validate_json(text)
                    files[line.path] = files.get(line.path, False) or line.fetched
        return files


# The log of a `prepare` or `fetch` process, which works on one model.
_active: list[DownloadLog] = []


def record_files_in(path: Path | None) -> None:
    _active[:] = [DownloadLog(path)] if path and path.exists() else []


def record_file(path: Path, *, fetched: bool) -> None:
    for log in _active:
        log.add(path, fetched=fetched)


def _hub_repository(path: Path) -> Path | None:
    """The hub's cache links REPOSITORY/snapshots/COMMIT/NAME to a file in REPOSITORY/blobs."""
    return next((each.parent for each in path.parents if each.name == "snapshots"), None)


def _unfinished(path: Path) -> list[Path]:
    """What a download that is under way, or was interrupted, has written."""
    if path.exists():
        return []
    if repository := _hub_repository(path):
        return list((repository / "blobs").glob("*.incomplete"))
    return [path.with_name(f"{path.name}-unfinished"), path.with_name(f"{path.name}.part")]


def _is_being_downloaded(unfinished: Path) -> bool:
    """By another program. The hub's client locks ETAG.lock while it writes ETAG.*.incomplete."""
    repository = unfinished.parent.parent
    lock = repository.parent / ".locks" / repository.name / f"{unfinished.name.partition('.')[0]}.lock"
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _size_of(paths: list[Path]) -> int:
    sizes = {}
    for file in {each for path in paths for each in (path, *_unfinished(path))}:
        with contextlib.suppress(OSError):
            found = file.stat()
            sizes[found.st_dev, found.st_ino] = found.st_size
    return sum(sizes.values())


def _delete(path: Path) -> None:
    for unfinished in _unfinished(path):
        if not _is_being_downloaded(unfinished):
            unfinished.unlink(missing_ok=True)
    repository = _hub_repository(path)
    if not (repository and path.is_symlink()):
        path.unlink(missing_ok=True)
        return
    blob = repository / "blobs" / path.readlink().name
    path.unlink()
    # Another revision, which the user may have downloaded, can link to the same blob.
    links = (Path(folder, name) for folder, _, names in os.walk(repository / "snapshots") for name in names)
    if any(link.is_symlink() and link.readlink().name == blob.name for link in links):
        return
    if not blob.is_symlink():
        blob.unlink(missing_ok=True)
        return
    # Newer clients of the hub share a blob among repositories, and only they know who else uses it.
    from huggingface_hub import DeleteCacheStrategy

    none: frozenset[Path] = frozenset()
    DeleteCacheStrategy(0, frozenset([blob]), none, none, none, cache_dir=repository.parent).execute()
