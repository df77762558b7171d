"""SHA-256 of model files. A large file is read at most once, and not at all if its hash is already known."""

import contextlib
import hashlib
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock
from platformdirs import user_cache_path

from petalgate_common.errors import StartupError
from petalgate_common.files import write_private

_log = logging.getLogger(__name__)

SHA256 = re.compile(r"[0-9a-f]{64}")
_CACHE_ABOVE_BYTES = 2**20
_LOG_ABOVE_BYTES = 64 * 2**20


def file_digest(path: Path) -> str:
    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return _digest_from_link(path) or cached_digest([path.resolve()], compute)


def _digest_from_link(path: Path) -> str | None:
    """The hub's cache and a `ModelStore` both link a file's name to `blobs/SHA256` once they have all of it.

    That name is trusted while the blob is no newer than the link. It is not trusted for a small file, or where the
    links end at a file that is not named by a hash: that one is the user's, who can replace it with an older one.
    """
    if not path.is_symlink() or not SHA256.fullmatch(path.resolve().name):
        return None
    target, blob = path.readlink(), path.stat()
    unchanged = blob.st_size > _CACHE_ABOVE_BYTES and blob.st_mtime_ns <= path.lstat().st_mtime_ns
    return (
        target.name if unchanged and target.parent.name == "blobs" and SHA256.fullmatch(target.name) else None
    )


def cache_digest(path: Path, digest: str) -> None:
    """For a file that was hashed as it arrived."""
    if entry := _cache_entry([path.resolve()]):
        with contextlib.suppress(StartupError):
            write_private(entry, digest)


def cached_digest(paths: Sequence[Path], compute: Callable[[], str], *key: object) -> str:
    """What `compute` makes of these files. Of processes that ask together, one computes and the others wait."""
    if not (entry := _cache_entry(paths, *key)):
        return compute()
    with contextlib.ExitStack() as lock:
        # The cache may be read-only.
        with contextlib.suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            lock.enter_context(filelock.FileLock(entry.with_suffix(".lock")))
        with contextlib.suppress(OSError, ValueError):
            if known := entry.read_text():
                return known
        if sum(path.stat().st_size for path in paths) > _LOG_ABOVE_BYTES:
            _log.info("hashing %s", paths[0] if len(paths) == 1 else paths[0].parent)
        result = compute()
        with contextlib.suppress(StartupError):
            write_private(entry, result)
        return result


def _cache_entry(paths: Sequence[Path], *key: object) -> Path | None:
    """Any change to a file leads to another entry. Small files get none."""
    stats = {str(path): path.stat() for path in paths}
    if sum(stat.st_size for stat in stats.values()) <= _CACHE_ABOVE_BYTES:
        return None
    files = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
    identity = "".join(map(repr, [*files, *key]))
    return user_cache_path("petalgate") / "digests" / hashlib.sha256(identity.encode()).hexdigest()
