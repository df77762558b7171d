"""SHA-256 of weight files, remembered so that a large model is hashed once."""

import contextlib
import hashlib
import logging
from pathlib import Path

from platformdirs import user_cache_path

_log = logging.getLogger(__name__)

_REMEMBER_ABOVE_BYTES = 64 * 2**20


def file_digest(path: Path) -> str:
    stat = path.stat()
    if stat.st_size <= _REMEMBER_ABOVE_BYTES:
        return _compute(path)
    identity = repr((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    note = user_cache_path("petalgate") / "digests" / hashlib.sha256(identity.encode()).hexdigest()
    with contextlib.suppress(OSError):
        # Another process may be halfway through writing it.
        if len(digest := note.read_text()) == 64:
            return digest
    _log.info("hashing %s", path)
    digest = _compute(path)
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest


def _compute(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
