"""Gets a GGUF model from the hub: the list of a repository's files, and byte ranges of them."""

import contextlib
import logging
import re
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    validate_repo_id,
)
from pydantic import Field, ValidationError

from petalgate_common.config.values import format_size
from petalgate_common.errors import StartupError
from petalgate_common.files import StoredRecord, read_record, sync_to_disk, write_private, writing
from petalgate_common.model_store.download_log import record_file
from petalgate_common.model_store.gguf_shards import GgufPart
from petalgate_common.model_store.gguf_variants import find_variants, is_gguf_name, offer_variants
from petalgate_common.model_store.progress import with_progress
from petalgate_common.model_store.store import ByteRanges, FileInfo, skip_bytes
from petalgate_worker.model.loading.hub import assets_folder, http_status, hub_failure, is_transient

_log = logging.getLogger(__name__)

_COMMIT = r"[0-9a-f]{40}"
_SAFETENSORS_MODEL = ("model.safetensors", "model.safetensors.index.json")
_LISTING_SECONDS = 10
_SILENCE_SECONDS = 30
# Attempts in a row that may bring no byte.
_ATTEMPTS = 4
_RETRY_SECONDS = 0.5


class RepoListing(StoredRecord):
    commit: str = Field(pattern=f"^{_COMMIT}$")
    # Its GGUF files, by path.
    files: dict[str, FileInfo]
    has_safetensors: bool

    @property
    def sizes(self) -> dict[str, int]:
        return {name: info.size for name, info in self.files.items()}


def cached_listing(repo: str, revision: str | None) -> RepoListing | None:
    """What the hub answered last time."""
    return read_record(_listing_path(repo, revision), RepoListing)


def list_repo(repo: str, revision: str | None) -> RepoListing:
    """A commit is listed once. For a branch, the last answer stands in while the hub gives none."""
    try:
        validate_repo_id(repo)
    except hub_errors.HFValidationError as error:
        raise hub_failure(repo, revision, error) from error
    cached = cached_listing(repo, revision)
    if cached and cached.commit == revision:
        return cached
    try:
        info = hub.HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=_LISTING_SECONDS)
        siblings = info.siblings or []
        listing = RepoListing(
            commit=info.sha or "",
            files={
                file.rfilename: _file_info(repo, info.sha, file)
                for file in siblings
                if is_gguf_name(file.rfilename)
            },
            has_safetensors=any(file.rfilename in _SAFETENSORS_MODEL for file in siblings),
        )
    except Exception as error:
        if cached:
            return cached
        if isinstance(error, ValidationError):
            raise StartupError(
                f"cannot get the model {repo}: the hub does not give its commit and its files' SHA-256"
            ) from error
        if http_status(error):
            raise hub_failure(repo, revision, error) from error
        raise hub_failure(repo, revision, hub_errors.LocalEntryNotFoundError("")) from error
    if listing != cached:
        with contextlib.suppress(StartupError):
            for name in (listing.commit, revision):
                write_private(_listing_path(repo, name), listing.model_dump_json())
    return listing


def offer_repo_variants(repo: str, revision: str | None) -> str | None:
    """Advice for a repository that turned out not to hold a whole safetensors model."""
    with contextlib.suppress(StartupError):
        sizes = list_repo(repo, revision).sizes
        return offer_variants(repo, variants, sizes) if (variants := find_variants(sizes)) else None
    return None


def cached_snapshot(repo: str, revision: str | None) -> Path | None:
    """The folder in which `hf download` has left files of this revision."""
    folder, commit = _cache_folder(repo), revision or "main"
    with contextlib.suppress(OSError, ValueError):
        commit = (folder / "refs" / commit).read_text()
    snapshot = folder / "snapshots" / commit
    return snapshot if re.fullmatch(_COMMIT, commit) and snapshot.is_dir() else None


class HubFile:
    """One part of a model at one commit. Its shards are kept by the file's hash, so they outlast the commit."""

    def __init__(self, repo: str, commit: str, part: GgufPart) -> None:
        assert part.sha256
        self.folder = assets_folder(repo) / "gguf" / part.sha256
        self.label = f"{part.name} of {repo}"
        self._repo = repo
        self._commit = commit
        self._part = part

    def cached(self, name: str) -> Path | None:
        """A shard that was downloaded, or for `file_key` the whole file, if another tool put it in the hub's cache."""
        paths = [self.folder / name]
        if name == self._part.file_key:
            cache = _cache_folder(self._repo)
            paths = [cache / "blobs" / self.folder.name, cache / "snapshots" / self._commit / self._part.name]
        return next((path for path in paths if path.is_file()), None)

    def download(self, shard: str, ranges: ByteRanges, prefix: bytes = b"", *, force: bool = False) -> Path:
        """Resumes what an earlier attempt left, or from `prefix`, with which the shard begins."""
        path, size = self.folder / shard, sum(stop - start for start, stop in ranges)
        partial = self.folder / f"{shard}-unfinished"

        def complete() -> bool:
            return not force and path.is_file() and path.stat().st_size == size

        record_file(path, fetched=True)
        with writing(path, "HF_HOME"):
            if complete():
                return path
            self.folder.mkdir(parents=True, exist_ok=True)
            # Another process on this machine may be after the same shard.
            with filelock.FileLock(self.folder / f"{shard}-lock"):
                if complete():
                    return path
                _log.info("getting %s (%s) of %s from the hub", shard, format_size(size), self._part.name)
                if prefix or (partial.exists() and partial.stat().st_size > size):
                    partial.write_bytes(prefix[:size])
                with partial.open("ab") as file:
                    chunks = (chunk for rest in skip_bytes(ranges, file.tell()) for chunk in self.read(*rest))
                    file.writelines(with_progress(chunks, file.tell(), size))
                sync_to_disk(partial)
                return partial.replace(path)

    def read(self, start: int, stop: int) -> Iterator[bytes]:
        """A transfer that breaks off is taken up where it ended."""
        failures, answered = 0, False
        while start < stop:
            try:
                with self._request(start, stop) as response:
                    answered = True
                    self._check(response, start, stop)
                    for chunk in response.iter_raw():
                        if len(chunk) > stop - start:
                            raise self._refusal("it sent more bytes than were asked for")
                        start, failures = start + len(chunk), 0
                        yield chunk
                if start < stop:
                    raise ConnectionError("it sent only some of the bytes")
            except StartupError:
                raise
            except Exception as error:
                failures, status = failures + 1, http_status(error)
                if status in (401, 403):
                    raise hub_failure(self._repo, self._commit, error) from error
                transient = is_transient(status) if status else answered
                if not transient or failures == _ATTEMPTS:
                    cause = f"it answered {status}" if status else str(error) or type(error).__name__
                    raise self._refusal(f"{cause}; start again, and the download goes on") from error
                time.sleep(_RETRY_SECONDS * (2 ** (failures - 1) - 1))

    def _request(self, start: int, stop: int) -> contextlib.AbstractContextManager[Any]:
        # The client drops the token when a redirect leads to another host.
        return hub.get_session().stream(
            "GET",
            hub.hf_hub_url(self._repo, self._part.name, revision=self._commit),
            headers=build_hf_headers()
            | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"},
            timeout=_SILENCE_SECONDS,
            follow_redirects=True,
        )

    def _check(self, response: Any, start: int, stop: int) -> None:
        hf_raise_for_status(response)
        named = {each.headers.get("X-Linked-Etag", "").strip('"') for each in (*response.history, response)}
        if named - {"", self._part.sha256}:
            raise self._refusal("it offers a file with another SHA-256 than it listed")
        if response.status_code != 206:
            raise self._refusal("it does not serve byte ranges; get the file with `hf download` first")
        if response.headers.get("Content-Range") != f"bytes {start}-{stop - 1}/{self._part.size}":
            raise self._refusal("it sent another byte range than was asked for, or a file of another size")

    def _refusal(self, cause: str) -> StartupError:
        return StartupError(f"cannot get {self.label} from the hub: {cause}")


def _file_info(repo: str, commit: str | None, file: Any) -> FileInfo:
    if file.lfs:
        return FileInfo(sha256=file.lfs.sha256, size=file.lfs.size)
    # A mirror may list only the names.
    url = hub.hf_hub_url(repo, file.rfilename, revision=commit)
    found = hub.get_hf_file_metadata(url, timeout=_LISTING_SECONDS)
    return FileInfo.model_validate({"sha256": found.etag, "size": found.size})


def _cache_folder(repo: str) -> Path:
    return Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def _listing_path(repo: str, revision: str | None) -> Path:
    return assets_folder(repo) / "gguf" / f"listing-{urllib.parse.quote(revision or 'main', safe='')}.json"
