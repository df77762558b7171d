"""What the hub's failures mean, and Petalgate's cache of the hub's answers, for a start without it."""

import contextlib
import logging
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from petalgate_common.errors import StartupError
from petalgate_common.model_store.hashes import SHA256
from petalgate_common.model_store.store import FileInfo

_log = logging.getLogger(__name__)


def assets_folder(repo: str) -> Path:
    return Path(hub.constants.HF_ASSETS_CACHE, "petalgate", repo.replace("/", "--"))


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
