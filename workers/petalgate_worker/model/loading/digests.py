"""SHA-256 of weight files, remembered so that a large model is hashed once and the hub is asked once."""

import contextlib
import hashlib
import logging
import re
from pathlib import Path

import huggingface_hub as hub
from platformdirs import user_cache_path

from petalgate_proto.shelf import Content

_log = logging.getLogger(__name__)

SHA256 = re.compile(r"[0-9a-f]{64}")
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


def hub_content(model: str, commit: str, name: str) -> Content | None:
    """Of a file that is not downloaded. It is noted beside the hub's cache, for a start without the hub."""
    note = Path(hub.constants.HF_ASSETS_CACHE, "petalgate", model.replace("/", "--"), commit, f"{name}.json")
    with contextlib.suppress(OSError, ValueError):
        return Content.model_validate_json(note.read_bytes())
    try:
        found = hub.get_hf_file_metadata(hub.hf_hub_url(model, name, revision=commit))
    except Exception as error:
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
