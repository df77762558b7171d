"""What the hub's failures mean, and Petalgate's cache of the hub's answers, for a start without it."""

import contextlib
import json
import logging
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from petalgate_common.errors import StartupError
from petalgate_common.model_store.download_log import record_file
from petalgate_common.model_store.hashes import SHA256
from petalgate_common.model_store.store import FileInfo

_log = logging.getLogger(__name__)

# The limit of the safetensors format.
_MAX_HEADER_BYTES = 100_000_000


def assets_folder(repo: str) -> Path:
    return Path(hub.constants.HF_ASSETS_CACHE, "petalgate", repo.replace("/", "--"))


def download_file(repo: str, commit: str, name: str, *, force: bool = False) -> Path:
    """Into the hub's cache. A file that was there already does not count as fetched."""
    path = Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots", commit, name)
    record_file(path, fetched=not path.exists())
    return Path(hub.hf_hub_download(repo, name, revision=commit, force_download=force))


def http_status(error: BaseException) -> int | None:
    """None if the hub gave no answer."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)


def is_transient(status: int | None) -> bool:
    """Whether the hub's answer says nothing about the file, and may differ next time."""
    return status is not None and (status == 429 or status >= 500)


def is_absent(error: Exception) -> bool:
    """Whether the hub said that the file does not exist. A mirror's 404 may lack the hub's error code."""
    about_the_repository = (hub_errors.RepositoryNotFoundError, hub_errors.RevisionNotFoundError)
    return http_status(error) == 404 and not isinstance(error, about_the_repository)


def mark_absent(repo: str, commit: str, name: str) -> None:
    """The hub's client caches a 404 only if it has the hub's own headers."""
    with contextlib.suppress(OSError):
        (assets_folder(repo) / commit).mkdir(parents=True, exist_ok=True)
        (assets_folder(repo) / commit / f"{name}.absent").touch()


def is_marked_absent(repo: str, commit: str, name: str) -> bool:
    if hub.try_to_load_from_cache(repo, name, revision=commit) is hub._CACHED_NO_EXIST:
        return True
    # Newer versions of `hf download` keep the list of a commit's files.
    with contextlib.suppress(Exception):
        return name not in {file.path for file in hub.get_cached_repo_tree(repo, revision=commit)}
    return (assets_folder(repo) / commit / f"{name}.absent").exists()


def hub_file_info(model: str, commit: str, name: str) -> FileInfo | None:
    """The hash and size of a file that is not downloaded."""
    cache = assets_folder(model) / commit / f"{name}.json"
    with contextlib.suppress(OSError, ValueError):
        return FileInfo.model_validate_json(cache.read_bytes())
    try:
        found = hub.get_hf_file_metadata(hub.hf_hub_url(model, name, revision=commit))
    except Exception as error:
        if is_transient(http_status(error)):
            raise hub_failure(model, commit, error) from error
        _log.warning("cannot check the nodes' copies of %s, since the hub did not answer: %s", name, error)
        return None
    if not (found.etag and SHA256.fullmatch(found.etag)):
        return None
    info = FileInfo(sha256=found.etag, size=found.size or 0)
    with contextlib.suppress(OSError):
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_text(info.model_dump_json())
    return info


def may_have(repo: str, commit: str, name: str) -> bool:
    """False only if the hub says, or has said, that there is no such file. It downloads nothing."""
    if is_marked_absent(repo, commit, name):
        return False
    if (assets_folder(repo) / commit / f"{name}.json").exists():
        return True
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repo, name, revision=commit))
    except Exception as error:
        if is_absent(error):
            mark_absent(repo, commit, name)
            return False
    return True


def hub_tensor_names(repo: str, commit: str, name: str) -> list[str] | None:
    """From the header of a safetensors file that is not downloaded. None if the hub does not give it."""
    url = hub.hf_hub_url(repo, name, revision=commit)
    headers = build_hf_headers() | {"Range": f"bytes=0-{_MAX_HEADER_BYTES}"}
    # Not the client's own reader of headers, which takes the whole file from a mirror that ignores the range.
    with (
        contextlib.suppress(Exception),
        hub.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=10) as response,
    ):
        response.raise_for_status()
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            end = 8 + int.from_bytes(data[:8], "little")
            if len(data) >= min(end, _MAX_HEADER_BYTES):
                return [key for key in json.loads(data[8:end]) if key != "__metadata__"]
    return None


def hub_failure(repo: str, revision: str | None, error: Exception) -> StartupError:
    status = http_status(error)
    if isinstance(error, hub_errors.GatedRepoError):
        advice = f"it is gated; accept its terms at https://huggingface.co/{repo} and set HF_TOKEN"
    elif isinstance(error, hub_errors.RevisionNotFoundError):
        advice = f"it has no revision {revision}; check --revision"
    elif isinstance(error, hub_errors.HFValidationError):
        advice = "it is neither a folder nor a hub id such as org/name; check --model"
    elif isinstance(error, hub_errors.RemoteEntryNotFoundError):
        advice = "it has no config.json and no GGUF file; choose a model in one of those formats"
    elif status in (401, 403, 404):
        advice = "no such folder or hub model; check the name, and set HF_TOKEN if it is private"
    elif status:
        advice = f"the hub answered {status}; try again later"
    elif isinstance(error, hub_errors.LocalEntryNotFoundError):
        advice = "it is not in the cache and the hub is out of reach; connect, or give --model a folder"
    else:
        advice = f"{error}; check the network and the free space in the hub's cache"
    return StartupError(f"cannot get the model {repo}: {advice}")
