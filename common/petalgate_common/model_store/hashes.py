"""SHA-256 of weight files, remembered so that a large model is hashed once and the hub is asked once."""

import contextlib
import hashlib
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock
import huggingface_hub as hub
from platformdirs import user_cache_path

from petalgate_proto.process import StartupError
from petalgate_proto.shelf import Content
from petalgate_proto.stored import write_private
from petalgate_worker.model.loading.hub import assets_folder, http_status, hub_failure, is_transient

_log = logging.getLogger(__name__)

SHA256 = re.compile(r"[0-9a-f]{64}")
_REMEMBER_ABOVE_BYTES = 2**20
_LOG_ABOVE_BYTES = 64 * 2**20


def file_digest(path: Path) -> str:
    return remembered([path], lambda: _compute(path))


def remember_digest(path: Path, digest: str) -> None:
    """For a file that was hashed under another name."""
    if note := _note_path([path]):
        with contextlib.suppress(StartupError):
            write_private(note, digest)


def remembered(paths: Sequence[Path], compute: Callable[[], str], *key: object) -> str:
    """What `compute` makes of these files. Of processes that ask together, one computes and the others wait."""
    if not (note := _note_path(paths, *key)):
        return compute()
    if known := _read_note(note):
        return known
    with contextlib.ExitStack() as held:
        # The cache may be read-only.
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(note.with_suffix(".lock")))
        if known := _read_note(note):
            return known
        if sum(path.stat().st_size for path in paths) > _LOG_ABOVE_BYTES:
            _log.info("hashing %s", paths[0] if len(paths) == 1 else paths[0].parent)
        result = compute()
        with contextlib.suppress(StartupError):
            write_private(note, result)
        return result


def _note_path(paths: Sequence[Path], *key: object) -> Path | None:
    """Any change to a file leads to another note. Small files get none."""
    stats = {str(path): path.stat() for path in paths}
    if sum(stat.st_size for stat in stats.values()) <= _REMEMBER_ABOVE_BYTES:
        return None
    files = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
    identity = "".join(map(repr, [*files, *key]))
    return user_cache_path("petalgate") / "digests" / hashlib.sha256(identity.encode()).hexdigest()


def _read_note(note: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return note.read_text()
    return None


def hub_content(model: str, commit: str, name: str) -> Content | None:
    """Of a file that is not downloaded. It is noted beside the hub's cache, for a start without the hub."""
    note = assets_folder(model) / commit / f"{name}.json"
    with contextlib.suppress(OSError, ValueError):
        return Content.model_validate_json(note.read_bytes())
    try:
        found = hub.get_hf_file_metadata(hub.hf_hub_url(model, name, revision=commit))
    except Exception as error:
        if is_transient(http_status(error)):
            raise hub_failure(model, commit, error) from error
        _log.warning("cannot check the nodes' copies of %s, since the hub did not answer: %s", name, error)
        return None
    if not (found.etag and SHA256.fullmatch(found.etag)):
        return None
    content = Content(sha256=found.etag, size=found.size or 0)
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(content.model_dump_json())
    return content


def _compute(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
